"""Files that are mostly holes, such as a guest's memory and disk. Only what they hold is ever read."""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Iterator

_BLOCK = 64 << 10
_ZEROS = bytes(_BLOCK)


def extents(file: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(file, start, os.SEEK_HOLE)
        yield start, end


def copy_part(source: int, start: int, end: int, target: int, to: int) -> None:
    while start < end:
        if not (data := os.pread(source, min(end - start, 16 * _BLOCK), start)):
            raise OSError(errno.EIO, "A file ended early")
        written = os.pwrite(target, data, to)
        start, to = start + written, to + written


def copy(source: int, target: int) -> None:
    """Into an empty file. The two share their blocks where the file system can do that."""
    os.ftruncate(target, os.fstat(source).st_size)
    for start, end in extents(source):
        try:
            while start < end and (size := os.copy_file_range(source, target, end - start, start, start)):
                start += size
        except (OSError, AttributeError):  # As between two file systems.
            pass
        copy_part(source, start, end, target, start)


def digest(file: int) -> str:
    """A SHA-256 of the content, which stays the same if a copy fills the holes with zeros."""
    found = hashlib.sha256(b"%d:" % os.fstat(file).st_size)
    done = 0
    for start, end in extents(file):
        for offset in range(max(done, start - start % _BLOCK), end, _BLOCK):
            block, done = os.pread(file, _BLOCK, offset), offset + _BLOCK
            if not _ZEROS.startswith(block):
                found.update(b"%d:" % offset)
                found.update(block)
    return found.hexdigest()
