"""Lockstep's Python client. What this file exports is the whole public API.

with lockstep.Client("http://127.0.0.1:8000") as client:
    run = client.wait(client.submit(lockstep.load_cases("examples"), ["cpu"]).id)
    for result in client.results(run.id):
        print(result.case, result.backend, result.verdict)
"""

from lockstep.builtin import builtin_cases
from lockstep.client import Client
from lockstep.from_jax import case_from_jax
from lockstep.running import run
from lockstep_schemas.accuracy import Accuracy
from lockstep_schemas.agreement import Agreement
from lockstep_schemas.backend import Backend, Fingerprint
from lockstep_schemas.case import Case
from lockstep_schemas.comparison import Comparison
from lockstep_schemas.diff import Diff, History
from lockstep_schemas.explanation import Explanation
from lockstep_schemas.folders import load_cases
from lockstep_schemas.rates import Rates
from lockstep_schemas.refusals import (
    Conflict,
    Invalid,
    LockstepError,
    NotFound,
    TooLarge,
    Unauthorized,
    Unreachable,
)
from lockstep_schemas.result import Result, ResultSummary, Verdict
from lockstep_schemas.run import Run

__all__ = [
    "Accuracy",
    "Agreement",
    "Backend",
    "Case",
    "Client",
    "Comparison",
    "Conflict",
    "Diff",
    "Explanation",
    "Fingerprint",
    "History",
    "Invalid",
    "LockstepError",
    "NotFound",
    "Rates",
    "Result",
    "ResultSummary",
    "Run",
    "TooLarge",
    "Unauthorized",
    "Unreachable",
    "Verdict",
    "builtin_cases",
    "case_from_jax",
    "load_cases",
    "run",
]
