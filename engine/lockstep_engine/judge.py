"""One case on one device, from its bytes to its verdict."""

import re
import traceback
from collections.abc import Callable, Sequence

from lockstep_engine import xla
from lockstep_engine.build import admit
from lockstep_engine.execution import Execution
from lockstep_engine.expectations import Expectations
from lockstep_engine.load import load
from lockstep_engine.log import LONGEST_MESSAGE, Log
from lockstep_engine.protocol import Job, Reply
from lockstep_engine.references import NeedsReference, consult
from lockstep_engine.refusal import Refusal
from lockstep_engine.trials import Trials
from lockstep_schemas.result import Answer, Outcome, Stage, Verdict
from lockstep_schemas.tensor import digest


def judge(
    job: Job, blobs: Sequence[bytes], device: xla.Device, announce: Callable[[Stage], None]
) -> tuple[Reply, list[bytes]]:
    """The outcome with the bytes of the tensors that it keeps, or else the reference that the job needs first."""
    log, answer = Log(job.limits.kept_bytes, announce), None
    if job.answered_by and job.answer:
        answer = Answer(job.answered_by, job.answer, {digest(each): each for each in blobs})
    try:
        with xla.mlir_context():
            outcome = log.outcome(*_verdict(job, answer, device, log))
    except NeedsReference as needs:
        return Reply(needs=needs.backend), []
    except Refusal as refusal:
        outcome = _refused(refusal, job.case.expect.error, log)
    except MemoryError:
        outcome = log.outcome(Verdict.ERROR, "the runner ran out of memory", stage=log.stage)
    except Exception as error:  # jaxlib raises many kinds on odd modules. Each is this case's, and no pass.
        message = f"{type(error).__name__}: {error}"
        outcome = log.outcome(Verdict.ERROR, message, stage=log.stage, stderr=traceback.format_exc()[-LONGEST_MESSAGE:])
    return Reply(outcome=outcome), log.blobs


def _verdict(job: Job, answer: Answer | None, device: xla.Device, log: Log) -> tuple[Verdict, str]:
    case = job.case
    program = load(case, device.platform, as_reference=job.as_reference)
    log.facts["lifted"] = len(program.lifted)
    log.notes += program.notes
    theirs = answer and answer.outcome.fingerprint
    expected = Expectations(case.expect, program, [device.platform, *([theirs.platform] if theirs else [])])
    trials = Trials(case, program, device.platform, job.limits)

    log.enter("compile")
    log.facts["route"] = admit(job, program, device)
    reference = None
    if not (expected.stated or case.expect.error or job.as_reference):
        reference = consult(job, answer, program, device.platform, len(trials.seeds))
    execution = Execution(job, program, trials, device, log)

    if job.as_reference:
        return execution.for_others()
    if case.expect.error:
        execution.against(lambda trial, replica: [], case.distribution)
        log.facts["reference"] = "error"
        return Verdict.FAIL, f"it ran with no error, and one that matches {case.expect.error!r} was expected"
    return execution.against_reference(reference, expected) if reference else execution.against_stated(expected)


def _refused(refusal: Refusal, pattern: str | None, log: Log) -> Outcome:
    verdict, message = refusal.verdict, refusal.message
    if pattern is not None and refusal.can_be_expected:
        log.facts["reference"] = "error"
        if re.search(pattern, message):
            verdict, message = Verdict.PASS, f"it failed as expected: {message}"
        else:
            verdict, message = Verdict.FAIL, f"an error that matches {pattern!r} was expected, but it was: {message}"
    return log.outcome(verdict, message, stage=log.stage, line=refusal.line)
