"""What the analysis saw in one cell, before any policy weighs it, and the limits that it works within."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from .rules import Rule

MAX_CELL = 6 << 20
"""In characters."""
_BASE_SECONDS = 2.0
_SECONDS_PER_CHARACTER = 15.0 / (1 << 20)
_MAX_HITS_PER_RULE = 20


class Position(NamedTuple):
    line: int
    column: int


class TooComplex(Exception):
    """The cell cannot be screened within the limits. The message says which one it passed."""


class Budget:
    """Processor time for one cell, in proportion to its length. A busy machine does not use it up."""

    def __init__(self, length: int) -> None:
        seconds = _BASE_SECONDS + length * _SECONDS_PER_CHARACTER
        self._end = time.thread_time() + seconds
        self._earliest_end = time.monotonic() + seconds  # This clock is far cheaper to read.

    @property
    def spent(self) -> bool:
        if time.monotonic() <= self._earliest_end:
            return False
        left = self._end - time.thread_time()
        self._earliest_end = time.monotonic() + left
        return left < 0

    def check(self) -> None:
        if self.spent:
            raise TooComplex("The cell takes too long to screen.")


@dataclass
class Report:
    hits: dict[Rule, dict[int, tuple[Position, str]]] = field(default_factory=dict)
    """For each rule, the first hit on each line, with its reason."""
    imports: dict[str, Position] = field(default_factory=dict)
    calls: dict[str, Position] = field(default_factory=dict)
    """Functions by their full names, and shell commands."""

    def add(self, rule: Rule, position: Position, why: str) -> None:
        lines = self.hits.setdefault(rule, {})
        if len(lines) < _MAX_HITS_PER_RULE:
            lines.setdefault(position.line, (position, why))
