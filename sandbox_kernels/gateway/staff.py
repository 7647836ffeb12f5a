"""Which attendants a sandbox gets. This lasts as long as the gateway, and keeps what survives a restart."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

from ..attendant import Attendant
from ..control.requests import StartRequest
from ..network import Network
from ..packages import Packages, Store
from ..sync import Courier, Ledger
from ..workspace import Guard, Prepared
from ..workspace.rules import Access
from .about import About
from .attendance import Attendance
from .file_access import FileAccess


class Staff:
    def __init__(self) -> None:
        self._layer = Store()
        self._ledger = Ledger()

    @property
    def revision(self) -> int:
        """Goes up with each change to what a new sandbox is given."""
        return self._layer.revision

    def hire(self, request: StartRequest, prepared: Prepared, attendance: Attendance) -> Iterator[Attendant]:
        """Called on the supervisor's thread, before the guest exists. Raises `SandboxError`."""
        desk = attendance.new_desk
        yield Guard(request.settings, prepared.plan, prepared.survey, prepared.workspace, desk())
        if prepared.copy is not None:
            ledger = self._ledger if prepared.plan.is_self_contained else None
            yield Courier(prepared.copy, request.settings, request.folder, request.session, desk(), ledger)
        yield FileAccess()
        yield About(request.settings, prepared, desk())
        yield Network(request.settings.allow_hosts, prepared.plan, desk(), partial(_comes_back, prepared))
        yield Packages(self._layer, request.settings.disk, desk())

    def close(self) -> None:
        """The gateway is ending."""
        self._layer.close()


def _comes_back(prepared: Prepared, path: str) -> bool:
    """Whether the sync of a copied workspace may write this file of the host."""
    copy = prepared.copy
    if copy is None or not copy.comes_back or not path.startswith(os.path.join(copy.root, "")):
        return False
    return copy.access(os.path.relpath(path, copy.root).replace(os.sep, "/"), False) == Access.WRITE
