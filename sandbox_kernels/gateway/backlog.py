"""How much of what was sent to the clients ZMQ still holds, since its own queues count only messages."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import zmq

_OVERHEAD = 1024
_STEP = 1 << 20


class Backlog:
    """Of one socket. After each megabyte it sends a frame whose release ZMQ reports."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._unmarked = 0
        self._marks: deque[tuple[zmq.MessageTracker, int]] = deque()

    def send(self, frames: Sequence[bytes]) -> bool:
        """Says whether the size is worth another look."""
        self._unmarked += sum(map(len, frames)) + _OVERHEAD
        if self._unmarked < _STEP:
            self._socket.send_multipart(frames)
            return False
        largest = max(range(len(frames)), key=lambda index: len(frames[index]))
        mark = zmq.Frame(frames[largest], track=True, copy=False)
        assert mark.tracker is not None
        self._marks.append((mark.tracker, self._unmarked))
        self._unmarked = 0
        self._socket.send_multipart([*frames[:largest], mark, *frames[largest + 1 :]], copy=False)
        return True

    def size(self) -> int:
        self._marks = deque(mark for mark in self._marks if not mark[0].done)
        return sum(size for _, size in self._marks)
