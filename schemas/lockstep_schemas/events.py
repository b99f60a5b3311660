"""Callbacks: where they go, and what they say."""

from lockstep_schemas.model import Written


class Callback(Written):
    url: str
    secret: str | None = None
