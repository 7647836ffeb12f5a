"""The owner's spare gateways, each with a kernel that has run nothing. They are like the last one that started.

This only guesses which will fit. The gateway decides, and starts a new sandbox if its spare does not.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

from .process import GatewayProcess
from .requests import SPARE_DELAY, SPARE_SECONDS, StartRequest


@dataclasses.dataclass(frozen=True)
class Order:
    """All that goes into a gateway and its first sandbox."""

    request: StartRequest
    env: Mapping[str, str] = dataclasses.field(repr=False)
    stderr: int | IO[Any] | None

    def spawn(self) -> GatewayProcess:
        """Clones come in numbers, so their gateways share a template's memory too."""
        fork = bool(self.request.settings.preload or self.request.snapshot)
        return GatewayProcess(self.env, self.stderr, fork=fork)

    def is_like(self, other: Order) -> bool:
        request = dataclasses.replace(
            self.request, session=other.request.session, private=other.request.private
        )
        return dataclasses.replace(self, request=request) == other


class _Spare:
    """Its thread starts the gateway, and ends it unless it has been taken."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.gateway: GatewayProcess | None = None
        self.unlisted = threading.Event()
        self.thread = threading.Thread(target=self._keep, name="spare", daemon=True)

    def _keep(self) -> None:
        if self.unlisted.wait(SPARE_DELAY):
            return
        with contextlib.suppress(OSError, ValueError):  # A real start will say why.
            gateway = self.order.spawn()
            gateway.stand_by(dataclasses.replace(self.order.request, session=None))
            self.gateway = gateway
            self.unlisted.wait(SPARE_SECONDS)
        with _lock:
            _unlist(self)
            unused, self.gateway = self.gateway, None
        if unused is not None:
            unused.dismiss()


_lock = threading.Lock()
_spares: list[_Spare] = []


def take(order: Order) -> GatewayProcess | None:
    with _lock:
        for spare in _spares:
            if spare.gateway is not None and spare.order.is_like(order):
                gateway, spare.gateway = spare.gateway, None
                _unlist(spare)
                return gateway
    return None


def keep(orders: Sequence[Order]) -> list[threading.Thread]:
    """Have one spare for each of `orders`, and no other. Gives the threads that are ending the others."""
    with _lock:
        others = _spares.copy()
        for order in orders:
            if (spare := next((each for each in others if each.order.is_like(order)), None)) is not None:
                others.remove(spare)
            else:
                _spares.append(_Spare(order))
                _spares[-1].thread.start()
        for spare in others:
            _unlist(spare)
    return [spare.thread for spare in others]


def _unlist(spare: _Spare) -> None:
    if spare in _spares:
        _spares.remove(spare)
    spare.unlisted.set()


def _forget() -> None:
    """A fork of the owner must not use the same spares."""
    global _lock
    _lock = threading.Lock()
    _spares.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
