"""A run: cases × backends, submitted together."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from lockstep_schemas.case import Case, Seconds
from lockstep_schemas.limits import Limits
from lockstep_schemas.model import BackendName, Name, Reported, Written
from lockstep_schemas.refusals import Invalid, Location, field_path, titled, validated
from lockstep_schemas.result import Verdict

Status = Literal["queued", "running", "finished"]
Conclusion = Literal["success", "failure", "cancelled"]

_A_YEAR = 365 * 24 * 3600


class RunRequest(Written):
    cases: Annotated[list[Case], Field(min_length=1)]
    backends: Annotated[list[BackendName], Field(min_length=1, max_length=100)] = ["cpu"]
    suite: Name = "default"
    labels: Annotated[dict[Name, Name], Field(max_length=100)] = {}
    """Such as branch and commit."""
    deadline: Annotated[Seconds, Field(le=_A_YEAR)] | None = None
    """Seconds after which the jobs that are left end as `unavailable`."""

    @field_validator("backends")
    @classmethod
    def _each_once(cls, backends: list[str]) -> list[str]:
        return list(dict.fromkeys(backends))

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        seen: dict[str, int] = {}
        for position, name in enumerate(self.names):
            if seen.setdefault(name, position) != position:
                raise ValueError(f"cases[{seen[name]}] and cases[{position}] have the same name, {name!r}")
        return self

    @property
    def names(self) -> list[str]:
        return [case.name or f"#{number}" for number, case in enumerate(self.cases, 1)]

    @property
    def references(self) -> list[str]:
        """The backends that cases name as their reference."""
        named = (variant.expect.reference for case in self.cases for variant in case.variants)
        return list(dict.fromkeys(filter(None, named)))

    def enforce(self, limits: Limits) -> None:
        limits.enforce("cases", len(self.cases), f"a run of {len(self.cases):,} cases")
        for name, case in zip(self.names, self.cases, strict=True):
            for variant in case.variants:
                limits.enforce("module_bytes", len(variant.source or b""), f"case {name!r}: module")
                limits.enforce("job_seconds", variant.timeout or 0, f"case {name!r}: timeout")


def run_request(data: object, limits: Limits | None = None) -> RunRequest:
    """`data` as a request, or `Invalid` with the case and field at fault."""
    cases = data.get("cases") if isinstance(data, dict) else None
    if limits and isinstance(cases, list):  # Before the work of reading them.
        limits.enforce("cases", len(cases), f"a run of {len(cases):,} cases")
    return validated(RunRequest, data, _by_case_name(cases if isinstance(cases, list) else []))


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    """Labels from `KEY=VALUE`, as command lines, forms and queries give them."""
    labels = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        if not key or not value:
            raise Invalid(f"label: {pair!r} is not KEY=VALUE")
        labels[key] = value
    return labels


def _by_case_name(cases: list[object]) -> Callable[[Location], str]:
    def place(location: Location) -> str:
        match location:
            case ("cases", int(index), *rest) if index < len(cases):
                case = cases[index]
                name = case.get("name") if isinstance(case, dict) else None
                title = f"case {name[:100]!r}" if isinstance(name, str) else f"cases[{index}]"
                return titled(title, rest)
        return field_path(location)

    return place


class BackendProgress(Reported):
    """How far one backend is with one run."""

    name: str
    counts: dict[Verdict, int]
    queued: int
    running: int


class Run(Reported):
    id: str
    suite: str
    labels: dict[str, str]
    status: Status
    conclusion: Conclusion | None
    """Set once the run is finished."""
    total: int
    """Cases × backends."""
    done: int
    counts: dict[Verdict, int]
    """The results so far, by verdict."""
    backends: list[BackendProgress]
    waiting_for: list[str]
    """The backends, references among them, that have jobs of this run and no live worker."""
    submitter: str | None
    """The name of the token that submitted it."""
    created_at: datetime
    deadline_at: datetime | None
    finished_at: datetime | None


class RunPage(Reported):
    """Runs, the newest first."""

    items: list[Run]
    next: str | None
    """Pass as `?cursor=` for the next page. Null on the last."""
