"""The `lockstep` command. Each command imports the service's packages only when it runs."""

import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from lockstep.cli import (
    accuracy,
    backends,
    callbacks,
    comparing,
    compiler,
    doctor,
    explain,
    logs,
    operate,
    prune,
    run,
    show,
    tokens,
)
from lockstep_schemas.model import printable
from lockstep_schemas.refusals import LockstepError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
app.command()(run.run)
app.command()(run.rerun)
app.command()(show.show)
app.command()(explain.explain)
app.command()(comparing.compare)
app.command()(accuracy.accuracy)
app.command()(comparing.diff)
app.command()(comparing.history)
app.command()(compiler.passes)
app.command()(doctor.doctor)
app.add_typer(backends.app, name="backends")
app.add_typer(callbacks.app, name="callbacks")
app.command()(operate.serve)
app.command()(operate.worker)
app.command()(operate.migrate)
app.command()(prune.prune)
app.add_typer(tokens.app, name="token")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lockstep {version('lockstep-xla')}")
        raise typer.Exit


@app.callback()
def _lockstep(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run one XLA program on many backends, and learn where they disagree."""


def main() -> None:
    try:
        app(prog_name="lockstep")
    except LockstepError as error:
        print(f"lockstep: {printable(logs.redacted(str(error)))}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # Or Python spends a fifth of a second looking for garbage as it exits.
