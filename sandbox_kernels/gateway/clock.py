"""The clock that times cells. It stands still while the kernel is held up through no fault of its own."""

from __future__ import annotations

import time


class PausableClock:
    def __init__(self) -> None:
        self._reasons: set[str] = set()
        self._stopped_at = 0.0
        self._lost = 0.0

    def __call__(self) -> float:
        return (self._stopped_at if self._reasons else time.monotonic()) - self._lost

    @property
    def stopped(self) -> bool:
        return bool(self._reasons)

    def hold(self, reason: str, held: bool) -> None:
        """It runs while no reason is held."""
        was_stopped = self.stopped
        (self._reasons.add if held else self._reasons.discard)(reason)
        if self.stopped and not was_stopped:
            self._stopped_at = time.monotonic()
        elif was_stopped and not self.stopped:
            self._lost += time.monotonic() - self._stopped_at
