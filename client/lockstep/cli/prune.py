"""`lockstep prune`."""


def prune() -> None:
    """Delete old runs."""
