"""Budgets for what a kernel sends. No I/O."""

from __future__ import annotations

from collections.abc import Callable

from ..text import format_size

_LEAST_MESSAGE_LIMIT = 16 << 20
_MOST_MESSAGE_LIMIT = 256 << 20
_LEAST_BURST = 1 << 20


def message_limit(max_output: int | None) -> int:
    """The size of the largest message that the gateway takes in whole."""
    return min(max(max_output or _MOST_MESSAGE_LIMIT, _LEAST_MESSAGE_LIMIT), _MOST_MESSAGE_LIMIT)


def reply_limit(max_output: int | None) -> int:
    """The same for a reply, of which one may be arriving on each channel."""
    return max(message_limit(max_output) // 8, _LEAST_MESSAGE_LIMIT)


class CellBudget:
    """A cell may show `max_output` bytes. Once something has not fitted, nothing more does."""

    OVERHEAD = 64

    def __init__(self, limit: int | None) -> None:
        self.left = limit
        self.dropped = 0
        self._limit = limit

    def spend(self, size: int) -> bool:
        if self.left is None:
            return True
        if self.dropped or size + self.OVERHEAD > self.left:
            self.dropped += size or 1
            return False
        self.left -= size + self.OVERHEAD
        return True

    def explain(self) -> str:
        limit = format_size(self._limit or 0)
        return f"Output is cut here: a cell may show {limit} (the `max_output` setting). The cell goes on."


class RateBudget:
    """All that is not a running cell's output shares `max_output` bytes a minute."""

    OVERHEAD = 1024

    def __init__(self, limit: int | None, clock: Callable[[], float]) -> None:
        self._burst = None if limit is None else max(limit, _LEAST_BURST)
        self._level = float(self._burst or 0)
        self._clock = clock
        self._filled_at = clock()
        self._cutting = False

    def spend(self, size: int) -> bool:
        if self._burst is None:
            return True
        now = self._clock()
        self._level = min(self._burst, self._level + (now - self._filled_at) * self._burst / 60)
        self._filled_at = now
        if self._level == self._burst:
            self._cutting = False
        if size + self.OVERHEAD > self._level:
            return False
        self._level -= size + self.OVERHEAD
        return True

    def explain_once(self) -> str | None:
        """Words for the first message that is dropped, and none again until the budget has recovered."""
        if self._cutting:
            return None
        self._cutting = True
        return (
            "Messages are being dropped: widgets and output between cells may send "
            f"{format_size(self._burst or 0)} a minute (the `max_output` setting)."
        )
