"""The guest's files. The host has already confined what the shares hold; this only puts it in place."""

from __future__ import annotations

import itertools
import os
import stat

from .syscalls import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REMOUNT, detach, mount
from .wire import Orders

BOOT = "/dev/.boot"
"""What `init.sh` left: this package, the orders, and the scratch disk and each share as mount points."""

_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_INERT = MS_NOSUID | MS_NODEV


def build(orders: Orders) -> None:
    _add_system()
    _add_account(orders)
    if orders.hosts:
        _replace("/etc/hosts", orders.hosts)
    numbers = itertools.count()
    for kind, target, source in orders.mounts:
        if kind == "link":
            _make_parents(target, orders)
            if not os.path.lexists(target):
                os.symlink(source, target)
        elif kind == "scratch":
            folder = f"{BOOT}/scratch/{next(numbers)}"
            os.mkdir(folder)
            os.chown(folder, orders.uid, orders.gid)
            os.chmod(folder, 0o1777 if target == "/tmp" else 0o755)
            _bind(folder, target, 0, orders)
        else:
            _bind(f"{BOOT}/{source}{target}", target, MS_RDONLY if kind == "ro" else 0, orders)
    _remove(BOOT)
    mount("", "/dev", flags=MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID)


def _add_system() -> None:
    for name, number in _DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*number))
        os.chmod(f"/dev/{name}", 0o666)
    for name, source in _DEVICE_LINKS.items():
        os.symlink(source, f"/dev/{name}")
    for kind, target, flags, options in (
        ("proc", "/proc", _INERT | MS_NOEXEC, ""),
        ("sysfs", "/sys", _INERT | MS_NOEXEC, ""),
        ("cgroup2", "/sys/fs/cgroup", _INERT | MS_NOEXEC, ""),
        ("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666,mode=620"),
        ("tmpfs", "/dev/shm", _INERT, "mode=1777,size=100%"),
    ):
        if not os.path.isdir(target):
            os.mkdir(target)
        mount(kind, target, kind, flags, options)


def _add_account(orders: Orders) -> None:
    """Give an image a name for the account. The host's environment comes with one, and is read-only."""
    for path, number, line in (
        ("/etc/passwd", orders.uid, f"{orders.user}:x:{orders.uid}:{orders.gid}::{orders.home}:/bin/sh"),
        ("/etc/group", orders.gid, f"{orders.user}:x:{orders.gid}:"),
    ):
        if os.access(path, os.W_OK):
            with open(path, "r+", encoding="utf-8", errors="replace") as file:
                if not any(entry.split(":")[2:3] == [str(number)] for entry in file.readlines()):
                    file.write(line + "\n")


def _replace(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.lexists(path):
        os.unlink(path)
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def _bind(source: str, target: str, flags: int, orders: Orders) -> None:
    if not os.path.lexists(target):
        _make_parents(target, orders)
        if os.path.isdir(source):
            os.mkdir(target)
        else:
            os.mknod(target)
    mount(source, target, flags=MS_BIND)
    mount("", target, flags=MS_REMOUNT | MS_BIND | _INERT | flags)


def _make_parents(path: str, orders: Orders) -> None:
    """A folder made in the account's own space, as on the way to a workspace in /tmp, is the account's."""
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        _make_parents(parent, orders)
        os.mkdir(parent)
        if os.stat(os.path.dirname(parent)).st_uid == orders.uid:
            os.chown(parent, orders.uid, orders.gid)


def _remove(path: str) -> None:
    """Clear a folder of /dev, leaving alone what the file systems mounted in it hold."""
    if os.lstat(path).st_dev != os.lstat("/dev").st_dev:
        detach(path)
    if os.path.isdir(path):
        for name in os.listdir(path):
            _remove(f"{path}/{name}")
        os.rmdir(path)
    else:
        os.unlink(path)
