"""The gateway's one event loop. It sleeps until something happens, and polls nothing."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

Callback = Callable[[], None]
_LONGEST_SLEEP = 86400.0  # zmq_poll takes its milliseconds in a C int.


class Loop:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._poller = zmq.Poller()
        self._watched: dict[Any, Callback] = {}
        self._timers: dict[Callback, float] = {}
        self._posted: deque[Callback] = deque()
        self._running = True
        self._woken, self.waker = socket.socketpair()
        self.waker.setblocking(False)
        self.watch(self._woken.fileno(), self._run_posted)

    def watch(
        self, source: int | zmq.Socket[bytes], callback: Callback, *, read: bool = True, write: bool = False
    ) -> None:
        """Call back whenever a socket is readable, or writable, or either."""
        if read or write:
            self._watched[source] = callback
            self._poller.register(source, (zmq.POLLIN if read else 0) | (zmq.POLLOUT if write else 0))
        else:
            self.unwatch(source)

    def unwatch(self, source: int | zmq.Socket[bytes]) -> None:
        if self._watched.pop(source, None) is not None:
            self._poller.unregister(source)

    def schedule(self, callback: Callback, delay: float | None) -> None:
        """Call back once, after `delay` seconds. This replaces the callback's earlier timer; None cancels."""
        if delay is None:
            self._timers.pop(callback, None)
        else:
            self._timers[callback] = time.monotonic() + delay

    def post(self, callback: Callback) -> None:
        """The only method that other threads and signal handlers may call."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            self.waker.send(b"\0")

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        while self._running:
            timeout = None
            if self._timers:
                delay = min(min(self._timers.values()) - time.monotonic(), _LONGEST_SLEEP)
                timeout = max(0, math.ceil(delay * 1000))
            for source, _ in self._poller.poll(timeout):
                if (callback := self._watched.get(source)) is not None:
                    callback()
            now = time.monotonic()
            for callback in list(self._timers):
                if self._timers.get(callback, math.inf) <= now:
                    del self._timers[callback]
                    callback()
        self._running = True  # It can be run again.

    def _run_posted(self) -> None:
        self._woken.recv(4096)
        while self._posted:
            self._posted.popleft()()
