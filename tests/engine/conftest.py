import pytest

from lockstep_engine import xla
from lockstep_engine.judge import judge as judge_job
from lockstep_engine.protocol import Job
from lockstep_schemas.case import Case
from lockstep_schemas.limits import Limits


@pytest.fixture(scope="session")
def judge():
    """Judges a case in this process, on the CPU."""
    device = xla.Device("cpu")

    def outcome(module, inputs=None, outputs=None, *, limits=None, expect=None, **more):
        case = Case(module=module, inputs=inputs, expect={"outputs": outputs, **(expect or {})}, **more)
        job = Job(case=case.on("cpu", "cpu"), limits=Limits(**limits or {}))
        return judge_job(job, device, "cpu", lambda stage: None)[0]

    return outcome
