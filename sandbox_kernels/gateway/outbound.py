"""The last stop of a kernel's message on its way to the clients."""

from __future__ import annotations

from ..settings import Settings
from .wire import Message


class Outbound:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def filter(self, message: Message) -> list[Message]:
        """What the clients get in place of `message`. Raises `Malformed`."""
        return [message]
