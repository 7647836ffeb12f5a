"""The free space on the disks that a sandbox can write to. A mount has no quota."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable

from ..text import format_size, one_line

_FASTEST_DISK = 8 << 30
"""Bytes a second."""
_SHORTEST_WAIT, _LONGEST_WAIT = 0.01, 0.5
_NOTICEABLE = 8 << 20


class Space:
    def __init__(self, folders: Iterable[str], least: int | None) -> None:
        self.wait = _LONGEST_WAIT
        """Seconds in which no disk is likely to reach its floor."""
        self.is_falling = False
        self._free: dict[str, int] = {}
        self._floors: dict[str, int] = {}
        self._excused = False
        devices = set()
        for folder in folders:
            with contextlib.suppress(OSError):
                if least and (device := os.stat(folder).st_dev) not in devices:
                    devices.add(device)
                    self._free[folder] = shutil.disk_usage(folder).free
                    self._floors[folder] = min(least, self._free[folder] // 2)

    def check(self, *, by_others: bool = False) -> str | None:
        """Why the sandbox must end, if so. If others filled the disk, it may have half of the rest, once."""
        self.wait, self.is_falling = _LONGEST_WAIT, False
        for folder, floor in self._floors.items():
            try:
                free = shutil.disk_usage(folder).free
            except OSError:
                continue
            self.is_falling |= free < self._free[folder] - _NOTICEABLE
            self._free[folder] = free
            if free < floor and by_others and not self._excused:
                self._floors[folder], self._excused = free // 2, True
            elif free < floor:
                return (
                    f"The sandbox was ended, because the disk of {one_line(folder)} has only "
                    f"{format_size(free)} free (the `min_free_disk` setting). Its files are still there."
                )
            self.wait = max(_SHORTEST_WAIT, min(self.wait, (free - floor) / _FASTEST_DISK))
        return None
