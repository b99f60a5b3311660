"""The options that say how this host is to serve a backend."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lockstep_schemas.backend import REFERENCES
from lockstep_schemas.model import BackendName
from lockstep_schemas.refusals import Invalid, checked

if TYPE_CHECKING:
    from lockstep_engine.backends import Setup

_option = partial(typer.Option, rich_help_panel="Serving a backend on this host")
Target = Annotated[
    str | None,
    _option(metavar="NAME|FILE", help="What to compile for: a100, h100, b200 or a target file; or a TPU topology."),
]
Plugin = Annotated[Path | None, _option(metavar="LIB.so", help="A PJRT plugin, to serve the backend with.")]
PluginOptions = Annotated[
    list[str] | None, _option("--plugin-option", metavar="KEY=VALUE", help="For the plugin, as it makes its client.")
]
CustomCalls = Annotated[
    list[str] | None, _option("--custom-call", metavar="GLOB", help="Custom calls that may be executed.")
]


@dataclass(frozen=True)
class Hosting:
    target: str | None = None
    plugin: Path | None = None
    plugin_options: Sequence[str] | None = None
    custom_calls: Sequence[str] | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def setup(self, backend: str) -> "Setup":
        from lockstep_engine.backends import set_up

        name, options = checked(BackendName, backend, "BACKEND"), dict(map(_typed, self.plugin_options or ()))
        return set_up(name, self.target, str(self.plugin or ""), options, self.custom_calls or ())

    def setups(self, backends: Sequence[str]) -> list["Setup"]:
        """These options are for the one backend that they can be meant for, and the others are as they are built in."""
        from lockstep_engine.backends import built_in

        meant = [name for name in dict.fromkeys(backends) if name not in REFERENCES]
        if self.plugin or self.target:
            unknown = [name for name in meant if built_in(name) is None]
            compile_only = [name for name in meant if (row := built_in(name)) and not row.executes]
            meant = unknown or (compile_only if self.target else [name for name in meant if name != "cpu"]) or meant
            if len(meant) != 1:
                option = "--plugin" if self.plugin else "--target"
                raise Invalid(f"{option} is for one backend, and could mean {' or '.join(meant) or 'none of these'}")
        return [(self if name in meant else Hosting()).setup(name) for name in backends]


def _typed(pair: str) -> tuple[str, bool | int | float | str]:
    key, is_pair, value = pair.partition("=")
    if not key or not is_pair:
        raise Invalid(f"--plugin-option: {pair!r} is not KEY=VALUE")
    with suppress(ValueError):
        if isinstance(parsed := json.loads(value), bool | int | float | str):
            return key, parsed
    return key, value
