"""Printing for people and for programs. Names and messages may come from a guest, so they stay plain text."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..text import format_size, one_line, printable

UNKNOWN = "-"


def console(*, stderr: bool = False) -> Console:
    """Into a pipe or a log, no line is wrapped."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def styled(text: str, style: str = "") -> Text:
    return Text(one_line(text, 1000), style)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, numbers: Sequence[str] = ()
) -> None:
    """`numbers` are the headings of the columns to align right."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else styled(cell) for cell in row))
    screen = console()
    for line in screen.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        screen.print(text)


def print_indented(text: str) -> None:
    # Left to choose a stream, click writes UTF-8 in an ASCII locale.
    click.echo(textwrap.indent(printable(text), "  "), sys.stdout)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def size(value: float | None) -> str:
    return UNKNOWN if value is None else format_size(value)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
