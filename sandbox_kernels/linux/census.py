"""Counting what a sandbox uses without a cgroup, from the host, through the sandbox's own /proc."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

from . import processes
from .processes import field, read

_INODE_BYTES = 1024
"""About what the kernel spends on an empty file of a tmpfs."""
_DESCRIPTORS_EXAMINED = 256
_SHARED_MAPPING = re.compile(rb" (\d+) +/(?:dev/zero|memfd:|SYSV)[^\n]*\n(?:[A-Z][^\n]*\n)*?Pss: +(\d+)")


@dataclass(frozen=True)
class Process:
    pid: int
    """As the sandbox numbers it."""
    threads: int
    cpu_seconds: float
    """With that of the children it has waited for."""
    memory: int
    """An upper bound: pages shared with other processes count in full."""
    peak_memory: int
    folder: str
    """The /proc folder of a thread that is alive."""


class Census:
    """Raises `OSError` until bwrap has finished the sandbox whose first process is `init`."""

    def __init__(self, init: int, scratch_folders: Sequence[str]) -> None:
        with contextlib.ExitStack() as stack:
            root = stack.enter_context(processes.held("root", init))
            self._proc = stack.enter_context(processes.held("proc", root))
            if os.fstat(self._proc).st_dev == os.stat("/proc").st_dev or not read("1/stat", self._proc):
                raise OSError("the sandbox is not ready")
            # Held open from before the first cell, since a guest can rename a folder above one of them.
            folders = [stack.enter_context(processes.held("." + path, root)) for path in scratch_folders]
            self._scratch = {os.fstat(fd).st_dev: fd for fd in folders}.values()
            self.close = stack.pop_all().close

    def pids(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(self._proc) if name.isdigit())

    def running(self) -> list[int]:
        """Those with a thread that has not stopped or ended."""
        return [pid for pid in self.pids() if self._states(pid) - {b"T", b"t", b"Z", b"X", b""}]

    def _states(self, pid: int) -> set[bytes]:
        with contextlib.suppress(OSError), processes.held(f"{pid}/task", self._proc) as tasks:
            return {read(f"{each}/stat", tasks).rpartition(b") ")[2][:1] for each in os.listdir(tasks)}
        return set()

    def processes(self) -> list[Process]:
        return [process for pid in self.pids() if (process := self._process(pid))]

    def _process(self, pid: int) -> Process | None:
        folder = str(pid)
        status, times = read(f"{pid}/status", self._proc), read(f"{pid}/stat", self._proc)
        if not (status and times):
            return None
        threads = field(status, b"Threads:") or 1
        if threads > 1 and b"\nRssAnon:" not in status:  # The first thread has left, and shows no memory.
            with contextlib.suppress(OSError), processes.held(f"{pid}/task", self._proc) as tasks:
                if others := os.listdir(tasks):  # None, if they have ended since.
                    folder = f"{pid}/task/{others[-1]}"
                    status = read(f"{folder}/status", self._proc)
        seconds = sum(map(int, times.rpartition(b")")[2].split()[11:15])) / os.sysconf("SC_CLK_TCK")
        memory = _kilobytes(status, b"RssAnon:", b"RssShmem:", b"VmSwap:", b"VmPTE:")
        return Process(pid, threads, seconds, memory, _kilobytes(status, b"VmHWM:"), folder)

    def memory_now(self, process: Process) -> int:
        """A new reading of `process.memory`. Nothing, once it has begun to end."""
        now = self._process(process.pid)
        return now.memory if now else 0

    def scratch_bytes(self) -> int:
        total = 0
        for status in map(os.fstatvfs, self._scratch):
            total += (status.f_blocks - status.f_bfree) * status.f_frsize
            total += (status.f_files - status.f_ffree) * _INODE_BYTES
        return total

    def memory_files(self, process: Process) -> dict[int, int]:
        """The sizes of its open memfds, by inode."""
        found = {}
        with (
            contextlib.suppress(OSError),
            processes.held(f"{process.folder}/fd", self._proc) as folder,
            os.scandir(folder) as entries,
        ):
            for entry in itertools.islice(entries, _DESCRIPTORS_EXAMINED):
                with contextlib.suppress(OSError):
                    if os.readlink(entry.name, dir_fd=folder).startswith("/memfd:"):
                        found[entry.stat().st_ino] = entry.stat().st_blocks * 512
        return found

    def own_share(self, process: Process, counted: Container[int]) -> int:
        """Its memory with shared pages divided among their users, less scratch files and `counted` memfds.

        The kernel walks the page tables for this, which is slow.
        """
        summary = read(f"{process.folder}/smaps_rollup", self._proc)
        if field(summary, b"Pss_Anon:") is None:
            return process.memory
        share = _kilobytes(summary, b"Pss_Anon:", b"SwapPss:")
        share += _kilobytes(read(f"{process.folder}/status", self._proc), b"VmPTE:")
        if field(summary, b"Pss_Shmem:"):
            mappings = _SHARED_MAPPING.findall(read(f"{process.folder}/smaps", self._proc))
            share += sum(int(size) << 10 for inode, size in mappings if int(inode) not in counted)
        return share

    def signal(self, pid: int, number: int) -> None:
        with contextlib.suppress(OSError), processes.held(str(pid), self._proc) as process:
            processes.send(process, number)


def _kilobytes(text: bytes, *labels: bytes) -> int:
    return sum(field(text, label) or 0 for label in labels) << 10
