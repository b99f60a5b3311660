"""`lockstep run`: submit, watch, report."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lockstep.cli import hosting, report, selection
from lockstep.cli.source import AsJson, Server, Source, submitted
from lockstep_schemas.case import Distribution
from lockstep_schemas.files import CASE_SUFFIXES, MODULE_SUFFIXES
from lockstep_schemas.folders import load_cases
from lockstep_schemas.model import printable
from lockstep_schemas.refusals import Invalid
from lockstep_schemas.run import Run, parse_labels, run_request

_REFRESH_SECONDS = 0.5
_judging = partial(typer.Option, rich_help_panel="In place of what the cases say")


def run(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Case files, modules, or folders of them.")],
    backend: Annotated[
        list[str] | None,
        typer.Option("--backend", "-b", metavar="NAME", help="Repeat it for each. By default, cpu."),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option("-k", metavar="PATTERN", help="Only the cases with this text or glob in their names."),
    ] = None,
    inputs: Annotated[
        list[Path] | None, _judging(metavar="FILE", help="A .npz file, or repeat it with a .npy file for each.")
    ] = None,
    outputs: Annotated[list[Path] | None, _judging(metavar="FILE", help="The expected ones, likewise.")] = None,
    reference: Annotated[
        str | None, _judging(metavar="BACKEND", help="What a case with no outputs or checks is judged against.")
    ] = None,
    seed: Annotated[int | None, _judging(metavar="N", help="Of generated inputs.")] = None,
    distribution: Annotated[Distribution | None, _judging(help="Of generated inputs.")] = None,
    iterations: Annotated[int | None, _judging(metavar="N", help="How many sets of inputs to generate.")] = None,
    fill_elided: Annotated[
        bool, _judging("--fill-elided", help="Fill the constants that were printed as {...} from the seed.")
    ] = False,
    keep: Annotated[
        list[str] | None, _judging(metavar="STAGE", help="Keep the text of this stage, or the module after this pass.")
    ] = None,
    target: hosting.Target = None,
    plugin: hosting.Plugin = None,
    plugin_options: hosting.PluginOptions = None,
    custom_calls: hosting.CustomCalls = None,
    server: Server = None,
    suite: Annotated[str, typer.Option(metavar="NAME", help="The name that the run is filed under.")] = "default",
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Such as branch=main.")] = None,
    deadline: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="After this, what is left ends as unavailable.")
    ] = None,
    every_row: report.EveryRow = False,
    as_json: AsJson = False,
) -> None:
    """Run cases on backends, and print the verdicts.

    Exits with 0 if the run succeeded, 1 if it failed, and 2 if it could not be made.
    """
    cases = load_cases(*paths, note=_note)
    if not cases:
        sought = ", ".join(f"*{suffix}" for suffix in CASE_SUFFIXES + MODULE_SUFFIXES)
        raise Invalid(f"no cases in {', '.join(map(str, paths))}; a folder is searched for {sought} and XLA's dumps")
    fields = {"seed": seed, "distribution": distribution, "iterations": iterations, "keep": keep}
    cases = selection.amended(
        selection.matching(cases, patterns) if patterns else cases,
        {"inputs": selection.tensor_files(inputs or [], "--inputs"), "fill_elided": fill_elided or None, **fields},
        {"outputs": selection.tensor_files(outputs or [], "--outputs"), "reference": reference},
    )
    request = run_request(
        {
            "cases": cases,
            "backends": backend or ["cpu"],
            "suite": suite,
            "labels": parse_labels(label or []),
            "deadline": deadline,
        }
    )
    for line in selection.misspellings(cases, request.backends):
        _note(line)
    how = hosting.Hosting(target, plugin, plugin_options, custom_calls)
    with _interruptions() as interrupted, submitted(request, server, how) as (source, run_id):
        finished = _watch(source, run_id, interrupted)
        report.print_run(source, finished, as_json=as_json, every_row=every_row)
    raise typer.Exit(0 if finished.conclusion == "success" else 1)


def _note(line: str) -> None:
    print(printable(line), file=sys.stderr)


@contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM is only noted, so that it cannot fall between making a run and knowing its id."""
    interrupted = threading.Event()

    def note(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, *hangup)}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _watch(source: Source, run_id: str, interrupted: threading.Event) -> Run:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    told: set[str] = set()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=None)
        while not interrupted.is_set():
            run = source.wait(run_id, _REFRESH_SECONDS)
            if run.status == "finished":
                return run
            progress.update(bar, total=run.total, completed=run.done, description=report.tally(run.counts).markup)
            for backend in sorted(set(run.waiting_for) - told):
                console.print(f"{run_id} is waiting: backend {backend} has no live worker")
            told = set(run.waiting_for)
    cancelled = source.cancel(run_id)  # First, since the terminal may be gone.
    console.print(f"cancelled {run_id}")
    return cancelled
