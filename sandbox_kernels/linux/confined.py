"""A running confined program. This is the one place where a `Confinement` is applied."""

from __future__ import annotations

import contextlib
import json
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from ..errors import SandboxStartError
from ..text import Tail
from . import host, launcher, seccomp
from .confinement import MOST_ARGUMENTS, Confinement, Word, bwrap_options


class Confined:
    def __init__(self, confinement: Confinement, *, stdio: int = subprocess.DEVNULL, fds: Sequence[int] = ()):
        bwrap = host.find_bwrap()
        self._tail = Tail()
        self._info = launcher.memory_file(b"")
        options: list[Word] = bwrap_options(confinement)
        options += ["--info-fd", str(self._info)]
        options += ["--seccomp", ("data", seccomp.compile_filter(confinement.syscalls))]
        if len(options) + len(confinement.argv) + 3 > MOST_ARGUMENTS:
            raise SandboxStartError("Too many mounts.")
        orders = {
            "bwrap": os.fsencode(bwrap),
            "options": [os.fsencode(w) if isinstance(w, str) else (w[0], os.fsencode(w[1])) for w in options],
            "argv": [os.fsencode(word) for word in confinement.argv],
            "host_id": host.choose_host_id(),
            "affinity": [],
            "join": [],
        }
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", launcher.__file__, str(theirs.fileno())],
                stdin=stdio,
                stdout=stdio,
                stderr=subprocess.PIPE,
                pass_fds=(theirs.fileno(), self._info, *fds),
                env={},
                cwd="/",
                start_new_session=True,
            )
            theirs.close()
            ours.recv(1)
            ours.sendall(marshal.dumps(orders))
        self._reader = threading.Thread(target=self._read_errors, daemon=True)
        self._reader.start()

    def _read_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as errors:
            while data := os.read(errors.fileno(), 65536):
                self._tail.add(data)

    def wait(self) -> int:
        status = self._process.wait()
        self._reader.join(1)
        return 128 - status if status > 128 else status

    def last_words(self) -> str:
        return host.explain(str(self._tail))

    def destroy(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(OSError, ValueError):
                os.kill(json.loads(os.pread(self._info, 4096, 0))["child-pid"], signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
