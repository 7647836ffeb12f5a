"""Which modules `run` imports ahead of a notebook: only those for which that changes nothing but the time."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from nbformat import NotebookNode

from ..settings import Settings

_WORTHWHILE = 3
"""How many notebooks it takes to pay for a template."""
_KERNEL = ("ipykernel",)
_KNOWN = ("matplotlib.pyplot", "numpy", "pandas")
_LONGEST_CELL = 20_000


def choose(notebooks: Mapping[Path, NotebookNode], settings: Settings) -> dict[Path, tuple[str, ...]]:
    """By the notebook's path. It is empty where a person has chosen, or where kernels cannot be forked."""
    is_default = settings.backend in ("auto", "bubblewrap") and not (settings.image or settings.command)
    if (
        "preload" in settings.chosen
        or sys.platform != "linux"
        or not is_default
        or len(notebooks) < _WORTHWHILE
    ):
        return {}
    is_plain = functools.cache(_is_plain)
    wanted = {}
    for path, notebook in notebooks.items():
        leading = (
            set(_leading_imports(notebook)) if is_plain(Path(settings.workspace or path.parent)) else set()
        )
        wanted[path] = _KERNEL + tuple(name for name in _KNOWN if name in leading and _is_installed(name))
    counts = Counter(wanted.values())
    return {path: modules if counts[modules] >= _WORTHWHILE else _KERNEL for path, modules in wanted.items()}


def _leading_imports(notebook: NotebookNode) -> Iterator[str]:
    """Up to the first other statement, which could install a package or set a variable that an import reads."""
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        if len(cell.source) > _LONGEST_CELL:
            return
        lines = [line for line in cell.source.splitlines() if line.split() != ["%matplotlib", "inline"]]
        try:
            statements = ast.parse("\n".join(lines)).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        for statement in statements:
            if isinstance(statement, ast.Import):
                yield from (each.name for each in statement.names)
            elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
                yield statement.module
                yield from (f"{statement.module}.{each.name}" for each in statement.names)
            else:
                return


def _is_plain(folder: Path) -> bool:
    """It has no code or configuration that an import would find."""
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    return not any(
        name == "matplotlibrc" or name.endswith(".py") or os.path.lexists(folder / name / "__init__.py")
        for name in names
    )


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None
