"""Finding the place beneath the caller's own cgroup where a sandbox's cgroup may go."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from .processes import read

UNIFIED = ""
"""Stands for cgroup v2 where a v1 controller's name is expected, as in /proc/self/cgroup."""

CALLERS = "sandbox-kernels-callers"
"""The leaf that takes a delegated cgroup's own processes."""

_V2_CONTROLLERS = ("memory", "pids", "cpu")


def folders_of(pid: int | str = "self") -> dict[str, Path]:
    """A process's cgroups, by controller."""
    return locate(read(f"/proc/{pid}/cgroup"), read("/proc/self/mountinfo"))


def locate(membership: bytes, mountinfo: bytes) -> dict[str, Path]:
    inside: dict[str, Path] = {}
    for line in membership.splitlines():
        _, controllers, path = os.fsdecode(line).split(":", 2)
        inside |= dict.fromkeys(controllers.split(","), Path(path))
    found = {}
    for line in mountinfo.splitlines():
        mount, _, file_system = line.partition(b" - ")
        if not file_system.startswith((b"cgroup ", b"cgroup2 ")):
            continue
        root, point = map(_unescape, mount.split(b" ")[3:5])
        options = os.fsdecode(file_system).rpartition(" ")[2].split(",")
        for controller in [UNIFIED] if file_system.startswith(b"cgroup2") else options:
            own = inside.get(controller)
            if own and own.is_relative_to(root) and ".." not in own.parts:
                found[controller] = point / own.relative_to(root)
    return found


def _unescape(word: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), word)))


def on_offer(folder: Path) -> list[str]:
    """The v2 controllers that `folder` could give its children."""
    offered = read(f"{folder}/cgroup.controllers").decode().split()
    return [controller for controller in _V2_CONTROLLERS if controller in offered]


def systemd_is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def is_delegated(folder: Path) -> bool:
    """Whether the v2 cgroup is ours to arrange. Under systemd, many that we could write to are not."""
    if not os.access(folder / "cgroup.subtree_control", os.W_OK):
        return False
    if not systemd_is_running():
        return True
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, mark) == b"1"
    return folder.stat().st_uid == os.geteuid() != folder.parent.stat().st_uid  # Before systemd set marks.


def make_room(folder: Path) -> None:
    """Turn on the controllers for a v2 cgroup's children. Raises `OSError`.

    Only the machine's root cgroup may do that while it holds processes, so they move down to `CALLERS`.
    """
    control = folder / "cgroup.subtree_control"
    missing = [name for name in on_offer(folder) if name not in control.read_text().split()]
    if not missing:
        return
    if (folder / "cgroup.type").exists():  # The root has no such file.
        (folder / CALLERS).mkdir(exist_ok=True)
        for _ in range(20):  # They may fork meanwhile.
            for pid in (folder / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    (folder / CALLERS / "cgroup.procs").write_text(pid)
    control.write_text(" ".join(f"+{name}" for name in missing))
