"""Whether a probe fails as the result did."""

import re
from collections.abc import Sequence

from lockstep_engine.compare import compare
from lockstep_engine.explain.lab import Lab
from lockstep_engine.explain.pieces import Piece
from lockstep_engine.tolerance import default_rule
from lockstep_schemas.case import Case
from lockstep_schemas.comparison import Comparison
from lockstep_schemas.dtypes import Array
from lockstep_schemas.result import Outcome

_PARTICULAR = re.compile(r"^line \d+: |<.*>|\[[^\]]*\]|\{[^}]*\}|%[\w.-]+|\b(?!SIG)[\w.-]*\d[\w.-]*")
"""Names, shapes and numbers, which change as a module shrinks."""
_WORDS_COMPARED = 14


def signature(outcome: Outcome) -> tuple[object, ...]:
    """Of a crash or an error."""
    words = re.findall(r"[A-Za-z_]+", _PARTICULAR.sub(" ", outcome.message.partition("\n")[0]))
    return outcome.verdict, outcome.stage, outcome.signal, *words[:_WORDS_COMPARED]


def held_to(lab: Lab, actual: Array, expected: Array, subject: str = "", *, floored: bool = True) -> Comparison:
    """It has failed if it departs as far as the result did. Unless `floored`, each element is held to its own size."""
    state = lab.state
    default = default_rule(expected, state.f32_bound)
    default = default if floored else default.model_copy(update={"rel_floor": None})
    rules = [*filter(None, [state.rule]), *([default] if state.is_gross else [])]
    found = [compare(actual, expected, rule, subject=subject, any_nan=True) for rule in rules]
    return min(found, key=lambda each: each.differing)


def departs(lab: Lab, actual: Array, expected: Array) -> bool:
    return not held_to(lab, actual, expected).passed


def departing(
    lab: Lab, ours: Sequence[Array] | None, theirs: Sequence[Array] | None, *, floored: bool = True
) -> list[int]:
    """The indices of the outputs that do. There are none if either side did not run."""
    if ours is None or theirs is None:
        return []
    pairs = enumerate(zip(ours, theirs, strict=True))
    return [index for index, (got, wanted) in pairs if not held_to(lab, got, wanted, floored=floored).passed]


def fails(lab: Lab, piece: Piece) -> bool:
    ran = lab.on_backend(piece.case)
    if not lab.is_mismatch:
        return signature(ran.outcome) == signature(lab.failure)
    differing = departing(lab, ran.outputs, ran.outputs and lab.on_reference(piece.case))
    return any(piece.graph.results[index] not in piece.graph.open for index in differing)


def without_passes(lab: Lab, case: Case, skip: Sequence[str], output: int | None = None) -> str:
    """`cured`, `same`, or `broken` if it now fails in another way. With `output`, the others may differ."""
    ran = lab.on_backend(case, skip)
    if ran.outcome.verdict.fails_the_run:
        return "same" if signature(ran.outcome) == signature(lab.failure) else "broken"
    if not lab.is_mismatch:
        return "cured"
    if (theirs := lab.on_reference(case)) is None:
        return "broken"
    return "same" if any(output in (None, each) for each in departing(lab, ran.outputs, theirs)) else "cured"
