"""What became of one notebook."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from ..errors import SandboxError, SettingsError
from ..text import one_line, printable


def exit_status_of(error: SandboxError) -> int:
    return 2 if isinstance(error, SettingsError) else 3


class Outcome(enum.StrEnum):
    OK = "ok"
    FAILED = "failed"
    REFUSED = "refused"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    COULD_NOT_START = "could not start"
    INTERRUPTED = "interrupted"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class CellError:
    cell: int
    """Counted from 1, among cells of every type."""
    name: str
    message: str
    state_lost: bool = False
    findings: list[Any] = field(default_factory=list)


@dataclass
class Report:
    """Filled in as the notebook runs, so that it is true whenever the run is cut short."""

    notebook: str
    outcome: Outcome = Outcome.NOT_RUN
    exit_status: int = 0
    cell: int | None = None
    """The cell that decided the outcome."""
    message: str = ""
    """Why, fit for a terminal."""
    errors: list[CellError] = field(default_factory=list)
    not_run: list[int] = field(default_factory=list)
    seconds: float | None = None
    peak_memory: int | None = None
    result: str | None = None
    """The file that was written."""

    def blame(self, outcome: Outcome, error: CellError) -> None:
        self.outcome, self.exit_status, self.cell = outcome, 1, error.cell
        self.message = one_line(f"{error.name}: {error.message}".removesuffix(": "), 400)

    def could_not_start(self, error: SandboxError) -> None:
        self.outcome, self.message = Outcome.COULD_NOT_START, printable(str(error))
        self.exit_status = exit_status_of(error)

    def forget_start(self) -> None:
        """Undo `could_not_start`, before another try."""
        fresh = Report(self.notebook)
        self.outcome, self.message, self.exit_status = fresh.outcome, fresh.message, fresh.exit_status

    def could_not_save(self, error: SandboxError) -> None:
        if self.outcome is Outcome.OK:
            self.outcome = Outcome.FAILED
        self.exit_status, self.message = 2, f"{self.message}\n{printable(str(error))}".lstrip()
