"""Offers the guest's `files` service. `Sandbox` talks to it through the control endpoint."""

from __future__ import annotations

from ..attendant import Attendant


class FileAccess(Attendant):
    name = "files"

    def __init__(self) -> None:
        self.options = {}
