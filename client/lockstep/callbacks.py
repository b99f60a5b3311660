"""`Client.callbacks`."""

from lockstep.transport import Transport


class Callbacks:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
