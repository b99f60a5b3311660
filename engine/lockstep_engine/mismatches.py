"""Failed comparisons, in words."""

import math

import numpy as np

from lockstep_schemas.comparison import Comparison
from lockstep_schemas.dtypes import Array, TensorType
from lockstep_schemas.result import Repeats


def explain(comparisons: list[Comparison], outputs: list[Array]) -> str:
    """A line on each of the first comparisons that failed."""
    failed = [each for each in comparisons if not each.passed]
    lines = [_mismatch(each) + _advice_on_noise(each, outputs) for each in failed[:3]]
    if len(failed) > len(lines):
        lines.append(f"and {len(failed) - len(lines)} more")
    return "\n".join(lines)


def on_repeats(repeats: Repeats) -> str | None:
    if repeats.distinct > 1:
        failed = f", and {repeats.failed} failed" if repeats.failed else ", all within the tolerance"
        return f"nondeterministic: {repeats.runs} executions gave {repeats.distinct} different results{failed}"
    return f"deterministic: all {repeats.runs} executions gave these same bits" if repeats.failed else None


def _mismatch(found: Comparison) -> str:
    if not found.worst:
        return f"{found.subject} is {found.actual_type}, but {found.expected_type} was expected"
    worst = found.worst[0]
    return (
        f"{found.subject}: {found.differing}/{found.elements} elements differ ({found.tolerance}); "
        f"at {worst.index}, got {worst.actual}, expected {worst.expected}"
    ) + (f" (hint: {found.hint})" if found.hint else "")


def _advice_on_noise(found: Comparison, outputs: list[Array]) -> str:
    """An output that is zero on paper is all rounding noise, which no relative bound accepts."""
    rule = found.tolerance
    if rule.source != "default" or rule.rel is None or not found.worst or found.worst[0].abs is None:
        return ""
    siblings = max((_scale(each) for index, each in enumerate(outputs) if index != found.output), default=0)
    own = _scale(outputs[found.output])
    if own + found.max_abs <= rule.rel * siblings:
        why = "It is tiny beside the other outputs"
    elif np.iscomplexobj(outputs[found.output]) and found.max_abs <= rule.rel * max(rule.rel_floor or [0]):
        why = "The error is tiny beside the other part of these complex numbers"
    else:
        return ""
    bound = 10.0 ** (math.floor(math.log10(2 * found.max_abs)) + 1)
    return (
        f". {why}; if it is rounding noise, accept it with output_tolerances: {{{found.output}: {{abs: {bound:.0e}}}}}"
    )


def _scale(output: Array) -> float:
    if TensorType.of(output).element.kind not in ("float", "complex"):
        return 0.0
    return float(np.abs(output[np.isfinite(output)]).astype(np.float64).max(initial=0))
