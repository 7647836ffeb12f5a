"""The guest's writable disk: a sparse file without a name, which vanishes with its last descriptor."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ... import sparse
from ...errors import SandboxStartError
from ...images.vm import programs
from ...locations import cache_dir

_LARGEST = 1 << 40

# Nothing on this disk has to survive a crash, and no block is written before it is used.
_FORMAT = (
    *("-q", "-F", "-t", "ext4", "-b", "4096", "-i", "16384", "-I", "256", "-m", "0"),
    *("-O", "none,extent,filetype,dir_index,ext_attr,flex_bg,large_file,huge_file,dir_nlink,uninit_bg"),
    *("-O", "sparse_super,sparse_super2", "-E", "nodiscard,lazy_itable_init=1,num_backup_sb=0"),
)


@contextmanager
def scratch_disk(size: int | None, saved: Path | None = None) -> Iterator[int]:
    """The descriptor of a disk that `fill` has made."""
    # Not in the runtime folder or /tmp, which are often held in memory.
    with _explained():
        (folder := cache_dir() / "vm").mkdir(parents=True, exist_ok=True)
        disk = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    with disk:
        fill(disk.fileno(), size, saved)
        yield disk.fileno()


def fill(disk: int, size: int | None, saved: Path | None) -> None:
    """Make an empty ext4 disk of a new file, or a copy of one. With no size, it is as large as the free space."""
    if saved is not None:
        with open(saved, "rb") as source:
            sparse.copy(source.fileno(), disk)
        return
    mke2fs, path = programs.find("mke2fs", "the package e2fsprogs"), f"/proc/self/fd/{disk}"
    with _explained():
        os.ftruncate(disk, min(size or shutil.disk_usage(path).free, _LARGEST) // 4096 * 4096)
    programs.run(mke2fs, *_FORMAT, path, fds=[disk])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxStartError(
            f"Could not make the microVM's scratch disk in {cache_dir() / 'vm'}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder, or lower `disk`."
        ) from None
