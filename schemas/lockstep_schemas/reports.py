"""A run for CI."""

from collections.abc import Sequence

from lockstep_schemas.diff import Diff
from lockstep_schemas.result import ResultSummary
from lockstep_schemas.run import Run


def junit_xml(run: Run, results: Sequence[ResultSummary], diff: Diff | None, public_url: str = "") -> bytes:
    raise NotImplementedError


def markdown(run: Run, results: Sequence[ResultSummary], diff: Diff | None, public_url: str = "") -> str:
    raise NotImplementedError
