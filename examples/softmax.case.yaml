# A module in a file of its own, under the default tolerance.
- name: softmax
  module_file: softmax.hlo
  inputs: [[1, 2, 3, 4]]
  expect:
    outputs: [[0.0320586, 0.0871443, 0.236883, 0.643914]]

- name: softmax-masked
  module_file: softmax.hlo
  inputs: [[1000, -inf, 1000, -inf]]
  expect:
    outputs: [[0.5, 0, 0.5, 0]]
    tolerance: {ulp: 0}
  overrides:
    tpu:
      expect: {tolerance: {ulp: 2}}
