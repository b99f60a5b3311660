"""A worker's runners. They need no database, so they can be starting while one is opened."""

from lockstep_workers.pinning import Pinning
from lockstep_workers.supervisor import Supervisor


class Crew:
    def __init__(self, pinning: Pinning) -> None:
        self.pinning = pinning
        self.supervisors = [Supervisor(pinning.backend, pinning.devices) for _ in range(pinning.concurrency)]

    def launch(self) -> None:
        """Does not wait for them."""
        for supervisor in self.supervisors:
            supervisor.launch()

    def close(self) -> None:
        for supervisor in self.supervisors:
            supervisor.close()
