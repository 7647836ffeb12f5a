"""The archive format of an initramfs. The kernel unpacks any number of these, laid end to end."""

from __future__ import annotations

import stat
from collections.abc import Mapping
from pathlib import PurePosixPath


def archive(files: Mapping[str, bytes]) -> bytes:
    """Pack files, by relative path, for root alone to read and run. Equal input gives equal output."""
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    entries = [_entry(name, stat.S_IFDIR | 0o700) for name in sorted(folders)]
    entries += [_entry(name, stat.S_IFREG | 0o700, data) for name, data in sorted(files.items())]
    return b"".join([*entries, _entry("TRAILER!!!", 0)])


def padded(data: bytes) -> bytes:
    """Headers, contents and whole archives all start on a multiple of four bytes."""
    return data + bytes(-len(data) % 4)


def whole_pages(data: bytes) -> bytes:
    """A whole initramfs, made safe for QEMU's `microvm`.

    QEMU loads it at the last page boundary from which it ends short of the top of RAM, where the firmware has
    put the ACPI tables. At this size it leaves them a full page. At others the guest may hang as it boots.
    """
    return data + bytes(-len(data) % 4096)


def _entry(name: str, mode: int, data: bytes = b"") -> bytes:
    path = name.encode() + b"\0"
    # inode, mode, uid, gid, links, time, size, two device numbers in two halves each, name size, checksum
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(path), 0)
    return padded(b"070701" + b"".join(b"%08X" % field for field in fields) + path) + padded(data)
