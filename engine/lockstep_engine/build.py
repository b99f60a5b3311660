"""A program made ready to run, in the way of its backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from lockstep_engine import passes, stepwise, xla
from lockstep_engine.allowed import admit_hlo, admit_ops, check_options
from lockstep_engine.interpreter import Interpreted
from lockstep_engine.load import Program
from lockstep_engine.protocol import Job
from lockstep_engine.refusal import Unsupported
from lockstep_schemas.backend import INTERPRETER, REFERENCES, STEPWISE
from lockstep_schemas.dtypes import Array

Route = Literal["verbatim", "converted"]


class Runnable(Protocol):
    @property
    def folded(self) -> bool: ...
    @property
    def memory_bytes(self) -> int: ...
    def run(self, inputs: Sequence[Array]) -> list[list[Array]]:
        """The outputs of each replica."""


@dataclass(frozen=True)
class Compiled:
    executable: xla.Executable
    program: Program

    @property
    def folded(self) -> bool:
        # An empty result is no constant that the compiler worked out: it had nothing to compute.
        return any(0 not in each.shape for each in self.program.results) and self.executable.optimized.is_constant

    @property
    def memory_bytes(self) -> int:
        return self.executable.memory_bytes

    def run(self, inputs: Sequence[Array]) -> list[list[Array]]:
        shapes = [each.shape for each in self.program.results] + [()] * len(self.program.trims)
        return self.executable.run(inputs, shapes)


def admit(job: Job, program: Program, device: xla.Device) -> Route:
    """Refuses what can be refused without compiling, and says by which route the rest will go."""
    wanted, hlo = job.case.compile, program.source.hlo
    if job.kind in REFERENCES:  # They have no passes and no options, and say what the module means.
        if job.kind == STEPWISE:
            admit_ops(program.plain.module, device.platform)
            device.admit(program.plain.devices)
        else:
            admit_ops(program.plain.module, device.platform, interpreted=True)
        return "converted" if hlo else "verbatim"
    check_options(wanted.options)
    device.admit(program.devices)
    if passes.runs_as_written(wanted, program, device.platform):
        admit_ops(program.module, device.platform) if hlo is None else admit_hlo(hlo, device.platform)
        return "verbatim" if hlo else "converted"
    if program.source.unconverted and hlo:
        admit_hlo(hlo, device.platform)
    passes.check_conversion(wanted, program)
    admit_ops(program.module, device.platform)
    return "converted" if hlo else "verbatim"


def build(job: Job, program: Program, device: xla.Device, runs: int) -> Runnable:
    """For a program that was admitted, and is to run so many times."""
    wanted = job.case.compile
    if job.kind == INTERPRETER:
        interpreted = Interpreted(program.plain)
        if (seconds := interpreted.seconds * runs) > job.seconds:
            raise Unsupported(
                f"the interpreter would need about {seconds:,.0f} s, and the case has {job.seconds:g}; "
                f"{STEPWISE} is the reference for large modules"
            )
        return interpreted
    if job.kind == STEPWISE:
        executable = device.compile(stepwise.with_barriers(program.plain), stepwise.OPTIONS, program.plain.devices)
    elif passes.runs_as_written(wanted, program, device.platform):
        executable = xla.compile_verbatim(device, passes.as_written(program), wanted.options, program.devices)
    else:
        options = {**wanted.options, **passes.skipping(wanted, device, program.devices)}
        executable = device.compile(program.module, options, program.devices)
    return Compiled(executable, program)
