"""One case on one device, from its text to its verdict."""

import time
import traceback
from collections.abc import Callable
from typing import Any

from lockstep_engine import xla
from lockstep_engine.allowed import admit_ops, check_options
from lockstep_engine.expectations import expectations, explain
from lockstep_engine.inputs import bind_inputs, listed
from lockstep_engine.load import load
from lockstep_engine.protocol import Job
from lockstep_engine.records import joint_digest, record
from lockstep_engine.refusal import Refusal
from lockstep_schemas.dtypes import Array
from lockstep_schemas.result import Outcome, Stage, Verdict

_LONGEST_MESSAGE = 4000


class Log:
    """What a job has found so far. It outlasts a refusal, and tells the supervisor of each new stage."""

    def __init__(self, job: Job, announce: Callable[[Stage], None]) -> None:
        self.facts: dict[str, Any] = {}
        self.blobs: dict[str, bytes] = {}
        self.stage: Stage = "load"
        self._kept_bytes = job.limits.kept_bytes
        self._announce = announce
        self._timings: dict[str, float] = {}
        self._timed, self._since = "load", time.perf_counter()

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        self._announce(stage)
        self.clock(stage)

    def clock(self, step: str) -> None:
        now = time.perf_counter()
        self._timings[self._timed] = round(now - self._since, 6)
        self._timed, self._since = step, now

    def tensors(self, role: str, arrays: list[Array], names: list[str | None] | None = None) -> None:
        named = zip(arrays, names or [None] * len(arrays), strict=True)
        records = [record(array, name, self._kept_bytes, self.blobs) for array, name in named]
        self.facts |= {role: records, f"{role}_digest": joint_digest(records)}

    def outcome(self, verdict: Verdict, message: str, **facts: Any) -> Outcome:
        self.clock("")
        if len(message) > _LONGEST_MESSAGE:  # XLA's errors can quote the whole module.
            message = message[:_LONGEST_MESSAGE] + " ..."
        return Outcome(verdict=verdict, message=message, timings=self._timings, **self.facts, **facts)


def judge(
    job: Job, device: xla.Device, platform: str, announce: Callable[[Stage], None]
) -> tuple[Outcome, list[bytes]]:
    """The outcome, and the bytes of the tensors that it keeps."""
    log = Log(job, announce)
    try:
        with xla.mlir_context():
            outcome = log.outcome(*_verdict(job, device, platform, log))
    except Refusal as refusal:
        message = f"line {refusal.line}: {refusal}" if refusal.line else str(refusal)
        outcome = log.outcome(refusal.verdict, message, stage=log.stage, line=refusal.line)
    except MemoryError:
        outcome = log.outcome(Verdict.ERROR, "the runner ran out of memory", stage=log.stage)
    except Exception as error:  # jaxlib raises many kinds on odd modules. Each is this case's, and no pass.
        message = f"{type(error).__name__}: {error}"
        outcome = log.outcome(
            Verdict.ERROR, message, stage=log.stage, stderr=traceback.format_exc()[-_LONGEST_MESSAGE:]
        )
    return outcome, list(log.blobs.values())


def _verdict(job: Job, device: xla.Device, platform: str, log: Log) -> tuple[Verdict, str]:
    case = job.case
    program = load(b"\n" * (case.module_line - 1) + (case.source or b""))
    log.facts |= {"route": program.route, "lifted": len(program.lifted)}
    runnable = case.inputs is not None or not program.parameters
    inputs = bind_inputs(case.inputs or [], program.parameters) + program.lifted if runnable else []
    if runnable:
        log.tensors("inputs", inputs)
    expected = expectations(case.expect, program, platform)
    if expected and not runnable:
        raise Refusal(f"the case gives no inputs, but the module takes {listed(program.parameters)}")

    log.enter("compile")
    check_options(case.compile.options)
    admit_ops(program.module, platform)
    executable = device.compile(program.module, case.compile.options)
    # An empty result is no constant that the compiler worked out: it had nothing to compute.
    log.facts["folded"] = any(0 not in each.shape for each in program.results) and executable.is_constant
    if not runnable:
        return Verdict.UNCHECKED, "it compiled, and the case gives no inputs to run it with"

    log.enter("execute")
    if (needed := executable.memory_bytes) > job.limits.job_bytes:
        raise Refusal(f"the program needs {needed / 2**30:.3g}GiB of memory, over {job.limits.name('job_bytes')}")
    outputs = executable.run(inputs)

    log.clock("compare")
    log.tensors("outputs", outputs, program.result_names)
    if not expected:
        return (
            Verdict.UNCHECKED,
            "it ran, and there is nothing to judge: no expected outputs, and no check calls",
        )
    comparisons = [each.judge(outputs) for each in expected]
    log.facts["comparisons"] = comparisons
    log.facts["reference"] = " and ".join(dict.fromkeys(each.source for each in expected))
    if all(each.passed for each in comparisons):
        return Verdict.PASS, ""
    return Verdict.FAIL, explain(comparisons, outputs)
