"""A gateway that a provisioner has started, and drives through the control endpoint."""

from __future__ import annotations

import contextlib
import os
import signal
from functools import partial

from ..control.client import encode_error
from ..control.requests import GatewayConfig
from ..errors import SandboxError
from . import owner
from .gateway import Gateway
from .loop import Loop
from .wire import dumps


def main(config: GatewayConfig, link: tuple[int, int]) -> int:
    """`link` is two pipes: one that the owner holds open, and one for a single line that announces the gateway."""
    held, announcement = link
    loop = Loop()
    try:
        gateway = Gateway(loop, config)
    except SandboxError as error:
        _announce(announcement, encode_error(error))
        return 1
    try:
        orphaned = partial(loop.post, partial(gateway.close, orphaned=True))
        owner.watch_pipe(held, orphaned)
        owner.watch_process(config.owner, orphaned)
        signal.set_wakeup_fd(loop.waker.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: loop.post(gateway.close))
        _announce(announcement, {"result": gateway.record | {"ports": gateway.clients.ports}})
        loop.run()
    finally:
        gateway.release()
    return 0


def _announce(pipe: int, answer: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"\n" + dumps(answer) + b"\n")
