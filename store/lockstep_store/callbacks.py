"""Callbacks."""

from sqlalchemy import Connection

from lockstep_schemas.events import Callback
from lockstep_store.database import Store


def attach(connection: Connection, run: int, callback: Callback) -> None:
    """In the transaction that submits the run."""


def made_for(store: Store, run_id: str) -> Callback | None:
    """For the answer to a submission."""
    return None


def announce(connection: Connection, run: int) -> None:
    """In the transaction that closes the run."""
