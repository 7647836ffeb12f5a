"""Who last changed each path of a workspace, so that a rollback undoes what cells wrote and nothing else.

It lasts as long as the gateway, through restarts and rollbacks.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from ..guest.tree import Entry
from .baseline import Baseline


class _Line(NamedTuple):
    entry: Entry | None = None
    """What the host had after the last change."""
    by_guest: int = 0
    by_host: int = 0


class Ledger:
    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.now = 0
        """Goes up with each sync."""
        self._lines: dict[str, _Line] = {}

    @contextlib.contextmanager
    def noting(self, baseline: Baseline, *, pulling: bool) -> Iterator[None]:
        before = dict(baseline.entries)
        try:
            yield
        finally:
            self.now += 1
            for path in {path for path, _ in before.items() ^ baseline.entries.items()}:
                entry, line = baseline.entries.get(path), self._lines.get(path, _Line())
                if _content(entry) in (_content(before.get(path)), _content(line.entry)):
                    continue
                if pulling and (entry is None or path in baseline.from_guest):
                    self._lines[path] = _Line(entry, self.now, line.by_host)
                else:
                    self._lines[path] = _Line(entry, line.by_guest, self.now)

    def written_since(self, moment: int) -> dict[str, Entry | None]:
        """What cells have changed or deleted since then, and nobody else has."""
        return {
            path: line.entry for path, line in self._lines.items() if line.by_host <= moment < line.by_guest
        }


def _content(entry: Entry | None) -> str | None:
    return None if entry is None else entry.content
