"""QEMU's control socket. A guest may have taken QEMU over, so its answers are bounded, and decide nothing else."""

from __future__ import annotations

import json
import socket
import struct
import time
from collections.abc import Callable

from ...errors import SandboxError
from ...text import one_line

_LONGEST_LINE = 1 << 16
SECONDS = 120.0
_CREDENTIALS = struct.Struct("iII")


class Qmp:
    def __init__(self, ours: socket.socket) -> None:
        """Call it before QEMU starts."""
        self.pid = 0
        """QEMU's, on the host, once it has been called."""
        self._socket = ours
        self._unread = b""
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)

    def call(self, command: str, **arguments: object) -> None:
        """Raises `SandboxError`."""
        if not self.pid:
            self._exchange({"execute": "qmp_capabilities"}, lambda answer: "return" in answer)
        self._exchange({"execute": command, "arguments": arguments}, lambda answer: "return" in answer)

    def await_event(self, name: str) -> None:
        self._exchange(None, lambda answer: answer.get("event") == name)

    def _exchange(self, request: object, is_awaited: Callable[[dict[str, object]], bool]) -> None:
        deadline = time.monotonic() + SECONDS
        try:
            if request is not None:
                self._socket.sendall(json.dumps(request).encode() + b"\n")
            while not is_awaited(answer := dict(json.loads(self._line(deadline)))):
                if "error" in answer:
                    raise SandboxError(f"QEMU refused: {one_line(str(answer['error']), 300)}.")
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise SandboxError(f"QEMU did not answer: {one_line(str(error))}.") from None

    def _line(self, deadline: float) -> bytes:
        while b"\n" not in self._unread:
            if (left := deadline - time.monotonic()) <= 0 or len(self._unread) > _LONGEST_LINE:
                raise TimeoutError("it said too much")
            self._socket.settimeout(left)
            data, notes, _, _ = self._socket.recvmsg(4096, socket.CMSG_LEN(_CREDENTIALS.size))
            if not data:
                raise ConnectionError("it has ended")
            self.pid = self.pid or _CREDENTIALS.unpack(notes[0][2])[0]
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line
