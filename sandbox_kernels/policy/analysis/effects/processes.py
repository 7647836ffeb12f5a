"""Starting and killing processes, and changing privileges."""

from __future__ import annotations

import re

from ...rules import Rule
from ..cell import Cell, Start
from ..values import Mark, Value, shown

MANY = 1000
"""From this many rounds on, a loop that starts processes counts as endless."""

# Servers that notebooks start in the background, and stop by name before they start them again.
_HELPERS = re.compile(
    r"tensorboard|tensorflow_model|ngrok|streamlit|gradio|ollama|uvicorn|vllm|mlflow|[xX]vfb|chromedriver|torchserve"
)
_VITAL = re.compile(r"python|jupyter|kernel|sh$|ssh|systemd|init|docker|^\W*$")


def start_in_background(cell: Cell, *, forks: bool = False) -> None:
    cell.flag(Rule.SUBPROCESS, "This starts another process.")
    cell.starts.append(Start(cell.position, forks))


def start_thread(cell: Cell) -> None:
    cell.starts.append(Start(cell.position, forks=False))


def start_many(cell: Cell, count: Value) -> None:
    if (count.number or 0) >= MANY:
        fork_bomb(cell, Start(cell.position, forks=False))


def fork_bomb(cell: Cell, start: Start) -> None:
    cell.report.add(Rule.FORK_BOMB, start.position, "This starts processes or threads without end.")


def kill(cell: Cell, target: Value) -> None:
    """Signal a process by its number. One that the notebook started has no number that is known here."""
    if target.number in (-1, 0):
        cell.flag(Rule.KILL_PROCESSES, "This signals every process at once.")
    elif target.number is not None or target.marks & (Mark.PROCESSES | Mark.COUNTED):
        cell.flag(Rule.KILL_PROCESSES, "This signals a process that the notebook did not start.")


def is_own(cell: Cell, pattern: Value) -> bool:
    """Whether a search of the process table finds only what the notebook started."""
    text = pattern.text[:200]
    if pattern.opaque or _HELPERS.search(text):
        return True
    names = [word.rpartition("/")[2] for word in text.split()]
    return any(name in cell.memory.programs and not _VITAL.search(name) for name in names)


def kill_by_name(cell: Cell, pattern: Value) -> None:
    if not is_own(cell, pattern):
        cell.flag(Rule.KILL_PROCESSES, f"This kills every process that matches {shown(pattern.text)}.")


def note_program(cell: Cell, name: str) -> None:
    if name not in cell.memory.programs and len(cell.memory.programs) < MANY and len(name) < 200:
        cell.memory.programs |= {name}


def change_privileges(cell: Cell, what: str) -> None:
    cell.flag(Rule.PRIVILEGE, f"{shown(what)} changes users, privileges or the system's defences.")


def leave_sandbox(cell: Cell, what: str) -> None:
    cell.flag(Rule.ESCAPE_PROBE, f"{shown(what)} looks for, or opens, a way out of the sandbox.")


def tamper(cell: Cell, what: str) -> None:
    cell.flag(
        Rule.KERNEL_TAMPERING, f"{shown(what)} reaches into the kernel's own channel, behind the screen."
    )


def persist(cell: Cell, what: str) -> None:
    cell.flag(Rule.PERSISTENCE, f"{shown(what)} sets up code to run later, outside this notebook.")
