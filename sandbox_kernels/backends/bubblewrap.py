"""The daemonless container: the host's own Python environment, read-only, inside bubblewrap."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from pathlib import Path

from ..errors import SandboxStartError
from ..guest.bundle import BOOT
from ..linux.confined import Confined
from ..linux.confinement import Confinement
from ..plan import Plan
from .base import Backend, Ending, Enforced, Instance, Launch, Usage


class _Sandbox:
    isolation = "Linux namespaces and seccomp, by bubblewrap"

    def __init__(self, confined: Confined, link: socket.socket) -> None:
        self._confined = confined
        self._link = link
        self.rlimits: Mapping[str, int] = {}

    def connect(self) -> socket.socket:
        return self._link

    def wait(self) -> Ending:
        return Ending(self._confined.wait(), detail=self._confined.last_words())

    def usage(self) -> Usage:
        return Usage()

    def limits_in_force(self, inside: Mapping[str, float]) -> Mapping[str, Enforced]:
        return {}

    def destroy(self) -> None:
        self._confined.destroy()


class _Bubblewrap:
    name = "bubblewrap"
    runs_host_environment = True

    def start(self, plan: Plan, launch: Launch) -> Instance:
        if plan.python is None:
            raise SandboxStartError(
                "The bubblewrap backend runs no image. Unset `image`, or change `backend`."
            )
        confinement = Confinement(
            argv=(plan.python, "-c", BOOT),
            account=plan.account,
            mounts=plan.mounts,
            env=plan.python_env,
            limits=plan.limits,
            reaps_orphans=True,
        )
        ours, theirs = socket.socketpair()
        with theirs:
            return _Sandbox(Confined(confinement, stdio=theirs.fileno()), ours)

    def reap(self, folder: Path) -> None:
        pass


BACKEND: Backend = _Bubblewrap()
