"""Pruning old runs, as a chore of the server's."""

from contextlib import AbstractContextManager, nullcontext

from lockstep_store.database import Store


def pruning(store: Store) -> AbstractContextManager[None]:
    return nullcontext()
