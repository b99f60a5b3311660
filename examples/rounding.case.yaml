# Backends really do disagree. XLA fuses a * b + c into one instruction where the processor has it, and
# that rounds once, not twice. SSE4.2 has none, so the first case fails on cpu-sse4.
- name: product-error
  # The error of a rounded product, as compensated sums and double-double arithmetic recover it.
  module: |
    func.func @main(%a: tensor<3xf32>, %b: tensor<3xf32>, %rounded: tensor<3xf32>) -> tensor<3xf32> {
      %product = stablehlo.multiply %a, %b : tensor<3xf32>
      %error = stablehlo.subtract %product, %rounded : tensor<3xf32>
      return %error : tensor<3xf32>
    }
  inputs: [[3, 4097, 4099], [5, 4097, 4101], [15, 16785408, 16810000]]
  expect:
    outputs: [[0, 1, -1]]

# This one passes on both, and the matrix shows that their bits differ all the same.
- name: tanh
  module: |
    func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %y = stablehlo.tanh %x : tensor<8xf32>
      return %y : tensor<8xf32>
    }
  inputs: [[0.3, 0.6, 0.9, 1.2, 1.5, 1.8, 2.1, 2.4]]
  expect:
    outputs: [[0.29131262, 0.53704958, 0.71629786, 0.83365462, 0.90514825, 0.94680601, 0.97045193, 0.98367486]]
    tolerance: {ulp: 8}
