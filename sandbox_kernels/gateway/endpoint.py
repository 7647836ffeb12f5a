"""The control endpoint's server. `control.client` describes the protocol."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..control.client import MAX_LINE, VERSION, encode_error
from ..errors import SandboxError
from .loop import Loop
from .wire import Json, Malformed, dumps, loads

Answer = Callable[[object], None]
"""Takes the result of a call, a `Handover` or a `SandboxError`. It may be called later, once."""
Handler = Callable[[Json, Answer], None]

_MAX_CONNECTIONS = 64


@dataclass(frozen=True)
class Handover:
    """The connection is not closed after the answer, but given to `take`."""

    take: Callable[[socket.socket], None]


class Endpoint:
    def __init__(self, loop: Loop, folder: Path, handlers: Mapping[str, Handler]) -> None:
        self.token = os.urandom(16).hex()
        self._loop = loop
        self._handlers = handlers
        self._unread: dict[socket.socket, bytearray] = {}
        self._listener, self.address = _listen(folder / "control")
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        if len(self._unread) >= _MAX_CONNECTIONS:
            oldest = next(iter(self._unread))
            self._take(oldest)
            oldest.close()
        connection.setblocking(False)
        self._unread[connection] = bytearray()
        self._loop.watch(connection.fileno(), partial(self._read, connection))

    def _take(self, connection: socket.socket) -> bytes:
        self._loop.unwatch(connection.fileno())
        return bytes(self._unread.pop(connection))

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._unread[connection] += data
        if not data or data.endswith(b"\n") or len(self._unread[connection]) > MAX_LINE:
            self._dispatch(self._take(connection), partial(_answer, connection))

    def _dispatch(self, line: bytes, answer: Answer) -> None:
        try:
            call = loads(line)
        except Malformed:
            call = {}
        if not hmac.compare_digest(ascii(call.get("token")), ascii(self.token)):
            answer(SandboxError("The gateway does not know this caller."))
        elif call.get("version") != VERSION or str(call.get("op")) not in self._handlers:
            answer(
                SandboxError("This kernel was started by another release of sandbox-kernels. Use that one.")
            )
        else:
            self._handlers[call["op"]](call["args"], answer)


def _answer(connection: socket.socket, result: object) -> None:
    take: Callable[[socket.socket], None] = socket.socket.close
    if isinstance(result, Handover):
        take, result = result.take, None
    body = encode_error(result) if isinstance(result, SandboxError) else {"result": result}
    with contextlib.suppress(OSError):
        connection.settimeout(1)
        connection.sendall(dumps(body) + b"\n")
    take(connection)


def _listen(path: Path) -> tuple[socket.socket, str | int]:
    """A Unix socket in the private folder; where there is none, or the path is too long for one, loopback."""
    if hasattr(socket, "AF_UNIX") and len(os.fsencode(path)) < 100:
        with contextlib.suppress(OSError):
            return socket.create_server(str(path), family=socket.AF_UNIX), str(path)
    listener = socket.create_server(("127.0.0.1", 0))
    return listener, listener.getsockname()[1]
