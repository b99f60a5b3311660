import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.samples import DOUBLE


def lowered(function, *shapes, dtype="f4"):
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)).as_text()


SUBNORMALS_MATTER = "ENTRY e { v = f32[] parameter(0)\n ROOT r = f32[] log(v) }"
"""The CPU flushes a subnormal to zero, and the interpreter does not."""


def test_a_case_that_expects_nothing_is_judged_against_the_interpreter(judge):
    right, wrong = (judge(SUBNORMALS_MATTER, [value]) for value in (2.5, 1e-40))
    assert (right.verdict, right.reference, right.generated) == ("pass", "interpreter", None)
    assert wrong.verdict == "fail"
    assert "got -inf, expected -92.1" in wrong.message


def test_the_seed_that_failed_is_reported_and_fails_again_alone(judge):
    found = judge(SUBNORMALS_MATTER, distribution="edge", iterations=60)
    assert found.verdict == "fail"
    assert f"seed {found.generated.seed}, distribution edge" in found.message
    alone = judge(SUBNORMALS_MATTER, distribution="edge", seed=found.generated.seed)
    assert (alone.verdict, alone.inputs) == ("fail", found.inputs)
    assert judge(SUBNORMALS_MATTER, iterations=60).verdict == "pass"


@pytest.mark.parametrize(
    ("module", "reference"),
    [
        (lambda: lowered(jax.scipy.special.erf, (4,)), "interpreter"),
        (lambda: lowered(lambda z: jnp.exp(z) * z, (4,), dtype="c8"), "interpreter"),
        (lambda: lowered(jnp.matmul, (4, 4), (4, 4)), "interpreter"),
        (lambda: lowered(jnp.matmul, (4, 4), (4, 4), dtype=jnp.bfloat16), "cpu-stepwise"),
        (lambda: lowered(jnp.matmul, (300, 300), (300, 300)), "cpu-stepwise"),
        (lambda: lowered(jnp.linalg.solve, (4, 4), (4,)), "cpu-stepwise"),
    ],
    ids=["chlo", "complex", "small", "narrow", "slow", "lapack"],
)
def test_the_default_reference_is_one_that_suits_the_module(judge, module, reference):
    outcome = judge(module())
    assert (outcome.verdict, outcome.reference) == ("pass", reference)
    assert ("shares the CPU's kernels" in outcome.message) == (reference == "cpu-stepwise")


def test_the_stepwise_reference_rounds_each_op(judge):
    """Fused, the CPU keeps the low bits of the product."""
    module = lowered(lambda a, b: a * a - b, (64,), (64,))
    inputs = [np.full(64, 4097, "f4"), np.full(64, 4097, "f4") ** 2]
    assert judge(module, inputs, [[0] * 64], on="cpu-stepwise").verdict == "pass"
    fused = judge(module, inputs, [[0] * 64]).verdict
    assert judge(module, inputs, expect={"reference": "cpu-stepwise"}).verdict == fused


def test_no_backend_is_its_own_reference(judge):
    assert judge(DOUBLE, on="interpreter").reference == "cpu-stepwise"
    assert judge(DOUBLE, on="cpu-stepwise").reference == "interpreter"
    outcome = judge(DOUBLE, expect={"reference": "cpu"})
    assert outcome.verdict == "unchecked"
    assert "cannot be its own reference" in outcome.message


def test_a_reference_that_cannot_run_judges_nothing(judge):
    outcome = judge(lowered(jnp.linalg.inv, (3, 3)), expect={"reference": "interpreter"})
    assert outcome.verdict == "unchecked"
    assert "the interpreter lacks lapack_" in outcome.message


def test_inputs_that_give_mostly_nan_are_drawn_again_positive(judge):
    outcome = judge(lowered(lambda a, b: jnp.log(a * b).sum(0), (9, 9), (9, 9)))
    assert (outcome.verdict, outcome.generated.distribution) == ("pass", "positive")


def test_an_output_that_stays_nan_is_no_pass(judge):
    outcome = judge(lowered(lambda v: (v + v, jnp.log(-2 - v * v)), (9,)))
    assert outcome.verdict == "unchecked"
    assert "output 1 is all NaN" in outcome.message


def test_values_that_the_spec_leaves_open_are_no_pass_and_hide_no_failure(judge):
    module = """ENTRY e { v = f32[] parameter(0)
      low = f32[] constant(0)
      high = f32[] constant(1)
      noise = f32[4] rng(low, high), distribution=rng_uniform
      logarithm = f32[] log(v)
      ROOT both = (f32[4], f32[]) tuple(noise, logarithm) }"""
    outcome = judge(module, [2])
    assert outcome.verdict == "unchecked"
    assert "output 0 comes from rng" in outcome.message
    assert judge(module, [2], expect={"tolerance": {"bitwise": True}}).verdict == "unchecked"


def test_a_result_keeps_only_so_many_bytes_however_many_tensors_it_has(judge):
    outcome = judge(lowered(lambda *vs: sum(vs), *[(25,)] * 6), limits={"kept_bytes": 100})
    assert [each.kept for each in outcome.inputs] == [True] * 4 + [False] * 2
    assert outcome.verdict == "pass"


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_interpreter_knows_the_total_order(judge, dtype):
    values = np.array([1, np.nan, -0.0, 0.0, -np.inf, -1], dtype)
    module = lowered(lambda v: jax.lax.top_k(v, 6)[1], (6,), dtype=dtype)
    assert judge(module, [values], [[1, 0, 3, 2, 5, 4]], on="interpreter").message == ""


def test_a_long_fft_is_not_judged_by_the_interpreters_plain_sums(judge):
    outcome = judge(lowered(jnp.fft.fft, (512,), dtype="c8"))
    assert (outcome.verdict, outcome.reference) == ("pass", "cpu-stepwise")


def test_a_complex_part_that_is_all_noise_fails_with_advice(judge):
    outcome = judge("ENTRY e { ROOT z = c64[] parameter(0) }", ["1+1e-9j"], ["1+0j"])
    assert outcome.verdict == "fail"
    assert "output_tolerances: {0: {abs: 1e-08}}" in outcome.message


def test_options_for_generated_inputs_say_when_they_had_no_effect(judge):
    assert "had no effect" in judge(DOUBLE, [[1, 2, 3]], iterations=5).message
