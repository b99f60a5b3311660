"""Callback delivery."""

from contextlib import AbstractContextManager, nullcontext

from lockstep_store.database import Store


def delivering(store: Store, public_url: str) -> AbstractContextManager[None]:
    return nullcontext()
