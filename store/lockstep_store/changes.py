"""Two runs' results, case by case. Cases are matched by name."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, exists, select

from lockstep_schemas.diff import Change, Kind, Side, kind_of
from lockstep_schemas.result import Verdict
from lockstep_schemas.run import BRANCH, PULL_REQUEST_LABELS
from lockstep_store.tables import cases, labels, results, runs

is_of_a_pull_request = exists().where(labels.c.run == runs.c.number, labels.c.key.in_(PULL_REQUEST_LABELS))
_SIDE = (results.c.id.label("result"), results.c.backend, results.c.verdict, results.c.message, results.c.known)
_CANDIDATES = 200


def baseline_for(
    connection: Connection, suite: str, branch: str, backends: Sequence[str], before: int | None = None
) -> str | None:
    """The suite's latest whole run on a branch, of those that have any of these backends."""
    query = select(runs.c.id, runs.c.backends).where(
        runs.c.suite == suite,
        runs.c.conclusion.in_(["success", "failure"]),
        ~runs.c.partial,
        ~is_of_a_pull_request,
        exists().where(labels.c.run == runs.c.number, labels.c.key == BRANCH, labels.c.value == branch),
        runs.c.number != (before or 0),
    )
    latest = connection.execute(query.order_by(runs.c.number.desc()).limit(_CANDIDATES)).all()
    return next((row.id for row in latest if not set(row.backends).isdisjoint(backends)), None)


def changes_between(
    connection: Connection, before: Row[Any], after: Row[Any], backends: Sequence[tuple[str, str]]
) -> list[Change]:
    """A case is removed only from a run that has all its cases and all its results."""
    is_whole = after.finished_at is not None and not after.chose_cases
    found = []
    for old_backend, new_backend in backends:
        old, new = _by_case(connection, before, old_backend), _by_case(connection, after, new_backend)
        for case in new | (old if is_whole else {}):
            was, now = old.get(case), new.get(case)
            same_bits = was is not None and now is not None and was.outputs_digest == now.outputs_digest
            verdicts = [None if each is None else Verdict(each.verdict) for each in (was, now)]
            if kind := kind_of(*verdicts, same_bits=same_bits):
                found.append(Change(kind=kind, case=case, before=_side(was), after=_side(now)))
    order = {kind: place for place, kind in enumerate(Kind)}
    return sorted(found, key=lambda change: order[change.kind])


def _by_case(connection: Connection, run: Row[Any], backend: str) -> dict[str, Row[Any]]:
    query = select(cases.c.name, results.c.outputs_digest, *_SIDE).select_from(results.join(cases))
    query = query.where(results.c.run == run.number, results.c.backend == backend).order_by(results.c.position)
    return {row.name: row for row in connection.execute(query)}


def _side(row: Row[Any] | None) -> Side | None:
    return None if row is None else Side.model_validate(row._mapping)
