"""What a case and its module expect of the outputs, and how the outputs measure up."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lockstep_engine.compare import compare
from lockstep_engine.inputs import listed
from lockstep_engine.literals import to_array
from lockstep_engine.load import Program
from lockstep_engine.refusal import Refusal, counted
from lockstep_engine.tolerance import default_rule, f32_bound
from lockstep_schemas.case import Expect
from lockstep_schemas.comparison import Comparison, Rule
from lockstep_schemas.dtypes import Array, TensorType
from lockstep_schemas.tensor import TypedTensor


@dataclass(frozen=True)
class Expectation:
    source: Literal["outputs", "checks"]
    subject: str
    output: int
    expected: Array | int
    """The values, or the index of another output that holds them."""
    rule: Rule
    any_nan: bool = False

    def judge(self, outputs: list[Array]) -> Comparison:
        expected = outputs[self.expected] if isinstance(self.expected, int) else self.expected
        return compare(
            outputs[self.output],
            expected,
            self.rule,
            subject=self.subject,
            output=self.output,
            any_nan=self.any_nan,
        )


def expectations(expect: Expect, program: Program, platform: str) -> list[Expectation]:
    """The case's expected outputs, then the module's checks. A tolerance that the case gives governs both."""
    given = _given_rules(expect, program)
    found = []
    if expect.outputs is not None:
        results = program.results[: program.own_results]
        if len(expect.outputs) != len(results):
            raise Refusal(
                f"the case expects {counted(len(expect.outputs), 'output')}, but the module returns {listed(results)}"
            )
        f32 = f32_bound(program.module, platform)
        for index, (tensor, type_) in enumerate(zip(expect.outputs, results, strict=True)):
            expected = to_array(tensor, type_, f"expected output {index}")
            name = program.result_names[index]
            found.append(
                Expectation(
                    source="outputs",
                    subject=f"output {index} ({name})" if name else f"output {index}",
                    output=index,
                    expected=expected,
                    rule=given.get(index) or default_rule(expected, f32),
                    any_nan=not isinstance(tensor, TypedTensor),
                )
            )
    return found + [
        Expectation("checks", check.subject, check.output, check.expected, given.get(check.output, check.rule))
        for check in program.checks
    ]


def _given_rules(expect: Expect, program: Program) -> dict[int, Rule]:
    indices = range(len(program.results))
    tolerances = dict.fromkeys(indices, expect.tolerance) if expect.tolerance else {}
    keys = {name: index for index, name in enumerate(program.result_names) if name} | {str(i): i for i in indices}
    for key, tolerance in expect.output_tolerances.items():
        if key not in keys:
            raise Refusal(f"output_tolerances names {key!r}, but the outputs are {', '.join(keys) or 'none'}")
        tolerances[keys[key]] = tolerance
    return {index: Rule(source="case", **tolerance.model_dump()) for index, tolerance in tolerances.items()}


def explain(comparisons: list[Comparison], outputs: list[Array]) -> str:
    """A line on each of the first comparisons that failed."""
    failed = [each for each in comparisons if not each.passed]
    lines = [_mismatch(each) + _advice_on_noise(each, outputs) for each in failed[:3]]
    if len(failed) > len(lines):
        lines.append(f"and {len(failed) - len(lines)} more")
    return "\n".join(lines)


def _mismatch(found: Comparison) -> str:
    if not found.worst:
        return f"{found.subject} is {found.actual_type}, but {found.expected_type} was expected"
    worst = found.worst[0]
    return (
        f"{found.subject}: {found.differing}/{found.elements} elements differ ({found.tolerance}); "
        f"at {worst.index}, got {worst.actual}, expected {worst.expected}"
    )


def _advice_on_noise(found: Comparison, outputs: list[Array]) -> str:
    """An output that is zero on paper is all rounding noise, which no relative bound accepts."""
    rule = found.tolerance
    if rule.source != "default" or rule.rel is None or not found.worst or found.worst[0].abs is None:
        return ""
    siblings = max((_scale(each) for index, each in enumerate(outputs) if index != found.output), default=0)
    if _scale(outputs[found.output]) + found.max_abs > rule.rel * siblings:
        return ""
    bound = 10.0 ** (math.floor(math.log10(found.max_abs)) + 1)
    return (
        ". It is tiny beside the other outputs; if it is rounding noise, accept it with "
        f"output_tolerances: {{{found.output}: {{abs: {bound:.0e}}}}}"
    )


def _scale(output: Array) -> float:
    if TensorType.of(output).element.kind not in ("float", "complex"):
        return 0.0
    return float(np.abs(output[np.isfinite(output)]).astype(np.float64).max(initial=0))
