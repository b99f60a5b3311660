"""How a step of the job turns a case down."""

from lockstep_schemas.result import Verdict


class Refusal(Exception):
    """The case is at fault: its verdict is `error`, at the stage that raised this."""

    verdict = Verdict.ERROR

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Unsupported(Refusal):
    """The case is sound, and this backend lacks an op, type, custom call or option that it needs."""

    verdict = Verdict.UNSUPPORTED


def counted(number: int, noun: str) -> str:
    """`1 input`, `2 inputs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
