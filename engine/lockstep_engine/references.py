"""Judging against another backend: which one to ask, and how far its answer can be trusted."""

from dataclasses import dataclass

import numpy as np

from lockstep_engine.interpreter import Interpreted
from lockstep_engine.load import Program
from lockstep_engine.open_values import open_results
from lockstep_engine.protocol import Job
from lockstep_engine.refusal import Refusal
from lockstep_schemas.backend import INTERPRETER, STEPWISE
from lockstep_schemas.dtypes import Array, TensorType
from lockstep_schemas.result import Answer, Verdict
from lockstep_schemas.tensor import TypedTensor

PATIENCE_SECONDS = 3
"""If the interpreter would need longer, it is not the default."""


class NeedsReference(Exception):
    """The job can go on once this backend has answered."""

    def __init__(self, backend: str) -> None:
        self.backend = backend


@dataclass(frozen=True)
class Reference:
    answer: Answer | None
    obstacle: str | None
    """Why the answer, if there is one, cannot be judged against."""
    open: dict[int, str]
    """The results that are not to be compared, each with the op that leaves it open."""
    caveat: str | None = None

    def outputs(self, trial: int, trials: int) -> list[Array]:
        assert self.answer is not None
        records = self.answer.outcome.outputs
        width = len(records) // trials
        return [
            TypedTensor(dtype=each.dtype, shape=each.shape, base64=self.answer.tensors[each.digest]).array()
            for each in records[trial * width : (trial + 1) * width]
        ]


def consult(job: Job, answer: Answer | None, program: Program, platform: str, runs: int) -> Reference:
    """Raises `NeedsReference` until `answer` is the one that counts."""
    named = job.case.expect.reference
    if not program.results:
        return Reference(None, "the module returns nothing", {})
    try:
        left_open = open_results(program.plain.entry)
    except Refusal as refusal:
        if named in (None, INTERPRETER, STEPWISE):
            return Reference(None, f"no reference can run it: {refusal.message}", {})
        left_open = {}
    if len(left_open) >= len(program.results):
        return Reference(None, f"the spec leaves its values open: they come from {left_open[0]}", left_open)
    if answer is None:
        raise NeedsReference(named or (STEPWISE if unfit(job, program, runs) else INTERPRETER))
    # A backend that is its own reference waits for the answer too, which says how the inputs are drawn.
    if answer.backend == job.backend:
        why = f", and the interpreter is none here: {unfit(job, program, runs) or 'it failed'}" if not named else ""
        return Reference(answer, f"{job.backend} cannot be its own reference{why}", left_open)
    if answer.outcome.verdict != Verdict.UNCHECKED:
        if not named and answer.backend == INTERPRETER:
            raise NeedsReference(STEPWISE)
        gist = answer.outcome.message.partition("\n")[0]
        return Reference(answer, f"the reference {answer.backend} gave {answer.outcome.verdict}: {gist}", left_open)
    return Reference(answer, None, left_open, _caveat(answer.backend, named, program, platform, job.kind))


def unfit(job: Job, program: Program, runs: int) -> str | None:
    """Why the interpreter is not the default reference of this job."""
    if job.backend == INTERPRETER:
        return "it is the backend under test"
    if job.case.compile.ftz:
        return "it would keep the subnormals that the case flushes"
    try:
        interpreted = Interpreted(program.plain)
    except Refusal as refusal:
        return str(refusal)
    if interpreted.drifts:
        return f"it would round the sums of {interpreted.drifts} at each step"
    if interpreted.has_open_loop:
        return "the length of a loop is not known"
    if (seconds := interpreted.seconds * runs) > min(PATIENCE_SECONDS, job.seconds / 4):
        return f"it would need about {seconds:,.0f} s"
    return None


def _caveat(backend: str, named: str | None, program: Program, platform: str, kind: str) -> str | None:
    if backend == STEPWISE and platform == "cpu" and kind != INTERPRETER:
        return f"{STEPWISE} shares the CPU's kernels, so it finds only faults of rewriting and fusion"
    if named == INTERPRETER and (op := Interpreted(program.plain).drifts):
        return f"the interpreter rounds the sums of {op} at each step, so it is a poor reference here"
    return None


def undefined_share(outputs: list[Array]) -> float:
    """Of the output that has the most NaN and infinities."""
    return max((float(np.mean(~np.isfinite(each))) for each in outputs if _has_floats(each)), default=0)


def is_all_nan(output: Array) -> bool:
    return _has_floats(output) and bool(np.isnan(output).all())


def _has_floats(output: Array) -> bool:
    return output.size > 0 and TensorType.of(output).element.kind in ("float", "complex")
