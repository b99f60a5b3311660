"""The one way that jobs become results, and that the last of them closes its run."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, insert, select, update

from lockstep_schemas.result import Finding, Outcome, Verdict
from lockstep_store.clock import now
from lockstep_store.tables import jobs, results, runs

_LOCK = select(runs.c.number).where(runs.c.number == bindparam("run")).with_for_update(key_share=True)
_RECORD = insert(results).values(finished_at=now())
_COUNT_DOWN = (
    update(runs)
    .where(runs.c.number == bindparam("run"))
    .values(remaining=runs.c.remaining - bindparam("ended"))
    .returning(runs.c.remaining)
)


def lock_run(connection: Connection, run: int) -> None:
    """Makes a run's endings take turns. Two last results at once would each see the other's job still there."""
    connection.execute(_LOCK, {"run": run})


def result_row(outcome: Outcome, **place: Any) -> dict[str, Any]:
    """The gist goes into columns, to be listed and filtered, and the rest into `detail`."""
    detail = outcome.model_dump(mode="json")
    gist = {field: detail.pop(field) for field in Finding.model_fields}
    return {"worker": None, **place, **gist, "detail": detail}


def record(connection: Connection, run: int, rows: Sequence[dict[str, Any]]) -> None:
    """Stores results of a run that is locked, and closes it if they are its last."""
    if not rows:
        return
    connection.execute(_RECORD, [{**row, "run": run} for row in rows])
    if connection.scalar(_COUNT_DOWN, {"run": run, "ended": len(rows)}) == 0:
        close = {"finished_at": now(), "conclusion": _conclusion(connection, run)}
        connection.execute(update(runs).where(runs.c.number == run).values(close))


def end_jobs(connection: Connection, which: ColumnElement[bool], verdict: Verdict, message: str) -> None:
    """Ends jobs that no runner will finish, whether they are queued or leased."""
    template = result_row(Outcome(verdict=verdict, message=message))
    for run in connection.scalars(select(jobs.c.run).where(which).distinct().order_by(jobs.c.run)).all():
        lock_run(connection, run)
        ended = connection.execute(
            delete(jobs).where(jobs.c.run == run, which).returning(jobs.c.position, jobs.c.backend)
        )
        record(connection, run, [{**template, **job._mapping} for job in sorted(ended)])


def _conclusion(connection: Connection, run: int) -> str:
    def any_of(verdicts: list[Verdict]) -> bool:
        return bool(connection.scalar(select(exists().where(results.c.run == run, results.c.verdict.in_(verdicts)))))

    if any_of([Verdict.CANCELLED]):
        return "cancelled"
    return "failure" if any_of([verdict for verdict in Verdict if verdict.fails_the_run]) else "success"
