"""A gateway that a provisioner has started, and drives through the control endpoint."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from functools import partial

from ..control.client import encode_error
from ..control.requests import GatewayConfig, StartRequest
from ..errors import SandboxError
from . import owner
from .gateway import Gateway
from .loop import Loop
from .reserve import Reserve
from .wire import Json, dumps, loads


def main(orders: Json, link: tuple[int, int]) -> int:
    """`link` is two pipes: one that the owner holds open, and one for a single line that announces the gateway.

    `orders` are a `GatewayConfig`, or those of `GatewayProcess.stand_by`.
    """
    held, announcement = link
    loop = Loop()
    reserve = None
    try:
        if "spare" in orders:
            reserve = Reserve(loop)
            if not (orders := _stand_by(loop, reserve, orders)):
                _clear(loop, reserve)
                return 0
        config = GatewayConfig(**orders)
        gateway = Gateway(loop, config, reserve)
    except SandboxError as error:
        _announce(announcement, encode_error(error))
        if reserve is not None:
            _clear(loop, reserve)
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


def _stand_by(loop: Loop, reserve: Reserve, orders: Json) -> Json:
    """Keep a spare kernel until the next orders. They are empty if the owner dismisses it, or has gone."""
    lines: list[bytes] = []

    def hear(line: bytes) -> None:
        if not lines:
            lines.append(line)
            loop.stop()

    threading.Thread(
        target=lambda: loop.post(partial(hear, sys.stdin.buffer.readline())), daemon=True
    ).start()
    owner.watch_process(orders["owner"], partial(loop.post, partial(hear, b"")))
    reserve.stock(StartRequest.from_json(orders["spare"]))
    loop.run()
    return {name: value for name, value in loads(lines[0].strip() or b"{}").items() if name != "environ"}


def _clear(loop: Loop, reserve: Reserve) -> None:
    reserve.empty(loop.stop)
    loop.run()
    reserve.close()


def _announce(pipe: int, answer: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"\n" + dumps(answer) + b"\n")
