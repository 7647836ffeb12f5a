"""What a cgroup and the watchdog both report."""

from __future__ import annotations

from typing import TypedDict


class Reading(TypedDict, total=False):
    """The fields of a backend's `Usage`. What is unknown is left out."""

    memory: int
    peak_memory: int
    cpu_seconds: float
    pids: int
    oom_kills: int
    forks_refused: int
