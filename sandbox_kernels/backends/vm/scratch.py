"""The guest's writable disk: a sparse file without a name, which vanishes with its last descriptor."""

from __future__ import annotations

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
    """The descriptor of an empty ext4 disk, or of a copy of one. With no size, it is as large as the free space."""
    mke2fs = programs.find("mke2fs", "the package e2fsprogs")
    # Not in the runtime folder or /tmp, which are often held in memory.
    folder = cache_dir() / "vm"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        disk = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        disk.truncate(min(size or shutil.disk_usage(folder).free, _LARGEST) // 4096 * 4096)
    except OSError as error:
        raise SandboxStartError(
            f"Could not make the microVM's scratch disk in {folder}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder, or lower `disk`."
        ) from None
    with disk:
        if saved is None:
            programs.run(mke2fs, *_FORMAT, f"/proc/self/fd/{disk.fileno()}", fds=[disk.fileno()])
        else:
            with open(saved, "rb") as source:
                sparse.copy(source.fileno(), disk.fileno())
        yield disk.fileno()
