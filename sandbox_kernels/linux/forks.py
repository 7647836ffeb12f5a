"""A process that has done a program's imports, and forks a copy of itself whenever its owner asks."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO

_IDLE_SECONDS = 600.0


class ForkServer:
    """The owner's end. `argv` must lead to `serve`. It ends when it is closed, idle for long, or orphaned."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=env,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="template", daemon=True).start()

    def fork(self, stderr: int) -> Fork:
        """Raises `OSError` if the server has ended."""
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
            pairs = [socket.socketpair() for _ in range(3)]
            ours = [undo.enter_context(pair[0]) for pair in pairs]
            theirs = [opened.enter_context(pair[1]).fileno() for pair in pairs]
            socket.send_fds(self._requests, [b"!"], [*theirs, stderr])
            undo.pop_all()
        return Fork(*ours)

    def close(self) -> None:
        """Its forks live on."""
        self._requests.close()


class Fork:
    """As much of `subprocess.Popen` as a process that is not our child allows. It either exits with 0 or fails."""

    def __init__(self, life: socket.socket, stdin: socket.socket, stdout: socket.socket) -> None:
        self.stdin: IO[bytes] | None = open(stdin.detach(), "wb")  # noqa: SIM115
        self.stdout: IO[bytes] | None = open(stdout.detach(), "rb")  # noqa: SIM115
        self.returncode: int | None = None
        self._life = life
        """It brings a process descriptor, later a byte if all went well, and closes as the process ends."""
        self._process: int | None = None
        self._succeeded = False
        self._lock = threading.Lock()

    def poll(self) -> int | None:
        with self._lock:
            while self.returncode is None and self._has_news(0):
                news, descriptors, _, _ = socket.recv_fds(self._life, 1, 1)
                self._succeeded |= news == b"0"
                if descriptors:
                    self._process = descriptors[0]
                    os.set_inheritable(self._process, False)
                elif not news:
                    self.returncode = 0 if self._succeeded else 1
                    self._life.close()
                    if self._process is not None:
                        os.close(self._process)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        while (status := self.poll()) is None:
            if not self._has_news(timeout):
                raise subprocess.TimeoutExpired("fork", timeout or 0)
        return status

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        while self.poll() is None and self._process is None:
            self._has_news(None)
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self.returncode is None and self._process is not None:
                signal.pidfd_send_signal(self._process, number)

    def _has_news(self, timeout: float | None) -> bool:
        waiting = select.poll()
        waiting.register(self._life, select.POLLIN)
        return bool(waiting.poll(None if timeout is None else timeout * 1000))


def is_possible() -> bool:
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return hasattr(signal, "pidfd_send_signal")


def serve(main: Callable[[], int]) -> int:
    """Run `main` in each fork, with the standard descriptors that were asked for. Call it without threads."""
    requests, owner = socket.socket(fileno=os.dup(0)), os.pidfd_open(os.getppid())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Or each fork's collector would write to every page, and so copy it.
    while True:
        if requests.fileno() not in select.select([requests.fileno(), owner], [], [], _IDLE_SECONDS)[0]:
            requests.shutdown(socket.SHUT_RD)  # What was asked for until now is still served.
        descriptors = socket.recv_fds(requests, 1, 4)[1]
        if not descriptors:
            return 0
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    os.close(owner)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, source in enumerate(descriptors[1:]):
        os.dup2(source, target)
        os.close(source)
    life, itself = socket.socket(fileno=descriptors[0]), os.pidfd_open(os.getpid())
    socket.send_fds(life, [b"!"], [itself])
    os.close(itself)
    status = main()
    with contextlib.suppress(OSError):
        life.sendall(b"1" if status else b"0")
    life.detach()  # It closes with the process.
    return status
