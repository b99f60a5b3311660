"""A worker: runners pinned to one backend, a row in the fleet, and the loop that claims their jobs."""

import math
import os
import queue
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from lockstep_engine.backends import BuiltIn, built_in, check_pool_name
from lockstep_schemas.limits import Limits
from lockstep_schemas.refusals import Invalid
from lockstep_store import fleet, leases
from lockstep_store.database import Store
from lockstep_workers.periodic import every, surviving
from lockstep_workers.supervisor import Abandoned, CannotServe, Supervisor, Wanted

_TURN_SECONDS = 1.0
_RENEW_SECONDS = 1.0
"""Far more often than a lease needs, since a renewal is also how a cancelled job is noticed."""
_MOST_RUNNERS_BY_DEFAULT = 8


@dataclass(frozen=True)
class Pinning:
    """What a worker serves, and with what."""

    backend: BuiltIn
    name: str
    """The pool that it joins: the backend's own name, or one like `cuda-a100`."""
    devices: tuple[int, ...]
    concurrency: int

    @classmethod
    def of(
        cls,
        backend: str,
        name: str | None = None,
        devices: tuple[int, ...] = (),
        concurrency: int | None = None,
    ) -> "Pinning":
        """Fills in the defaults: an accelerator's first device and one runner, or a runner for each core."""
        row = built_in(backend)
        check_pool_name(row, name or row.name)
        if row.pin is None:
            if devices:
                raise Invalid(f"{row.name} has no devices to choose from; to choose cores, use taskset")
            cores = min(len(os.sched_getaffinity(0)), _MOST_RUNNERS_BY_DEFAULT)
            return cls(row, name or row.name, (), concurrency or cores)
        if row.exclusive and (concurrency or 1) > 1:
            raise Invalid(f"{row.hardware} admits one process; start a worker for each chip, with --devices")
        return cls(row, name or row.name, devices or (0,), concurrency or 1)

    @classmethod
    def sharing_a_host(cls, backends: Sequence[str]) -> list["Pinning"]:
        """The defaults for several backends in one process, with the cores divided among those that use them."""
        pinnings = [cls.of(backend) for backend in backends]
        on_cores = max(1, sum(not pinning.devices for pinning in pinnings))
        return [replace(pinning, concurrency=math.ceil(pinning.concurrency / on_cores)) for pinning in pinnings]


class Worker:
    def __init__(self, store: Store, pinning: Pinning, limits: Limits, private_to: str | None = None) -> None:
        self.pinning = pinning
        self.queue = fleet.queue_name(pinning.name, private_to)
        self.stopping = threading.Event()
        """Once set, the jobs in hand go back to the queue, and no more are claimed."""
        self.failure: CannotServe | None = None
        """Why it stopped by itself: it lost its device."""
        self._store = store
        self._supervisors = [Supervisor(pinning.backend, pinning.devices, limits) for _ in range(pinning.concurrency)]
        self._idle: queue.LifoQueue[Supervisor] = queue.LifoQueue()

    def launch(self) -> None:
        """Starts the runners without waiting for them, so that several workers can warm up at once."""
        for supervisor in self._supervisors:
            supervisor.launch()

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()

    @contextmanager
    def enlisted(self) -> Iterator[None]:
        """Joins the fleet, but only once every runner has its device."""
        with ExitStack() as stack:
            stack.callback(self.close)
            self.launch()
            for supervisor in self._supervisors:
                self.fingerprint = supervisor.ready()
                self._idle.put(supervisor)
            pin = self.pinning
            self._id = fleet.register(
                self._store,
                fleet.Registration(
                    pin.name, self.queue, socket.gethostname(), os.getpid(), pin.devices, pin.concurrency
                ),
                self.fingerprint,
            )
            stack.callback(self._sign_off)
            stack.enter_context(every(fleet.HEARTBEAT_SECONDS, "heartbeat", self._beat))
            yield

    def drain(self) -> bool:
        """Does jobs for about a second, on the calling thread. True if there may be more."""
        supervisor = self._idle.get()
        try:
            until = time.monotonic() + _TURN_SECONDS
            while not self.stopping.is_set() and (lease := leases.claim(self._store, self.queue)):
                self._do(lease, supervisor)
                if time.monotonic() > until:
                    return True
            return False
        finally:
            self._idle.put(supervisor)

    def _do(self, lease: leases.Lease, supervisor: Supervisor) -> None:
        case = leases.case_of(self._store, lease).on(self.pinning.name, self.pinning.backend.platform)
        try:
            outcome, tensors = supervisor.run(case, self._while_held(lease))
        except Abandoned:
            leases.release(self._store, lease)
        except CannotServe as failure:  # No fault of the case's, so another worker gets it.
            self.failure = failure
            self.stopping.set()
            leases.release(self._store, lease)
        else:
            self.fingerprint = outcome.fingerprint or self.fingerprint
            leases.finish(self._store, lease, self._id, outcome, tensors)

    def _while_held(self, lease: leases.Lease) -> Wanted:
        renewed, held = time.monotonic(), True

        def wanted() -> bool:
            nonlocal renewed, held
            if time.monotonic() - renewed > _RENEW_SECONDS:
                with surviving("renewing a lease"):
                    held = leases.renew(self._store, lease)
                renewed = time.monotonic()
            return held and not self.stopping.is_set()

        return wanted

    def _beat(self) -> None:
        if self.failure is None:
            fleet.heartbeat(self._store, self._id, self.fingerprint)

    def _sign_off(self) -> None:
        with surviving("signing off"):
            fleet.sign_off(self._store, self._id)
