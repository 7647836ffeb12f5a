"""The `run` command."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from ..client.batch import Batch
from ..client.report import Outcome, Report
from ..settings import values
from ..text import one_line
from . import display
from .options import WithSettings, json_option, parse_flags

_STYLES = {Outcome.OK: "green", Outcome.INTERRUPTED: "yellow", Outcome.NOT_RUN: "yellow"}


def _seconds(ctx: click.Context, option: click.Parameter, value: str | None) -> float | None:
    try:
        return values.seconds(value, "")
    except ValueError as error:
        raise click.BadParameter(f"it {error}") from None


@click.command(cls=WithSettings)
@click.argument("paths", metavar="NOTEBOOK...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="PATH", help="A folder for the results, or one result's .ipynb file.")
@click.option(
    "-j", "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Run N notebooks at once."
)
@click.option("--kernel", metavar="SPEC", help="A kernelspec's name or folder. It always runs in a sandbox.")
@click.option("--allow-errors", is_flag=True, help="Go on after a cell's error.")
@click.option("--notebook-timeout", metavar="SECONDS", callback=_seconds, help="Time for each notebook.")
@json_option
def run(jobs: int, as_json: bool, flags: dict[str, object], **options: Any) -> None:
    """Run notebooks, each in a fresh sandbox.

    NOTEBOOK is a file, or a folder to search. Without -o, the result of NAME.ipynb is NAME.out.ipynb.
    """
    batch = Batch(overrides=parse_flags(flags), **options)
    with _progress(len(batch.reports)) as finished:
        stopped_by = asyncio.run(_run_until_signal(batch, jobs, finished))
    for notice, names in batch.notices.items():
        where = "" if len(names) == len(batch.reports) else f" for {_some(sorted(names))}"
        click.echo(f"Note{where}: {one_line(notice, 2000)}", sys.stderr)
    if as_json:
        display.print_json({"version": 1, "notebooks": [dataclasses.asdict(each) for each in batch.reports]})
    else:
        _print_reports(batch.reports)
    sys.exit(128 + stopped_by if stopped_by else max(report.exit_status for report in batch.reports))


async def _run_until_signal(batch: Batch, jobs: int, finished: Callable[[Report], None]) -> int:
    """Returns the signal that stopped the batch, or 0. A second one ends this process, and so its sandboxes."""
    task = asyncio.create_task(batch.run(jobs, finished))
    received = 0

    def stop(number: int, frame: object) -> None:
        nonlocal received
        received = number
        signal.signal(number, signal.SIG_DFL)
        task.get_loop().call_soon_threadsafe(task.cancel)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await task
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return received


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[Report], None]]:
    """A bar on a terminal; in a log, a line for each notebook."""
    console = display.console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=total)

    def finished(report: Report) -> None:
        bar.advance(task)
        if total > 1 and not (console.is_interactive and report.outcome is Outcome.OK):
            count = f"[{bar.tasks[0].completed:.0f}/{total}] "
            console.print(Text.assemble(count, display.styled(report.notebook), ": ", _outcome(report)))

    with bar if console.is_interactive else contextlib.nullcontext():
        yield finished


def _outcome(report: Report) -> Text:
    return display.styled(report.outcome, _STYLES.get(report.outcome, "red"))


def _print_reports(reports: Sequence[Report]) -> None:
    headings = ("notebook", "outcome", "cell", "time", "peak memory", "result")
    display.print_table(headings, map(_row, reports), numbers=("cell", "time", "peak memory"))
    affected: dict[str, list[str]] = {}
    for report in reports:
        if details := _details(report):
            affected.setdefault(details, []).append(report.notebook)
    for details, names in affected.items():
        click.echo(f"\n{_some(names)}:")
        display.print_indented(details)
    if len(reports) > 1:
        counts = Counter(report.outcome for report in reports)
        click.echo("\n" + ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome]))


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(one_line, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _row(report: Report) -> tuple[str | Text, ...]:
    return (
        report.notebook,
        _outcome(report),
        str(report.cell or display.UNKNOWN),
        display.duration(report.seconds),
        display.size(report.peak_memory),
        report.result.removeprefix(os.path.join(os.getcwd(), "")) if report.result else display.UNKNOWN,
    )


def _details(report: Report) -> str:
    lines = [f"Cell {report.cell}: {report.message}" if report.cell else report.message]
    if passed_over := [error.cell for error in report.errors if error.cell != report.cell]:
        lines.append(f"Went on after an error in {_cells(passed_over)}.")
    if report.not_run:
        lines.append(f"Not run: {_cells(report.not_run)}.")
    return "\n".join(filter(None, lines))


def _cells(numbers: Sequence[int]) -> str:
    if len(numbers) > 8:
        return f"{len(numbers)} cells, from {numbers[0]} to {numbers[-1]}"
    return ("cell " if len(numbers) == 1 else "cells ") + ", ".join(map(str, numbers))
