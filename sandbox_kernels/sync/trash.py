"""Where files go that a sandbox deleted or overwrote: `ROOT/SANDBOX/SYNC/PATH`.

Versions that this sandbox wrote itself, or that were put in before, are *drafts*, and only ever push out other
drafts. So a cell cannot push out the user's own version of a file by rewriting it many times. Other sandboxes'
folders have a bound of their own.
"""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import stat
import time
from pathlib import Path

from ..guest.tree import Place, Reading

MOST_DRAFT_BYTES = 1 << 30
SHARED_BYTES = 10 << 30
MOST_DAYS = 30

_LEAST_SIZE = 32 << 10
"""What an entry counts as, which bounds their number too."""


class _Pile:
    def __init__(self) -> None:
        self.size = 0
        self.items: collections.deque[tuple[Path, int]] = collections.deque()

    def add(self, path: Path, size: int) -> None:
        self.items.append((path, size))
        self.size += size


class Trash:
    def __init__(self, root: Path, limit: int | None) -> None:
        """`limit` is for this sandbox's folder."""
        self.folder = root / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.sync = 0
        self.expendable: dict[str, str] = {}
        """By path, the content that would be a draft. It outlasts the baseline, which a guest can make forget."""
        self._limit = limit or SHARED_BYTES
        self._drafts, self._earlier, self._originals = _Pile(), _Pile(), _Pile()
        self._surveyed = False

    def keep(self, path: str, place: Place, *, is_draft: bool) -> None:
        """Put a copy of the file or link in, and leave it where it is. Raises `OSError`."""
        stamp = place.stamp()
        if stamp is None:
            return
        if not self._surveyed:
            self._survey()
        while os.path.lexists(target := self.folder.joinpath(str(self.sync), *path.split("/"))):
            self.sync += 1
        target.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(stamp[0]):
            target.write_bytes(b"A link to " + os.fsencode(place.link_text()) + b"\n")
        else:
            try:
                os.link(place.name, target, src_dir_fd=place.folder, follow_symlinks=False)
            except (OSError, NotImplementedError):
                with Reading(place) as reading, Place(str(target), None).part() as part:
                    part.write(reading, stamp[0], stamp[2])
                    part.move_to(Place(str(target), None))
        size = max(stamp[1], _LEAST_SIZE if is_draft else 4096) + 4096 * path.count("/") * is_draft
        (self._drafts if is_draft else self._originals).add(target, size)
        self._trim()

    def _survey(self) -> None:
        self._surveyed = True
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        for folder in sorted(self.folder.parent.iterdir()):
            with contextlib.suppress(OSError):
                if folder.lstat().st_mtime < time.time() - MOST_DAYS * 86400:
                    shutil.rmtree(folder)
                else:
                    self._earlier.add(folder, _size_of(folder))

    def _trim(self) -> None:
        drafts, earlier, originals = self._drafts, self._earlier, self._originals
        while drafts.size > MOST_DRAFT_BYTES and len(drafts.items) > 1:
            self._evict(drafts)
        while drafts.size + originals.size > self._limit:
            self._evict(drafts if drafts.items else originals)
        while earlier.size + originals.size > max(self._limit, SHARED_BYTES):
            self._evict(earlier)

    def _evict(self, pile: _Pile) -> None:
        path, size = pile.items.popleft()
        pile.size -= size
        if pile is self._earlier:
            shutil.rmtree(path, ignore_errors=True)
            return
        with contextlib.suppress(OSError):
            path.unlink()
            for folder in path.parents[: len(path.relative_to(self.folder).parts) - 1]:
                folder.rmdir()


def _size_of(folder: Path) -> int:
    paths = (os.path.join(above, name) for above, _, names in os.walk(folder) for name in names)
    return sum(max(os.lstat(path).st_size, 4096) for path in paths)
