"""Across a run's backends: their pass rates, and who agrees with whom on a case."""

import functools
from collections import Counter, defaultdict

from sqlalchemy import func, select

from lockstep_schemas.agreement import Agreement, agreement
from lockstep_schemas.dtypes import Array
from lockstep_schemas.rates import UNKNOWN, Rate, Rates
from lockstep_schemas.result import ResultSummary, Verdict
from lockstep_store.database import Store
from lockstep_store.results import get_result, get_tensor, siblings
from lockstep_store.runs import run_row
from lockstep_store.tables import cases, results

_COLUMNS = {Verdict.PASS.value: "passed", Verdict.UNCHECKED.value: "unchecked"}


def rates(store: Store, run_id: str) -> Rates:
    kinds = (cases.c.ops, cases.c.types, results.c.backend, results.c.verdict)
    query = select(*kinds, func.count()).select_from(results.join(cases)).group_by(*kinds)
    with store.read() as connection:
        run = run_row(connection, run_id)
        rows = connection.execute(query.where(results.c.run == run.number, results.c.verdict != Verdict.SKIPPED)).all()
    tallies: dict[str, dict[str, Counter[tuple[str, str]]]] = defaultdict(lambda: defaultdict(Counter))
    for ops, types, backend, verdict, count in rows:
        key = (backend, _COLUMNS.get(verdict, "failed"))
        for group, names in (("backends", "all"), ("ops", ops), ("types", types)):
            for name in [UNKNOWN] if names is None else names.split():
                tallies[group][name][key] += count

    def by_backend(tally: Counter[tuple[str, str]]) -> dict[str, Rate]:
        return {name: Rate(**{column: tally[name, column] for column in Rate.model_fields}) for name in run.backends}

    ops, types = (
        {name: by_backend(each) for name, each in sorted(tallies[group].items())} for group in ("ops", "types")
    )
    return Rates(backends=by_backend(tallies["backends"]["all"]), ops=ops, types=types)


def agreement_on(store: Store, result_id: int) -> Agreement:
    """Of all the backends that ran this result's case."""
    everyone = siblings(store, result_id)
    full = functools.cache(lambda number: get_result(store, number))
    first = next((full(each.id) for each in everyone if each.outputs_digest), None)

    def outputs(summary: ResultSummary) -> list[Array] | None:
        result = full(summary.id)
        # Of several iterations, each result keeps the first that failed.
        if not all(each.kept for each in result.outputs) or (first and result.generated != first.generated):
            return None
        return [get_tensor(store, result.id, "outputs", index).array() for index in range(len(result.outputs))]

    return agreement(everyone, outputs, first.uses.ops if first and first.uses else ())
