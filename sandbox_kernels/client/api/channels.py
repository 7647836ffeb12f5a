"""The shell and iopub sockets to one life of a kernel. Messages are parsed by the gateway's own bounded codec."""

from __future__ import annotations

import asyncio
import contextlib
from typing import cast

import zmq
import zmq.asyncio

from ...control import GatewayGone
from ...gateway.wire import Malformed, Message, Signer
from ..manager import READY_TIMEOUT, SandboxKernelManager
from .outputs import Json

_QUIET_MS = 2000
_BATCH = 100


class Channels:
    def __init__(self, manager: SandboxKernelManager) -> None:
        self._manager = manager
        session = manager.session
        self._signer = Signer({"key": session.key.decode(), "signature_scheme": session.signature_scheme})
        self._shell = cast(zmq.asyncio.Socket, manager.connect_shell())
        self._iopub = cast(zmq.asyncio.Socket, manager.connect_iopub())
        self._poller = zmq.asyncio.Poller()
        for socket in (self._shell, self._iopub):
            self._poller.register(socket, zmq.POLLIN)
        self._received = 0

    async def greet(self) -> Json:
        """Wait until no output can be missed, and give the kernel's account of itself."""
        await self.send(Message.create("kernel_info_request", {}))
        awaited = {"iopub_welcome", "kernel_info_reply"}
        info: Json = {}
        async with asyncio.timeout(READY_TIMEOUT):
            while awaited:
                message = await self.receive()
                awaited.discard(message.type)
                if message.type == "kernel_info_reply":
                    with contextlib.suppress(Malformed):
                        info = message.content
        return info

    async def send(self, message: Message) -> None:
        await self._shell.send_multipart(self._signer.seal(message, ()))

    async def receive(self) -> Message:
        """Cancelling it loses no message. Raises `GatewayGone`, since only a live gateway answers every request."""
        self._received += 1
        if self._received % _BATCH == 0:
            await asyncio.sleep(0)  # A flood of output must not starve the caller's other tasks.
        while True:
            for socket in (self._iopub, self._shell):
                if cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN:
                    with contextlib.suppress(Malformed):
                        return self._signer.open(await socket.recv_multipart(zmq.DONTWAIT))
            if not await self._poller.poll(_QUIET_MS) and not await self._manager.status():
                raise GatewayGone("The sandbox's gateway has ended.")

    def close(self) -> None:
        """What is still unsent is dropped, so it cannot reach the next kernel."""
        self._shell.close(linger=0)
        self._iopub.close(linger=0)
