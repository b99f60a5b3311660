"""A worker: runners pinned to one backend, its rows in the fleet, and the loop that claims their jobs."""

import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from lockstep_engine.backends import check_pool_name
from lockstep_engine.protocol import Job
from lockstep_schemas.limits import Limits
from lockstep_store import fleet, leases, references
from lockstep_store.database import Store
from lockstep_workers.periodic import every, surviving
from lockstep_workers.pinning import Pinning
from lockstep_workers.supervisor import Abandoned, CannotServe, Supervisor, Wanted

_TURN_SECONDS = 1.0
_RENEW_SECONDS = 1.0
"""Far more often than a lease needs, since a renewal is also how a cancelled job is noticed."""


class Worker:
    def __init__(self, store: Store, pinning: Pinning, limits: Limits, private_to: str | None = None) -> None:
        self.pinning = pinning
        self.queues = {name: fleet.queue_name(name, private_to) for name in pinning.pools}
        self.stopping = threading.Event()
        """Once set, the jobs in hand go back to the queue, and no more are claimed."""
        self.failure: CannotServe | None = None
        """Why it stopped by itself: it lost its device."""
        self._store, self._limits, self._private_to = store, limits, private_to
        self._ids: dict[str, int] = {}
        self._turns = deque(self.queues.values())
        self._supervisors = [Supervisor(pinning.backend, pinning.devices) for _ in range(pinning.concurrency)]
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
            check_pool_name(replace(self.pinning.backend, platform=self.fingerprint.platform), self.pinning.name)
            stack.callback(self._sign_off)
            for name, own_queue in self.queues.items():
                place = (socket.gethostname(), os.getpid(), self.pinning.devices, self.pinning.concurrency)
                registration = fleet.Registration(name, own_queue, *place)
                self._ids[name] = fleet.register(self._store, registration, self.fingerprint)
            stack.enter_context(every(fleet.HEARTBEAT_SECONDS, "heartbeat", self._beat))
            yield

    def drain(self, wake: Callable[[], None]) -> bool:
        """Does jobs for about a second, on the calling thread. True if there may be more.

        `wake` is called if that made work for others, by asking for a reference or by giving one.
        """
        supervisor, handed_on = self._idle.get(), False
        try:
            until = time.monotonic() + _TURN_SECONDS
            self._turns.rotate()
            for own_queue in list(self._turns):
                while not self.stopping.is_set() and (lease := leases.claim(self._store, own_queue)):
                    handed_on |= self._do(lease, supervisor)
                    if time.monotonic() > until:
                        return True
            return handed_on
        finally:
            self._idle.put(supervisor)
            if handed_on:
                wake()

    def _do(self, lease: leases.Lease, supervisor: Supervisor) -> bool:
        """Whether that made work for others."""
        job, tensors = self._job(lease)
        try:
            outcome, kept = supervisor.run(job, tensors, self._while_held(lease))
        except Abandoned:
            leases.release(self._store, lease)
            return False
        except CannotServe as failure:  # No fault of the case's, so another worker gets it.
            self.failure = failure
            self.stopping.set()
            leases.release(self._store, lease)
            return False
        if isinstance(outcome, str):
            references.park(self._store, lease, job.case, outcome, fleet.queue_name(outcome, self._private_to))
            return True
        self.fingerprint = outcome.fingerprint or self.fingerprint
        leases.finish(self._store, lease, self._ids[lease.backend], outcome, kept)
        return job.as_reference

    def _job(self, lease: leases.Lease) -> tuple[Job, list[bytes]]:
        """With the outputs of its reference, if that has answered."""
        asker = lease.gives and references.asker(self._store, lease.gives)
        answer = references.answer_of(self._store, lease.needs) if lease.needs else None
        case = leases.case_of(self._store, lease).on(*asker or (lease.backend, self.fingerprint.platform))
        job = Job(
            case=case.for_reference() if lease.gives else case,
            limits=self._limits,
            backend=lease.backend,
            kind=self.pinning.backend.name if lease.backend == self.pinning.name else lease.backend,
            as_reference=lease.gives is not None,
            answered_by=answer.backend if answer else None,
            answer=answer.outcome if answer else None,
        )
        return job, list(answer.tensors.values()) if answer else []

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
            for each in self._ids.values():
                fleet.heartbeat(self._store, each, self.fingerprint)

    def _sign_off(self) -> None:
        with surviving("signing off"):
            for each in self._ids.values():
                fleet.sign_off(self._store, each)
