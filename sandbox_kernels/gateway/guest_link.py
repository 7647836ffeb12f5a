"""The gateway's end of the bridge, on the event loop."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from ..bridge.link import CHANNELS, SEED, Link
from ..bridge.packets import SMALL_PART, Packet
from ..bridge.session import WINDOW, BridgeError
from ..errors import SandboxError
from ..guest import bundle
from .budget import message_limit, reply_limit
from .loop import Loop
from .wire import Json, Malformed, dumps


class GuestLink:
    """Sends the agent its code and `config`, and then carries packets until it is closed.

    `closed` is called once, when the guest closes the link, or with the reason when the link cannot go on.
    """

    def __init__(
        self,
        loop: Loop,
        connection: socket.socket,
        config: Mapping[str, object],
        max_output: int | None,
        *,
        accept: Callable[[str], socket.socket | None],
        received: Callable[[str, Packet], None],
        closed: Callable[[str | None], None],
    ) -> None:
        token = os.urandom(16)
        self.is_open = True
        self._loop = loop
        self._socket = connection
        self._seed: Iterator[tuple[Json, bytes]] | None = None
        self._received = received
        self._closed = closed
        connection.setblocking(False)
        self._held = False
        large = {"iopub": message_limit(max_output)} | dict.fromkeys(
            ("shell", "control"), reply_limit(max_output)
        )
        self._link = Link(
            connection.recv,
            connection.send,
            host=True,
            token=token,
            limits=dict.fromkeys(CHANNELS, 2 * SMALL_PART) | large,
            watch=self._watch,
            accept=accept,
            first=bundle.payload({**config, "token": token.hex()}),
        )
        loop.watch(connection.fileno(), self._on_ready, write=True)

    @property
    def preamble(self) -> bytes:
        return self._link.preamble

    def send(self, channel: str, parts: Sequence[bytes]) -> None:
        if self.is_open:
            self._link.send(channel, parts)
            self._flush()

    def release(self, seed: Iterable[tuple[Json, bytes]]) -> None:
        """Let an agent that was told to hold its kernel start it, once it has written these files."""
        self._seed = iter(seed)
        self._flush()

    def hold(self, held: bool) -> None:
        """While held, nothing is read, so that what the guest sends waits in the guest."""
        self._held = held
        self._flush()

    def splice(self, service: str, end: socket.socket) -> None:
        if self.is_open:
            self._link.splices.open(service, end)
            self._flush()
        else:
            end.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._link.splices.close()

    def _watch(self, descriptor: int, read: bool, write: bool) -> None:
        self._loop.watch(descriptor, partial(self._pump, descriptor), read=read, write=write)

    def _pump(self, descriptor: int) -> None:
        self._link.splices.pump(descriptor)
        self._flush()

    def _on_ready(self) -> None:
        problem = None
        try:
            for channel, packet in () if self._held else self._link.receive():
                if self.is_open:
                    self._received(channel, packet)
            self._send_seed()
        except (BridgeError, Malformed) as error:
            problem = f"The sandbox broke the protocol and was killed: it sent {error}."
        except RecursionError:
            problem = "The sandbox broke the protocol and was killed: it sent JSON that is nested too deep."
        except SandboxError as error:
            problem = str(error)
        if self.is_open and (problem or self._link.closed):
            self.close()
            self._closed(problem)
        else:
            self._flush()

    def _send_seed(self) -> None:
        while self._seed is not None and self._link.backlog(SEED) < WINDOW:
            record, data = next(self._seed, ({"op": "end"}, b""))
            self._link.send(SEED, [dumps(record), data])
            if record["op"] == "end":
                self._seed = None

    def _flush(self) -> None:
        if not self.is_open:
            return
        more = self._link.flush() or (self._seed is not None and self._link.backlog(SEED) < WINDOW)
        self._loop.watch(self._socket.fileno(), self._on_ready, read=not self._held, write=more)
