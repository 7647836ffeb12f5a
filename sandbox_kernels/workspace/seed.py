"""The copy of the workspace that a sandbox starts with under `workspace_mode: discard`."""

from __future__ import annotations

import collections
import contextlib
import os
import stat
from collections.abc import Container, Iterator, Sequence
from typing import Any

from ..errors import SettingsError
from ..text import format_size, one_line
from .links import open_regular

Record = tuple[dict[str, Any], bytes]

CHUNK = 256 << 10
MOST_ENTRIES = 100_000
MOST_DEPTH = 100

# They hold other versions of the workspace's files, hidden ones too.
_EXCLUDED = (".git", ".ipynb_checkpoints")
_PAGE = 4096
_JUNCTION = 0xA0000003  # Windows: a link to a folder that passes for a folder.
_BY_DESCRIPTOR = os.scandir in os.supports_fd
_GONE = (FileNotFoundError, NotADirectoryError, PermissionError)


class Copy:
    def __init__(self, root: str, exclude: Sequence[str], left_out: Container[str]) -> None:
        """`exclude` holds gitignore patterns, and `left_out` relative paths."""
        import pathspec

        try:
            self._excluded = pathspec.GitIgnoreSpec.from_lines([*_EXCLUDED, *exclude])
        except ValueError as error:
            raise SettingsError(
                f"The setting `exclude` takes gitignore patterns. {one_line(str(error))}"
            ) from None
        self._root = root
        self._left_out = left_out

    def check_size(self, limit: int | None) -> None:
        """Raises `SettingsError` if the copy would not fit in `limit` bytes of scratch space."""
        sizes: collections.Counter[str] = collections.Counter()
        counts: collections.Counter[str] = collections.Counter()
        for count, (path, info, _, _) in enumerate(self._walk(self._root, None, ""), 1):
            top = path.partition("/")[0]
            counts[top] += 1
            sizes[top] += -(-info.st_size // _PAGE) * _PAGE if stat.S_ISREG(info.st_mode) else 0
            if count > MOST_ENTRIES:
                parts = ", ".join(f"{one_line(name)} ({n:,})" for name, n in counts.most_common(3))
                raise self._refusal(f"has over {MOST_ENTRIES:,} files", parts, "")
        if limit is not None and sizes.total() > limit:
            parts = ", ".join(f"{one_line(name)} ({format_size(n)})" for name, n in sizes.most_common(3))
            size = f"takes {format_size(sizes.total())}, and `disk` is {format_size(limit)}"
            raise self._refusal(size, parts, "raise `disk`, ")

    def _refusal(self, problem: str, parts: str, fix: str) -> SettingsError:
        return SettingsError(
            f"The workspace {one_line(self._root)} is too large to copy: it {problem}. Its largest parts: "
            f"{parts}. Leave some out with `exclude`, {fix}or show them read-only with `mounts`."
        )

    def records(self) -> Iterator[Record]:
        """A folder comes before what lies in it. What vanishes or cannot be read is left out."""
        for path, info, name, parent in self._walk(self._root, None, ""):
            if stat.S_ISDIR(info.st_mode):
                yield {"op": "dir", "path": path, "mode": info.st_mode & 0o777 | 0o700}, b""
                continue
            try:
                if stat.S_ISLNK(info.st_mode):
                    yield {"op": "link", "path": path, "to": os.readlink(name, dir_fd=parent)}, b""
                    continue
                descriptor = open_regular(name, parent)
            except OSError:
                continue
            yield from _file_records(path, descriptor)

    def _walk(
        self, name: str, parent: int | None, prefix: str
    ) -> Iterator[tuple[str, os.stat_result, str, int | None]]:
        """Each entry's relative path and status, then its name and folder as `os.open` takes them.

        Each folder is opened through its parent, so a link that replaces one meanwhile is not followed.
        """
        if prefix.count("/") > MOST_DEPTH:
            raise self._refusal(f"is over {MOST_DEPTH} folders deep", one_line(prefix.partition("/")[0]), "")
        with contextlib.ExitStack() as stack:
            folder = None
            try:
                if _BY_DESCRIPTOR:
                    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                    stack.callback(os.close, folder)
                with os.scandir(name if folder is None else folder) as listing:
                    entries = sorted(listing, key=lambda entry: entry.name)
            except OSError:
                return
            for entry in entries:
                path = prefix + entry.name
                if (info := self._status(entry, path)) is not None:
                    yield path, info, entry.path, folder
                    if stat.S_ISDIR(info.st_mode):
                        yield from self._walk(entry.path, folder, path + "/")

    def _status(self, entry: os.DirEntry[str], path: str) -> os.stat_result | None:
        try:
            info = entry.stat(follow_symlinks=False)
        except _GONE:
            return None
        kind = stat.S_IFMT(info.st_mode)
        junction = getattr(info, "st_reparse_tag", 0) == _JUNCTION
        if junction or kind not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
            return None
        excluded = self._excluded.match_file(path + "/" if kind == stat.S_IFDIR else path)
        return None if excluded or path in self._left_out else info


def _file_records(path: str, descriptor: int) -> Iterator[Record]:
    with open(descriptor, "rb") as file:
        info = os.fstat(descriptor)
        left = info.st_size  # A file that keeps growing must not keep the copy going.
        chunk = file.read(min(left, CHUNK))
        yield {"op": "file", "path": path, "mode": info.st_mode & 0o777, "mtime": info.st_mtime}, chunk
        while chunk := file.read(min(left := left - len(chunk), CHUNK)):
            yield {"op": "more"}, chunk
