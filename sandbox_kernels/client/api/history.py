"""The record of a sandbox's cells, for `to_notebook`."""

from __future__ import annotations

import copy
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from .. import files
from .outputs import Json, as_text
from .result import CellResult

if TYPE_CHECKING:
    from nbformat import NotebookNode

_DROPPED = "[sandbox] This output was not kept: the record holds only the latest `max_output` of output.\n"


class History:
    """It keeps all code, but outputs only up to `budget` bytes, because they are outside every limit here."""

    def __init__(self, budget: int | None) -> None:
        self._budget = budget
        self._cells: list[Json] = []
        self._kept: deque[tuple[Json, int]] = deque()
        self._size = 0

    def __len__(self) -> int:
        return len(self._cells)

    def add(self, result: CellResult, size: int) -> None:
        cell = self._append("code", result.code)
        cell |= {"execution_count": result.execution_count, "outputs": list(result.outputs)}
        if result.outputs:
            self._kept.append((cell, size))
            self._size += size
        while self._budget is not None and self._size > self._budget and len(self._kept) > 1:
            oldest, size = self._kept.popleft()
            oldest["outputs"] = [{"output_type": "stream", "name": "stderr", "text": _DROPPED}]
            self._size -= size

    def copy(self) -> History:
        twin = History(self._budget)
        twin._cells, twin._kept = copy.deepcopy((self._cells, self._kept))
        twin._size = self._size
        return twin

    def note(self, text: str) -> None:
        self._append("markdown", f"*{text}*")

    def to_notebook(self, metadata: Json, path: Path | None) -> NotebookNode:
        import nbformat

        notebook: NotebookNode = nbformat.from_dict(
            {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": self._cells}
        )
        if path is not None:
            text = nbformat.v4.writes(notebook) + "\n"
            files.write(path, text.encode(errors="replace"))
        return notebook

    def _append(self, kind: str, source: str) -> Json:
        cell = {
            "cell_type": kind,
            "id": f"cell-{len(self._cells) + 1}",
            "metadata": {},
            "source": as_text(source),
        }
        self._cells.append(cell)
        return cell
