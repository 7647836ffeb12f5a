"""Which attendants a sandbox gets. This lasts as long as the gateway, and keeps what survives a restart."""

from __future__ import annotations

from collections.abc import Iterator

from ..attendant import Attendant, Desk
from ..control.requests import StartRequest
from ..workspace import Prepared


class Staff:
    def hire(self, request: StartRequest, prepared: Prepared, desk: Desk) -> Iterator[Attendant]:
        """Called on the supervisor's thread, before the guest exists. Raises `SandboxError`."""
        yield from ()

    def close(self) -> None:
        """The gateway is ending."""
