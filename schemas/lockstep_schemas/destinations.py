"""Where callbacks may go."""


def admit(url: str) -> None:
    """Raises `Invalid`."""
