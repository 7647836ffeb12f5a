"""Running one notebook in a fresh sandbox, and judging how it went."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from ..errors import SandboxError
from ..text import one_line, printable
from .manager import SandboxKernelManager
from .recorder import Recorder
from .report import CellError, Outcome, Report

_OUTCOMES = {
    "PolicyViolation": Outcome.REFUSED,
    "CellTimeout": Outcome.TIMEOUT,
    "MemoryLimitExceeded": Outcome.MEMORY,
}
_MESSAGE_LIMIT = 2000


@dataclass(frozen=True)
class Rules:
    allow_errors: bool = False
    notebook_timeout: float | None = None
    max_output: int | None = None


class Execution:
    """Puts the outputs into `notebook` and the verdict into `report`, also when it is cancelled."""

    def __init__(self, notebook: NotebookNode, report: Report, rules: Rules) -> None:
        self._notebook = notebook
        self._report = report
        self._rules = rules
        self._running: int | None = None
        self.started = False
        self.status: dict[str, Any] = {}
        """The gateway's last report on the sandbox."""

    async def run(self, manager: SandboxKernelManager, folder: str) -> None:
        """No sandbox is left afterwards."""
        report = self._report
        began = time.monotonic()
        try:
            recorder = Recorder(self._notebook, await manager.open(folder), self._rules.max_output)
            self.started = True
            await self._run_bounded(recorder)
        except SandboxError as error:
            report.could_not_start(error)
        except asyncio.CancelledError:
            self._cut_short(Outcome.INTERRUPTED, "KeyboardInterrupt", "The run was interrupted.")
            raise
        finally:
            report.seconds = round(time.monotonic() - began, 3)
            await self._finish(manager)

    async def _finish(self, manager: SandboxKernelManager) -> None:
        try:
            if self.started:
                self.status = await manager.status()
                self._report.peak_memory = (self.status.get("usage") or {}).get("peak_memory")
        finally:
            await manager.close(now=self._running is not None or not self.started)

    async def _run_bounded(self, recorder: Recorder) -> None:
        limit = self._rules.notebook_timeout
        try:
            async with asyncio.timeout(limit):
                with _uncovering_cancellation():
                    await self._run_cells(recorder)
        except TimeoutError:
            message = f"The notebook took longer than its --notebook-timeout of {limit:g} s, and was stopped."
            self._cut_short(Outcome.TIMEOUT, "CellTimeout", message)
        except DeadKernelError:
            self._cut_short(Outcome.FAILED, "SandboxDied", "The sandbox ended without an answer.")
        except Exception as error:  # Whatever the guest sent must not end the other notebooks' runs.
            message = f"The kernel broke the protocol, and was stopped: {one_line(repr(error))}"
            self._cut_short(Outcome.FAILED, "SandboxDied", message)
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            recorder.set_widgets_metadata()

    async def _run_cells(self, recorder: Recorder) -> None:
        indexes = recorder.runnable()
        self._report.outcome = Outcome.OK
        self._report.not_run = [index + 1 for index in indexes]
        await recorder.record_language()
        for index in indexes:
            self._running = index
            del self._report.not_run[0]
            go_on = self._judge(index, await recorder.run_cell(index))
            self._running = None
            if not go_on:
                return

    def _judge(self, index: int, reply: dict[str, Any]) -> bool:
        """Note the cell's error, if any, and tell whether the next cell should run."""
        # A guest can raise an error of any name. Only the gateway can set this.
        verdict = reply["metadata"].get("sandbox") or {}
        content = reply["content"]
        if content["status"] == "ok" and not verdict.get("error"):
            return True
        error = CellError(
            cell=index + 1,
            name=one_line(str(verdict.get("error") or content.get("ename") or "Aborted")),
            message=printable(str(content.get("evalue", ""))[:_MESSAGE_LIMIT]),
            state_lost=bool(verdict.get("state_lost")),
            findings=content.get("findings", []) if verdict.get("error") == "PolicyViolation" else [],
        )
        self._report.errors.append(error)
        expected = "raises-exception" in self._notebook.cells[index].metadata.get("tags", ())
        go_on = (self._rules.allow_errors or expected) and not error.state_lost
        if not go_on or (verdict.get("error") and self._report.outcome is Outcome.OK):
            self._report.blame(_OUTCOMES.get(verdict.get("error", ""), Outcome.FAILED), error)
        return go_on

    def _cut_short(self, outcome: Outcome, name: str, message: str) -> None:
        """End the running cell with an error that the kernel did not send."""
        if self._running is None:
            self._report.outcome, self._report.exit_status, self._report.message = outcome, 1, message
            return
        error = CellError(self._running + 1, name, message, state_lost=True)
        self._report.errors.append(error)
        self._report.blame(outcome, error)
        output = NotebookNode(
            output_type="error", ename=name, evalue=message, traceback=[f"{name}: {message}"]
        )
        self._notebook.cells[self._running].outputs.append(output)


@contextlib.contextmanager
def _uncovering_cancellation() -> Iterator[None]:
    """nbclient reports its own cancellation as a dead kernel."""
    try:
        yield
    except DeadKernelError:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise asyncio.CancelledError from None
        raise
