"""Writing the copy of a workspace that the host sends before the kernel starts."""

from __future__ import annotations

import os
from typing import Any

from .kernel import LaunchError


class SeedWriter:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._file: dict[str, Any] = {}

    def write(self, record: dict[str, Any], data: bytes) -> None:
        if record["op"] != "more":
            self._file = record
        path = os.path.join(self._folder, self._file["path"])
        try:
            if record["op"] == "dir":
                os.makedirs(path, record["mode"] & 0o777 | 0o700, exist_ok=True)
            elif record["op"] == "link":
                os.symlink(record["to"], path)
            else:
                self._append(path, data)
        except OSError as error:
            raise LaunchError(
                f"Cannot copy {path} into the sandbox: {error.strerror}. "
                "Leave it out with the `exclude` setting, or raise `disk`."
            ) from None

    def _append(self, path: str, data: bytes) -> None:
        mode = self._file["mode"] & 0o777 | 0o600
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "ab") as file:
            file.write(data)
        os.utime(path, (self._file["mtime"], self._file["mtime"]))
