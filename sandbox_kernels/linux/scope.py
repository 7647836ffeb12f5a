"""A cgroup that systemd delegates on request: a transient scope, for a caller that has none of its own."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
from pathlib import Path

from . import hierarchy
from .host import find_program

_PATIENCE = 10
_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")


class Scope:
    """Raises `OSError` if systemd gives none.

    systemd removes a scope as soon as it is empty, counters included. So an idle `cat` holds it, until
    `close` or the death of this process closes its input.
    """

    def __init__(self, name: str) -> None:
        self._unit = f"{name}.scope"
        self._manager = "--system" if os.geteuid() == 0 else "--user"
        self._environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"}
        for variable in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"):
            if value := os.environ.get(variable):
                self._environment[variable] = value
        command = [_program("systemd-run"), self._manager, "--scope", "--quiet", "--collect"]
        command += [f"--unit={self._unit}", "--property=Delegate=yes", "--property=TasksMax=infinity"]
        self._holder = subprocess.Popen(
            [*command, _program("cat")],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=self._environment,
            cwd="/",
            start_new_session=True,
        )
        try:
            self.folder = self._await_holder()
            self._call("Ping", interface="org.freedesktop.DBus.Peer")  # systemd-run can do without the bus.
        except BaseException:
            self.close()
            raise

    def _await_holder(self) -> Path:
        assert self._holder.stdin and self._holder.stdout
        self._holder.stdin.write(b"\n")
        echo = select.poll()
        echo.register(self._holder.stdout, select.POLLIN)
        if echo.poll(_PATIENCE * 1000) and self._holder.stdout.read(1):
            folder = hierarchy.folders_of(self._holder.pid).get(hierarchy.UNIFIED)
            if folder and folder.name == self._unit:
                return folder
        raise OSError("systemd-run made no scope")

    def attach(self, pid: int, child: str) -> None:
        """Move a process to a child of the scope. From a login session, only systemd has the right to."""
        self._call("AttachProcessesToUnit", "ssau", self._unit, f"/{child}", "1", str(pid))

    def _call(self, *call: str, interface: str = _MANAGER[2]) -> None:
        command = [_program("busctl"), self._manager, f"--timeout={_PATIENCE}", "call", *_MANAGER[:2]]
        done = subprocess.run([*command, interface, *call], capture_output=True, env=self._environment)
        if done.returncode:
            raise OSError(f"busctl: {done.stderr.decode(errors='replace').strip()}")

    def close(self) -> None:
        with contextlib.suppress(OSError), self._holder:
            self._holder.kill()


def _program(name: str) -> str:
    if path := find_program(name):
        return path
    raise FileNotFoundError(f"{name} is not installed")
