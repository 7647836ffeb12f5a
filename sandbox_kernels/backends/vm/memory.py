"""A guest's RAM as a private mapping of a file. Machines share the file's pages until they write to them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ... import sparse
from ...errors import SandboxError
from ...locations import cache_dir

_PAGE = 4096
_ENTRY = 8
_PAGES_AT_ONCE = 1 << 18
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20
# For the top byte of an entry in /proc/PID/pagemap: 1 if the page is the process's own.
_OWN = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _OF_A_FILE for top in range(256))


def blank(size: int) -> Path:
    """For a machine that boots: one hole, which takes no space."""
    file = cache_dir() / "vm" / "blank-1" / str(size)
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(file, "ab") as opened:
        opened.truncate(size)
        os.fchmod(opened.fileno(), 0o644)  # Root's VMM runs as another user.
    return file.resolve()


def save(pid: int, mapped_as: str, base: int, target: int) -> None:
    """Write the RAM of a VMM that stands still: the file that it maps, with the pages that it has written since.

    Asking the VMM for it would have it read, and so allocate, every page that the guest has never used.
    """
    size = os.fstat(base).st_size
    try:
        parts = list(_mappings(pid, mapped_as))
        with open(f"/proc/{pid}/pagemap", "rb", 0) as table, open(f"/proc/{pid}/mem", "rb", 0) as memory:
            if sorted(parts, key=lambda part: part[2]) != parts or sum(b - a for a, b, _ in parts) != size:
                raise SandboxError("The VMM does not map its memory as expected.")
            sparse.copy(base, target)
            for start, end, offset in parts:
                if offset + end - start > size:
                    raise SandboxError("The VMM does not map its memory as expected.")
                for first, last in _written(table.fileno(), start, end):
                    sparse.copy_part(memory.fileno(), first, last, target, offset + first - start)
    except PermissionError:
        raise SandboxError(
            "It takes the right to read the VMM's memory: `kernel.yama.ptrace_scope` of at most 1, and for "
            "root, CAP_SYS_PTRACE."
        ) from None


def _mappings(pid: int, path: str) -> Iterator[tuple[int, int, int]]:
    """Start, end, and the offset in the file."""
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        span, _, offset, _, _, *name = line.removesuffix(" (deleted)").split(None, 5)
        if name == [path]:
            start, _, end = span.partition("-")
            yield int(start, 16), int(end, 16), int(offset, 16)


def _written(table: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    for page in range(start // _PAGE, end // _PAGE, _PAGES_AT_ONCE):
        size = min(_PAGES_AT_ONCE, end // _PAGE - page) * _ENTRY
        if len(entries := os.pread(table, size, page * _ENTRY)) != size:
            raise SandboxError("The VMM ended meanwhile.")
        for run in re.finditer(b"\1+", entries[_ENTRY - 1 :: _ENTRY].translate(_OWN)):
            yield (page + run.start()) * _PAGE, (page + run.end()) * _PAGE
