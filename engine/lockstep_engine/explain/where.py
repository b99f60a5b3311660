"""Finds the first op whose value departs from the reference's, and tells why it does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from lockstep_engine.explain import loops, sums
from lockstep_engine.explain.lab import Lab
from lockstep_engine.explain.pieces import Graph, Piece, Ref
from lockstep_engine.explain.sameness import departing, departs, held_to
from lockstep_engine.refusal import counted
from lockstep_schemas.dtypes import Array
from lockstep_schemas.explanation import Where

_WINDOW_BYTES = 2**25
"""Of the values that one probe returns."""
_MOST_MAGNIFIED = 3
"""Ops over which one op's error may grow and still be that op's."""

Values = dict[Ref, Array]


@dataclass(frozen=True)
class _Seen:
    """The values of some ops and of their operands, on both sides."""

    lab: Lab
    subject: Piece
    ours: Values
    theirs: Values

    def wrong(self, ops: Sequence[int], ours: Sequence[Array] | None, theirs: Sequence[Array] | None) -> set[int]:
        refs = self.subject.graph.results_of(ops)
        return {refs[index][0] for index in departing(self.lab, ours, theirs)}

    def wrong_alone(self, ops: Sequence[int], operands: Values) -> set[int]:
        case = self.subject.apart(ops, operands).case
        return self.wrong(ops, self.lab.on_backend(case).outputs, self.lab.on_reference(case))

    def unfaithful(self, ops: Sequence[int]) -> set[int]:
        """Those whose values are not what their own operands should give."""
        observed = [self.ours[ref] for ref in self.subject.graph.results_of(ops)]
        return self.wrong(ops, observed, self.lab.on_reference(self.subject.apart(ops, self.ours).case))

    def differs(self, ref: Ref) -> bool:
        return ref in self.ours and self.ours[ref].tobytes() != self.theirs[ref].tobytes()

    def where(self, op: int, kind: str, message: str, iteration: int | None = None) -> Where:
        graph = self.subject.graph
        found = (held_to(self.lab, self.ours[ref], self.theirs[ref], "its value") for ref in graph.results_of([op]))
        comparison = max(found, key=lambda each: each.differing)
        place = graph.place(op)
        fields = {"kind": kind, "message": f"{place} {message}", "place": place, "iteration": iteration}
        return Where.model_validate({**fields, "comparison": comparison})


def locate(lab: Lab) -> None:
    if not (lab.is_mismatch and lab.state.subject):
        return
    subject = lab.piece(lab.state.subject)
    windows = list(_windows(subject.graph))
    for number, ops in enumerate(windows, 1):
        lab.report(progress=f"part {number} of {len(windows)}" if len(windows) > 1 else "")
        if lab.once(f"window {number}", partial(_settled_by, lab, subject, ops)):
            return
    if lab.findings.where is None:
        message = "the fault vanishes when the values in between are observed, so a fusion or a rewrite is to blame"
        lab.report(where=Where(kind="rewritten", message=message))


def _windows(graph: Graph) -> Iterator[list[int]]:
    ops: list[int] = []
    size = 0
    for index in range(len(graph.ops)):
        own = sum(graph.type(ref).nbytes for ref in graph.results_of([index]))
        if ops and size + own > _WINDOW_BYTES:
            yield ops
            ops, size = [], 0
        ops, size = [*ops, index], size + own
    yield ops


def _settled_by(lab: Lab, subject: Piece, ops: list[int]) -> bool:
    """Error that has only accumulated settles nothing, since a later op may be wrong outright."""
    graph = subject.graph
    refs = sorted({*graph.results_of(ops), *graph.cuttable(graph.closed(ops))})
    case = subject.observing(refs).case
    ran = lab.on_backend(case)
    if ran.outputs is None or (theirs := lab.on_reference(case)) is None:
        why = ran.outcome.message if ran.outputs is None else "the reference failed"
        lab.note(f"the values in between could not be observed: {why}")
        return True
    seen = _Seen(lab, subject, dict(zip(refs, ran.outputs, strict=True)), dict(zip(refs, theirs, strict=True)))
    judged = [ref for ref in graph.results_of(ops) if ref not in graph.open]
    if not (departed := sorted({ref[0] for ref in judged if departs(lab, seen.ours[ref], seen.theirs[ref])})):
        return False

    alone, unfaithful = seen.wrong_alone(departed, seen.theirs), seen.unfaithful(departed)
    culprit = min(alone | unfaithful, default=None)
    if culprit is None:
        found, culprit = _magnified(seen, departed[0]), departed[0]
    elif culprit in alone:
        found = _alone(seen, culprit, seen.theirs, "the reference's own inputs")
    elif seen.wrong_alone([culprit], seen.ours):
        found = _alone(seen, culprit, seen.ours, "the inputs that it gets here")
    else:
        found = seen.where(
            culprit, "rewritten", "is right alone and wrong beside its neighbours, so a fusion or a rewrite is to blame"
        )
    if found.kind != "accumulated" or lab.findings.where is None:
        if culprit != departed[0]:
            lab.note(f"{graph.place(departed[0])} departs earlier, but only by rounding that has added up")
        lab.state.leads.append(lab.keep(subject.observing(graph.results_of([culprit]))))
        lab.report(where=found)
    return found.kind != "accumulated"


def _alone(seen: _Seen, op: int, operands: Values, whose: str) -> Where:
    lab, piece = seen.lab, seen.subject.apart([op], operands)
    if loop := loops.first_difference(lab, piece):
        after = f"departs in iteration {loop.iteration:,} of {loop.iterations:,}"
        if loop.body is None:
            message = f"{after}, which is right when it starts from the reference's state: rounding has added up"
            found = seen.where(op, "accumulated", message, loop.iteration)
        else:
            found = seen.where(op, "isolated", f"{after}, even from the reference's own state", loop.iteration)
    elif terms := sums.rounded_terms(lab, piece):
        message = (
            f"adds {terms:,} terms, and is off by no more than their rounding can add up to; it sums exact ones right"
        )
        found = seen.where(op, "accumulated", message)
    else:
        found = seen.where(op, "isolated", f"is wrong in isolation, on {whose}")
    lab.state.leads += map(lab.keep, [loop.body, piece] if loop and loop.body else [piece])
    return found


def _magnified(seen: _Seen, op: int) -> Where:
    """For an op that is right on what it is given. The small differences in that are followed back."""
    graph, trail, pending = seen.subject.graph, set[int](), [op]
    while pending:
        earlier = {ref[0] for ref in graph.operands[pending.pop()] if seen.differs(ref)} - trail
        trail |= earlier
        pending += earlier
    origins = [each for each in trail if not any(map(seen.differs, graph.operands[each]))]
    if (
        len(origins) == 1
        and len(trail) <= _MOST_MAGNIFIED
        and seen.theirs.keys() >= {*graph.cuttable(graph.closed(origins))}
    ):
        alone = seen.lab.on_backend(seen.subject.apart(origins, seen.theirs).case).outputs
        exact = [seen.theirs[ref] for ref in graph.results_of(origins)]
        if alone and all(a.tobytes() == b.tobytes() for a, b in zip(alone, exact, strict=True)):
            message = (
                f"magnifies a small error of {graph.place(origins[0])}. That is exact alone and not beside its "
                "neighbours, so a fusion or a rewrite is to blame"
            )
            return seen.where(op, "rewritten", message)
    since = f" over {counted(len(trail), 'op')}, from {graph.place(min(trail))}" if trail else ""
    return seen.where(op, "accumulated", f"is the first to depart, and is right alone: rounding has added up{since}")
