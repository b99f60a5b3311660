"""Where a command reads runs from: a server, or the embedded database."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Protocol

import typer

from lockstep.cli.settings import Settings
from lockstep.client import Client
from lockstep_schemas.backend import Backend
from lockstep_schemas.dtypes import Array
from lockstep_schemas.result import Result, ResultSummary
from lockstep_schemas.run import Run

Server = Annotated[
    str | None,
    typer.Option(envvar="LOCKSTEP_SERVER", metavar="URL", help="A Lockstep server. Without one, this machine serves."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]


class Source(Protocol):
    """The part of `Client` that commands use."""

    def runs(self) -> Iterator[Run]: ...
    def wait(self, run_id: str, timeout: float) -> Run: ...
    def cancel(self, run_id: str) -> Run: ...
    def results(self, run_id: str) -> Iterator[ResultSummary]: ...
    def result(self, result_id: int) -> Result: ...
    def input(self, result_id: int, index: int) -> Array: ...
    def output(self, result_id: int, index: int) -> Array: ...
    def backends(self) -> list[Backend]: ...
    def retire(self, backend: str) -> None: ...


@contextmanager
def opened(server: str | None) -> Iterator[Source]:
    if server:
        with Client(server) as client:
            yield client
    else:
        from lockstep.cli.local import Local

        with closing(Settings.read().embedded_store()) as store:
            yield Local(store)
