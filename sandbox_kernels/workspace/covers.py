"""Masks and read-only mounts cover a file, not its name: when the host replaces the file, they are lost."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterator, Sequence

from ..plan import Mount
from .paths import moved_back, nearest

_MOST_HELD = 200


def covered(mounts: Sequence[Mount]) -> Iterator[tuple[str, Mount]]:
    """Each host path that the guest would get more of without its mount, and that mount."""
    by_target = {mount.target: mount for mount in mounts}
    for mount in mounts:
        holder = by_target.get(nearest(posixpath.dirname(mount.target), by_target) or "")
        if holder is None or holder.kind not in ("rw", "ro"):
            continue
        path = moved_back(mount.target, holder.source, holder.target)
        if mount.kind.startswith("hide") or (holder.kind, mount.kind, mount.source) == ("rw", "ro", path):
            yield path, mount


class Covers:
    def __init__(self, mounts: Sequence[Mount]) -> None:
        """Call before the mounts are made, so that a file replaced meanwhile counts as lost."""
        self._held: list[int] = []
        self._identities = {path: self._hold(path) for path, _ in covered(mounts)}
        self.paths = self._identities.keys()

    def lost(self) -> list[str]:
        """The paths that name another file by now. One that is simply gone has nothing to cover."""
        return [path for path, was in self._identities.items() if _identity(path) not in (was, None)]

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def _hold(self, path: str) -> tuple[int, int] | None:
        """Linux gives a freed inode's number to the next new file, so keep it from being freed."""
        if hasattr(os, "O_PATH") and len(self._held) < _MOST_HELD:
            with contextlib.suppress(OSError):
                self._held.append(os.open(path, os.O_PATH | os.O_NOFOLLOW))
        return _identity(path)


def _identity(path: str) -> tuple[int, int] | None:
    try:
        info = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return (0, 0)
    return info.st_dev, info.st_ino
