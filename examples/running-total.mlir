// A test that checks itself, in the form of StableHLO's own. It needs no case file: Lockstep passes what
// @inputs returns as run-time arguments, and judges the check call outside the backend.
module {
  func.func public @main() -> tensor<5xi32> {
    %x = call @inputs() : () -> tensor<5xi32>
    %expected = call @expected() : () -> tensor<5xi32>
    %zero = stablehlo.constant dense<0> : tensor<i32>
    %totals = "stablehlo.reduce_window"(%x, %zero) ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %sum = stablehlo.add %a, %b : tensor<i32>
      stablehlo.return %sum : tensor<i32>
    }) {window_dimensions = array<i64: 5>, padding = dense<[[4, 0]]> : tensor<1x2xi64>}
      : (tensor<5xi32>, tensor<i32>) -> tensor<5xi32>
    stablehlo.custom_call @check.expect_eq(%totals, %expected) {has_side_effect = true}
      : (tensor<5xi32>, tensor<5xi32>) -> ()
    return %totals : tensor<5xi32>
  }
  func.func private @inputs() -> tensor<5xi32> {
    %x = stablehlo.constant dense<[3, 1, 4, 1, 5]> : tensor<5xi32>
    return %x : tensor<5xi32>
  }
  func.func private @expected() -> tensor<5xi32> {
    %totals = stablehlo.constant dense<[3, 4, 8, 9, 14]> : tensor<5xi32>
    return %totals : tensor<5xi32>
  }
}
