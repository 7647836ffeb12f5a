"""Reads, writes and lists files for `Sandbox`."""

from __future__ import annotations

import socket
from typing import Any

from . import Service


class Files(Service):
    def __init__(self, options: dict[str, Any], config: dict[str, Any]) -> None:
        super().__init__(options, config)
        self._folders = config["cwd"], config["home"]

    def serve(self, connection: socket.socket) -> None:
        from . import _file_requests  # Most sandboxes never need it.

        _file_requests.serve(connection, *self._folders)


SERVICE = Files
