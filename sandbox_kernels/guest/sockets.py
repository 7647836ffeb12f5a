"""The agent's ZMQ sockets, with which it is the kernel's only client."""

from __future__ import annotations

import contextlib
import hmac
import time
from collections.abc import Iterator

import zmq

from ..bridge.link import JUPYTER_CHANNELS
from ..bridge.packets import MAX_PARTS
from .kernel import PORTS

_DELIMITER = b"<IDS|MSG>"
_BATCH = 200


class KernelSockets:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._context = zmq.Context()
        self.sockets = {channel: self._connect(channel) for channel in JUPYTER_CHANNELS}

    def send(self, channel: str, parts: list[bytes]) -> None:
        signature = hmac.digest(self._key, b"".join(parts[:4]), "sha256").hex().encode()
        with contextlib.suppress(zmq.Again):  # The kernel has closed the socket, and is about to end.
            self.sockets[channel].send_multipart([_DELIMITER, signature, *parts], zmq.DONTWAIT)

    def receive(self, channel: str) -> Iterator[list[bytes]]:
        """Some waiting messages, without routing and signature: the host trusts nothing by the kernel's key."""
        for _ in range(_BATCH):
            try:
                frames = self.sockets[channel].recv_multipart(zmq.DONTWAIT)
            except zmq.Again:
                return
            if _DELIMITER in frames:
                parts = frames[frames.index(_DELIMITER) + 2 :]
                if 4 <= len(parts) <= MAX_PARTS:
                    yield parts

    def _connect(self, channel: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.SUB if channel == "iopub" else zmq.DEALER)
        socket.linger = 0
        # Where Python is slow to start, as under emulation, eager redialling would starve the kernel.
        socket.reconnect_ivl = max(20, min(round(time.process_time() * 150), 1000))
        socket.sndhwm = socket.rcvhwm = 0  # Past a high-water mark, the kernel would drop messages silently.
        if channel == "iopub":
            socket.subscribe(b"")
        else:
            socket.identity = b"sandbox-agent"  # The kernel asks for input by the identity of the shell.
            socket.immediate = 1  # So that the socket is writable only once it is connected.
        socket.connect(f"tcp://127.0.0.1:{PORTS[channel]}")
        return socket
