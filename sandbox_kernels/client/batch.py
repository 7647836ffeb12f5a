"""Running many notebooks, each in a fresh sandbox."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from .. import settings
from ..errors import SettingsError
from . import files, kernelspecs, preloads
from .execution import Execution, Rules
from .jobs import RESULT_SUFFIX, Job, lay_out
from .manager import SandboxKernelManager
from .notebooks import language_of, plain_language, read_notebook
from .report import Outcome, Report

_NO_HISTORY_FILE = "--HistoryManager.hist_file=:memory:"  # As `jupyter execute` starts ipykernel.


class Batch:
    """Checks the settings and paths and reads every input when it is made. Raises `SettingsError`.

    A notebook's metadata never chooses the kernel: it could choose one with laxer settings.
    """

    def __init__(
        self,
        paths: Sequence[str],
        *,
        output: str | None,
        kernel: str | None,
        overrides: Mapping[str, Any],
        allow_errors: bool = False,
        notebook_timeout: float | None = None,
    ) -> None:
        self._spec = kernelspecs.load(kernelspecs.locate(kernel or kernelspecs.DEFAULT))
        self._overrides = overrides
        # Only relative paths differ between notebooks, and the provisioner resolves those for each.
        chosen = settings.resolve(os.getcwd(), overrides=overrides, spec=kernelspecs.config_of(self._spec))
        writable = [mount.source for mount in chosen.mounts if mount.mode == "rw"]
        self._layout = lay_out(paths, output, [*writable, chosen.workspace] if chosen.workspace else writable)
        self._rules = Rules(allow_errors, notebook_timeout, chosen.max_output)
        self._keep_apart = chosen.workspace_mode == "discard"
        self._language = None if kernel or chosen.command else plain_language(self._spec.language)
        self._arguments = () if chosen.command else (_NO_HISTORY_FILE,)
        self._waiting: deque[tuple[Job, NotebookNode, Report]] = deque()
        self.reports = [Report(job.name) for job in self._layout.jobs]
        self.notices: dict[str, list[str]] = {}
        """What gateways said of their sandboxes' starts, each with the notebooks that it was said of."""
        for job, report in zip(self._layout.jobs, self.reports, strict=True):
            try:
                self._waiting.append((job, self._read(job), report))
            except SettingsError as error:
                report.could_not_start(error)
        self._settings = chosen
        self._preloads = preloads.choose({job.source: notebook for job, notebook, _ in self._waiting}, chosen)

    async def run(self, parallel: int, finished: Callable[[Report], None]) -> None:
        """Fill in `reports`. If cancelled, it saves what it has and ends every sandbox first."""

        async def work() -> None:
            while self._waiting:
                job, notebook, report = self._waiting.popleft()
                await self._run_one(job, notebook, report)
                finished(report)

        for report in self.reports:
            if report.outcome is not Outcome.NOT_RUN:
                finished(report)
        async with asyncio.TaskGroup() as group:
            for _ in range(min(parallel, len(self._waiting))):
                group.create_task(work())

    def _read(self, job: Job) -> NotebookNode:
        if not job.named and job.source.is_symlink():
            raise SettingsError(f"{job.name} is a link, which could lead to any file. To run it, name it.")
        notebook = read_notebook(job.name)
        language = language_of(notebook)
        if self._language and language not in (None, self._language):
            raise SettingsError(
                f"{job.name} says that it is written in {language}, but the kernel runs {self._language}. "
                "Choose one with --kernel; `jupyter kernelspec list` shows their names."
            )
        return notebook

    async def _run_one(self, job: Job, notebook: NotebookNode, report: Report) -> None:
        folder = job.source.parent
        if os.path.realpath(folder) != str(folder):
            report.could_not_start(SettingsError(f"{folder} was replaced by a link while notebooks ran."))
            return
        overrides = self._overrides_for(job)
        if job.source in self._preloads:
            modules = preloads.confirm(self._preloads[job.source], job.source, self._settings)
            if await self._execute(job, notebook, report, {**overrides, "preload": modules}):
                return
            report.forget_start()  # An import may have failed, and that is for the notebook's cell to show.
        await self._execute(job, notebook, report, overrides)

    async def _execute(
        self, job: Job, notebook: NotebookNode, report: Report, overrides: Mapping[str, Any]
    ) -> bool:
        """Says whether the sandbox started."""
        execution = Execution(notebook, report, self._rules)
        manager = SandboxKernelManager(self._spec, overrides, self._arguments)
        try:
            await execution.run(manager, str(job.source.parent))
        finally:
            if execution.started:
                _save(notebook, job.result, report)
            for notice in execution.status.get("notices", ()):
                self.notices.setdefault(notice, []).append(job.name)
        return execution.started

    def _overrides_for(self, job: Job) -> Mapping[str, Any]:
        if not self._keep_apart:
            return self._overrides
        hidden = {self._layout.results_folder} if self._layout.results_folder else set()
        for other in self._layout.jobs:
            hidden |= {other.source, other.result, files.temporary_for(other.result)}
        hidden -= {job.source, *job.source.parents}
        leftovers = ("*" + RESULT_SUFFIX, ".ipynb_checkpoints", files.TEMPORARY_PATTERN)
        return {
            **self._overrides,
            "hide": (*self._overrides.get("hide", ()), *sorted(map(str, hidden))),
            "exclude": (*self._overrides.get("exclude", ()), *leftovers),
        }


def _save(notebook: NotebookNode, path: Path, report: Report) -> None:
    try:
        text = nbformat.v4.writes(notebook) + "\n"
        files.write(path, text.encode(errors="backslashreplace"))  # A lone surrogate becomes its JSON escape.
    except OSError as error:
        report.could_not_save(SettingsError(f"Cannot save the result as {path}: {error.strerror}."))
    except RecursionError:
        report.could_not_save(SettingsError(f"Cannot save the result as {path}: it is nested too deeply."))
    else:
        report.result = str(path)
