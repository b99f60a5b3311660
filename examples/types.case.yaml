# A literal takes its type from the module's signature, whichever that is.
name: narrow-and-complex
module: |
  func.func @main(%x: tensor<3xf32>, %n: tensor<2xi4>, %z: tensor<complex<f64>>)
      -> (tensor<3xbf16>, tensor<3xf8E5M2>, tensor<2xi4>, tensor<complex<f64>>) {
    %bf16 = stablehlo.convert %x : (tensor<3xf32>) -> tensor<3xbf16>
    %f8 = stablehlo.convert %x : (tensor<3xf32>) -> tensor<3xf8E5M2>
    %negated = stablehlo.negate %n : tensor<2xi4>
    %root = stablehlo.sqrt %z : tensor<complex<f64>>
    return %bf16, %f8, %negated, %root : tensor<3xbf16>, tensor<3xf8E5M2>, tensor<2xi4>, tensor<complex<f64>>
  }
inputs: [[3.14159, -inf, nan], [7, -5], "-5+12j"]
expect:
  outputs: [[3.140625, -inf, nan], [3, -inf, nan], [-7, 5], "2+3j"]
