"""Limits and usage as they look from inside. A name is left out when it is unknown or unlimited.

Limits: `memory_limit`, `cpus_limit`, `pids_limit`, `disk_limit`.
Usage: the fields of the backends' `Usage`, and `scratch` and `scratch_free` in bytes.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

_CGROUP = "/sys/fs/cgroup/"
_NO_LIMIT = 1 << 60  # How cgroup v1 writes "unlimited" depends on the page size.

# Name, file, the word before the number if there is one, and the scale. Version 2 first, then version 1.
_NUMBERS = (
    ("memory_limit", "memory.max", "", 1),
    ("memory", "memory.current", "", 1),
    ("peak_memory", "memory.peak", "", 1),
    ("oom_kills", "memory.events", "oom_kill", 1),
    ("pids_limit", "pids.max", "", 1),
    ("pids", "pids.current", "", 1),
    ("forks_refused", "pids.events", "max", 1),
    ("cpu_seconds", "cpu.stat", "usage_usec", 1e-6),
    ("memory_limit", "memory/memory.limit_in_bytes", "", 1),
    ("memory", "memory/memory.usage_in_bytes", "", 1),
    ("peak_memory", "memory/memory.max_usage_in_bytes", "", 1),
    ("oom_kills", "memory/memory.oom_control", "oom_kill", 1),
    ("pids_limit", "pids/pids.max", "", 1),
    ("pids", "pids/pids.current", "", 1),
    ("forks_refused", "pids/pids.events", "max", 1),
    ("cpu_seconds", "cpuacct/cpuacct.usage", "", 1e-9),
)


def read(scratch_folders: Sequence[str]) -> dict[str, float]:
    """The first of `scratch_folders` is the one whose size is `disk_limit`."""
    found = _scratch(scratch_folders)
    if os.path.isdir(_CGROUP):
        found.update(_cgroup())
    return found


def _scratch(folders: Sequence[str]) -> dict[str, float]:
    try:
        systems = [os.statvfs(folder) for folder in folders]
    except OSError:
        return {}
    if not systems[0].f_blocks:
        return {}
    return {
        "disk_limit": systems[0].f_blocks * systems[0].f_frsize,
        "scratch": sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in systems),
        "scratch_free": min(each.f_bavail * each.f_frsize for each in systems),
    }


def _words(file: str) -> list[str]:
    try:
        with open(_CGROUP + file) as opened:
            return opened.read().split()
    except OSError:
        return []


def _cgroup() -> dict[str, float]:
    found: dict[str, float] = {}
    for name, file, label, scale in _NUMBERS:
        if name not in found:
            words = _words(file)
            with contextlib.suppress(ValueError, IndexError):
                number = int(words[words.index(label) + 1 if label else 0])
                if number < _NO_LIMIT:
                    found[name] = number * scale
    share = _words("cpu.max") or _words("cpu/cpu.cfs_quota_us") + _words("cpu/cpu.cfs_period_us")
    if len(share) == 2 and share[0].isdigit():
        found["cpus_limit"] = int(share[0]) / int(share[1])
    return found
