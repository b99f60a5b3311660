"""Makes up for what failed to happen: a worker's answer, a message in Redis, a run's end."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from lockstep_store import expiry
from lockstep_store.database import Store
from lockstep_workers.periodic import every

_SWEEP_SECONDS = 1.0


def sweeping(store: Store, wake: Callable[[], None], unserved_seconds: float) -> AbstractContextManager[None]:
    def sweep() -> None:
        expiry.expire_leases(store)
        expiry.expire_deadlines(store)
        expiry.expire_unserved(store, unserved_seconds)
        wake()

    return every(_SWEEP_SECONDS, "sweep", sweep)
