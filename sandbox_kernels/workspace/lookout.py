"""Finding what appears in writable folders: names on the built-in lists, and links that lead out."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ..guest import inotify
from . import names
from .paths import lineage, nearest, within
from .rules import Access

_MOST_BYTES = 32 << 20
"""Of memory for the paths that one look finds, and as much for the unwatched folders. A guest makes them."""
_LONGEST_PATH = 1024
_MOST_REPORTED = 10_000
_CLOCK_STEP = 2_000_000_000
"""Nanoseconds within which a file system may give two changes the same time."""
_QUICK_SWEEP = 0.005
_SWEEP_SHARE = 20


@dataclass(frozen=True)
class Survey:
    """The writable folders as the planner found them."""

    roots: frozenset[str] = frozenset()
    folders: tuple[str, ...] = ()
    listed: frozenset[str] = frozenset()
    links: frozenset[str] = frozenset()
    exposed: frozenset[str] = frozenset()
    access: Callable[[str], Access] = lambda path: Access.HIDDEN
    time_ns: int = 0


@dataclass
class Findings:
    protected: list[str] = field(default_factory=list)
    secret: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    written: dict[str, int] = field(default_factory=dict)
    """The size of each file that was written to, where inotify tells."""


class Lookout:
    """Folders that inotify cannot watch are swept: listed again if their time has changed."""

    def __init__(self, survey: Survey, events: inotify.Inotify | None) -> None:
        self.unwatched: dict[str, int] = {}
        """Each with the time from which a change counts."""
        self._survey = survey
        self._events = events
        self._reported: dict[str, int] = {}
        self._next_sweep = 0.0
        self._found = Findings()
        self._found_bytes = self._unwatched_bytes = 0

    def begin(self) -> None:
        for folder in self._survey.folders:
            if self._is_followed(folder):
                self._watch(folder, self._survey.time_ns)

    def look(self, *, sweep: bool) -> Findings:
        """What is new since the last look."""
        self._found, self._found_bytes = Findings(), 0
        changes: dict[str, int] = {}
        for mask, path in self._events.read() if self._events else ():
            changes[path] = changes.get(path, 0) | mask
        folders = sorted(self._survey.roots) if changes.pop("", 0) else []
        for path, mask in changes.items():
            if mask & (inotify.MADE | inotify.WRITTEN):
                folders += self._inspect(path, made=bool(mask & inotify.MADE))
        self._descend(folders)
        if sweep and self.unwatched and time.monotonic() >= self._next_sweep:
            self._sweep()
        return self._found

    def _is_followed(self, folder: str) -> bool:
        return len(folder) <= _LONGEST_PATH and self._survey.access(folder) == Access.WRITE

    def _has_room_for(self, path: str) -> bool:
        self._found_bytes += _size(path)
        return self._found_bytes <= _MOST_BYTES

    def _watch(self, folder: str, since: int) -> None:
        watched = self._events is not None and self._events.watch(folder)
        if not watched and self._unwatched_bytes < _MOST_BYTES:
            self._unwatched_bytes += 0 if folder in self.unwatched else _size(folder)
            self.unwatched[folder] = since - _CLOCK_STEP

    def _sweep(self) -> None:
        """A slow sweep is followed by a pause, so that a huge tree does not slow every cell."""
        started = time.thread_time()
        for folder, since in list(self.unwatched.items()):
            try:
                changed = os.lstat(folder).st_ctime_ns >= since
            except OSError:
                del self.unwatched[folder]
                self._unwatched_bytes -= _size(folder)
                continue
            if changed:
                self.unwatched[folder] = time.time_ns() - _CLOCK_STEP
                self._descend([each for each in self._list(folder) if each not in self.unwatched])
        took = time.thread_time() - started
        self._next_sweep = time.monotonic() + (took * _SWEEP_SHARE if took > _QUICK_SWEEP else 0)

    def _descend(self, folders: list[str]) -> None:
        while folders:
            if self._is_followed(folder := folders.pop()):
                self._watch(folder, time.time_ns())
                folders += self._list(folder)

    def _list(self, folder: str) -> list[str]:
        """Inspect its entries, and give the folders among them."""
        folders = []
        with contextlib.suppress(OSError):
            if os.path.realpath(folder) == folder:
                with os.scandir(folder) as entries:
                    for entry in entries:
                        if names.is_listed(entry.name) or not entry.is_file(follow_symlinks=False):
                            folders += self._inspect(entry.path, made=True)
        return folders

    def _inspect(self, path: str, *, made: bool) -> list[str]:
        """Gives `path` back if it is a folder to look into."""
        root = nearest(os.path.dirname(path), self._survey.roots)
        try:
            info = os.lstat(path)
        except OSError:
            return []
        if root is None:
            return []
        is_folder, is_link = stat.S_ISDIR(info.st_mode), stat.S_ISLNK(info.st_mode)
        if stat.S_ISREG(info.st_mode) and self._has_room_for(path):
            self._found.written[path] = info.st_size
        if path in self._survey.links:  # No mount can cover a link, so it may have been replaced.
            is_new = info.st_ctime_ns >= self._survey.time_ns
        else:
            is_new = is_link or path not in self._survey.listed
        if made and is_new:
            access = self._listed(path, root, is_folder)
            if access != Access.WRITE:
                self._report(self._found.protected if access else self._found.secret, path, info)
                return []
            if is_link and self._leads_out(path, root):
                self._report(self._found.links, path, info)
        return [path] if is_folder and made and self._has_room_for(path) else []

    def _listed(self, path: str, root: str, is_folder: bool) -> Access:
        if not names.is_listed(os.path.basename(path)) or names.is_foreign(path[len(root) :]):
            return Access.WRITE
        above = (each for each in lineage(path) if each == path or names.is_listed(os.path.basename(each)))
        if self._survey.exposed.intersection(above):
            return Access.WRITE
        return names.access(path, is_folder=is_folder)

    def _leads_out(self, link: str, root: str) -> bool:
        """Out of its mount, or to what the guest may not write itself."""
        try:
            real, text = os.path.realpath(link), os.readlink(link)
        except (OSError, RecursionError):
            return os.path.lexists(link)
        return climbs_late(text) or not within(real, root) or self._survey.access(real) != Access.WRITE

    def _report(self, paths: list[str], path: str, info: os.stat_result) -> None:
        version = info.st_ctime_ns if stat.S_ISLNK(info.st_mode) else 0
        if self._reported.get(path) != version and (self._has_room_for(path) or not paths):
            if len(self._reported) >= _MOST_REPORTED:
                self._reported.clear()
            self._reported[path] = version
            paths.append(path)


def _size(path: str) -> int:
    """With about what its place in a dict takes."""
    return sys.getsizeof(path) + 80


def climbs_late(text: str) -> bool:
    """Whether a link has `..` after a name. Where it leads then depends on what that name becomes."""
    seen_name = False
    for part in text.split("/"):
        if part == ".." and seen_name:
            return True
        seen_name |= part not in ("", ".", "..")
    return False
