"""Processes held by their /proc folder, so that a signal never reaches another that took over the number."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from .launcher import libc

_PIDFD_SEND_SIGNAL = 424


def read(path: str, folder: int | None = None) -> bytes:
    """A file of /proc or of a cgroup. Empty if it has gone."""
    try:
        with open(os.open(path, os.O_RDONLY, dir_fd=folder), "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def field(text: bytes, label: bytes) -> int | None:
    """The number after `label` at the start of a line, as in /proc/PID/status and memory.stat."""
    _, found, rest = (b"\n" + text).partition(b"\n" + label)
    return int(rest.split(None, 1)[0]) if found else None


@contextlib.contextmanager
def held(path: str, folder: int | None = None) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    try:
        yield fd
    finally:
        os.close(fd)


def send(process: int, number: int) -> None:
    libc("syscall", _PIDFD_SEND_SIGNAL, process, number, None, 0)
