"""Searching mounted folders for what a mount alone would not stop: sockets, FIFOs and listed names."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from ..errors import SettingsError
from ..text import one_line
from .names import is_listed

MOST_ENTRIES = 500_000
MOST_AT_TOP = 100_000
"""How many entries right in the roots may be other than plain files. Each is kept in memory."""
MOST_SECONDS = 20.0
SOFTWARE_DEPTH = 4
PACKAGE_FOLDERS = ("site-packages", "dist-packages")

_FOLDER_COST = 10  # Opening a folder takes about as long as reading this many entries.
_PATH_BYTES = 256  # A path that is kept counts as one more entry for each this many, which bounds memory.
_TURN = 1000


@dataclass
class Search:
    skip: Container[str]
    """Folders that are hidden, or searched on their own."""
    special: list[str] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """Folders that cannot be listed or entered, although a guest might get into them."""
    _wants_names: bool = True
    _spent: int = 0
    _started: float = field(default_factory=time.monotonic)

    def software(self, root: str) -> None:
        """Search where an installation's programs keep state. No installer puts a socket inside a package."""
        level, kept = [root], (self.listed, self.links, self.folders)
        self.listed, self.links, self.folders = [], [], []
        self._wants_names = False
        for _ in range(SOFTWARE_DEPTH):
            folders, level = level, []
            for folder in folders:
                self._list_all(folder, [] if folder.endswith(PACKAGE_FOLDERS) else level)
        self.listed, self.links, self.folders = kept
        self._wants_names = True

    def bounded(self, roots: list[str]) -> list[str]:
        """Search the folders in `roots` by turns. Returns those, the largest, that the bound cut short.

        If a root takes their own entries past `MOST_AT_TOP`, it returns that root and searches no more.
        """
        tops: list[str] = []
        kept = (tops, self.listed, self.links, self.special)
        most = sum(map(len, kept)) + MOST_AT_TOP
        for root in roots:
            if any(sum(map(len, kept)) > most for _ in self._list(root, tops)):
                return [root]
        return self._by_turns(tops)

    def exposed(self, roots: list[str]) -> None:
        """Like `bounded`, for roots that are shown in any case. Raises `SettingsError`.

        Their own folders and links past `MOST_AT_TOP` are passed over, but no entry that needs covering.
        """
        tops: list[str] = []
        most_links = len(self.links) + MOST_AT_TOP
        most_covered = len(self.listed) + len(self.special) + MOST_AT_TOP
        for root in roots:
            for _ in self._list(root, tops):
                if len(tops) > 2 * MOST_AT_TOP:
                    tops[:] = sorted(tops)[:MOST_AT_TOP]  # The search starts with these.
                del self.links[most_links:]
                if len(self.listed) + len(self.special) > most_covered:
                    raise SettingsError(
                        f"With {one_line(root)}, the folders in `expose` hold over {MOST_AT_TOP:,} sockets, "
                        "FIFOs and protected or hidden names. Move them to a subfolder, and `hide` it."
                    )
        self._by_turns(sorted(tops)[:MOST_AT_TOP])

    def _by_turns(self, tops: list[str]) -> list[str]:
        walks = deque((top, self._walk(top)) for top in sorted(tops))
        while walks and self._spent < MOST_ENTRIES and time.monotonic() < self._started + MOST_SECONDS:
            cost = next(walks[0][1], None)
            if cost is None:
                walks.popleft()
            else:
                self._spent += cost
                walks.rotate(-1)
        return sorted(top for top, _ in walks)

    def _list_all(self, folder: str, folders: list[str]) -> None:
        for _ in self._list(folder, folders):
            pass

    def _walk(self, top: str) -> Iterator[int]:
        """Yields the work done, now and then."""
        folders, cost = [top], 0
        while folders:
            for count in self._list(folders.pop(), folders):
                if (cost := cost + count) >= _TURN:
                    yield cost
                    cost = 0
        self._spent += cost

    def _list(self, folder: str, folders: list[str]) -> Iterator[int]:
        count = _FOLDER_COST
        self.folders.append(folder)
        try:
            os.lstat(os.path.join(folder, os.curdir))  # Listing works without the right to enter.
            with os.scandir(folder) as entries:
                for entry in entries:
                    if self._wants_names and is_listed(entry.name):
                        count += _keep(entry.path, self.listed)
                    if entry.is_file(follow_symlinks=False):
                        pass
                    elif entry.is_dir(follow_symlinks=False):
                        if entry.path not in self.skip:
                            count += _keep(entry.path, folders)
                    else:
                        count += _keep(entry.path, self.links if entry.is_symlink() else self.special)
                    if (count := count + 1) >= _TURN:
                        yield count
                        count = 0
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            self.unreadable.append(folder)
        yield count


def _keep(path: str, paths: list[str]) -> int:
    """Gives what that costs, beyond reading the entry."""
    paths.append(path)
    return sys.getsizeof(path) // _PATH_BYTES


def bound_sockets() -> set[str]:
    """The paths at which processes in this network namespace have sockets, where Linux lists them."""
    try:
        with open("/proc/net/unix", "rb") as table:
            rows = [line.rstrip(b"\n").split(None, 7) for line in table]
    except OSError:
        return set()
    return {os.path.normpath(os.fsdecode(row[7])) for row in rows if len(row) == 8 and row[7][:1] == b"/"}
