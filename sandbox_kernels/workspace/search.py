"""Searching mounted folders for what a mount alone would not stop: sockets, FIFOs and Git repositories."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

MOST_ENTRIES = 500_000
MOST_SECONDS = 20.0

_FOLDER_COST = 10  # Opening a folder takes about as long as reading this many entries.
_TURN = 1000


@dataclass
class Search:
    skip: Container[str]
    """Folders that are hidden, or searched on their own."""
    special: list[str] = field(default_factory=list)
    repositories: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """Folders that cannot be listed, although a guest might get into them."""
    unfinished: list[str] = field(default_factory=list)

    def installed(self, root: str) -> None:
        """Search software, which cannot be left out, to the end. Bytecode folders are half of it, and safe."""
        for _ in self._walk(root, "__pycache__"):
            pass

    def bounded(self, roots: list[str]) -> None:
        """Search the folders in `roots` by turns, so that only the largest are left when the bound is met."""
        tops: list[str] = []
        for root in roots:
            for _ in self._list(root, tops):
                pass
        walks = deque((top, self._walk(top)) for top in sorted(tops))
        left, deadline = MOST_ENTRIES, time.monotonic() + MOST_SECONDS
        while walks and left > 0 and time.monotonic() < deadline:
            cost = next(walks[0][1], None)
            if cost is None:
                walks.popleft()
            else:
                left -= cost
                walks.rotate(-1)
        self.unfinished += sorted(top for top, _ in walks)

    def _walk(self, top: str, ignored: str = "") -> Iterator[int]:
        """Yields the work done, now and then."""
        folders, cost = [top], 0
        while folders:
            for count in self._list(folders.pop(), folders, ignored):
                if (cost := cost + count) >= _TURN:
                    yield cost
                    cost = 0
        yield cost

    def _list(self, folder: str, folders: list[str], ignored: str = "") -> Iterator[int]:
        count = _FOLDER_COST
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name == ".git":
                        self.repositories.append(entry.path)
                    if entry.is_file(follow_symlinks=False):
                        pass
                    elif entry.is_dir(follow_symlinks=False):
                        if entry.name != ignored and entry.path not in self.skip:
                            folders.append(entry.path)
                    elif not entry.is_symlink():
                        self.special.append(entry.path)
                    if (count := count + 1) >= _TURN:
                        yield count
                        count = 0
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self.unreadable.append(folder)
        yield count
