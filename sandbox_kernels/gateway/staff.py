"""Which attendants a sandbox gets. This lasts as long as the gateway, and keeps what survives a restart."""

from __future__ import annotations

from collections.abc import Iterator

from ..attendant import Attendant, Desk
from ..control.requests import StartRequest
from ..network import Network
from ..packages import Packages, Store
from ..sync import Courier
from ..workspace import Guard, Prepared
from .about import About
from .file_access import FileAccess


class Staff:
    def __init__(self) -> None:
        self._layer = Store()

    def hire(self, request: StartRequest, prepared: Prepared, desk: Desk) -> Iterator[Attendant]:
        """Called on the supervisor's thread, before the guest exists. Raises `SandboxError`."""
        yield Guard(request.settings, prepared.plan, prepared.survey, prepared.workspace, desk)
        if prepared.copy is not None:
            yield Courier(prepared.copy, request.settings, request.folder, request.session, desk)
        yield FileAccess()
        yield About(request.settings, prepared.plan, desk)
        yield Network(request.settings.allow_hosts, prepared.plan, desk)
        yield Packages(self._layer, request.settings.disk, desk)

    def close(self) -> None:
        """The gateway is ending."""
        self._layer.close()
