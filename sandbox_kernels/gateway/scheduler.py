"""The order of shell requests: one cell at a time in each subshell. No I/O.

Cells wait here and not in the kernel, so that an error can abort them wherever it came from, and so that a
timeout counts only a cell's own time. Other requests keep their place behind waiting cells.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from .cell import Cell, Phase
from .wire import Key, Message


class Scheduler:
    def __init__(self) -> None:
        self.running: dict[Key, Cell] = {}
        self._waiting: dict[str, deque[Cell | Message]] = {}
        self._subshells: set[str] = set()

    def add_subshell(self, id: str) -> None:
        self._subshells.add(id)

    def lane(self, request: Message) -> str:
        """The subshell's id. A kernel without subshells ignores the header, so an unknown id is the main one."""
        id = str(request.header.get("subshell_id"))
        return id if id in self._subshells else ""

    def add(self, item: Cell | Message) -> None:
        request = item.request if isinstance(item, Cell) else item
        self._waiting.setdefault(self.lane(request), deque()).append(item)

    def take_ready(self) -> Iterator[Cell | Message]:
        """What may go to the kernel now. A cell counts as running from here until `finish`."""
        for lane, queue in list(self._waiting.items()):
            while queue and not self._blocked(lane, queue[0]):
                item = queue.popleft()
                if isinstance(item, Cell):
                    self.running[item.request.key] = item
                yield item
            if not queue:
                self._waiting.pop(lane, None)

    def finish(self, cell: Cell) -> None:
        del self.running[cell.request.key]

    def take_waiting_cells(self, lane: str | None = None) -> list[Cell]:
        """Remove the cells that wait in one lane, or in all."""
        cells = []
        for name, queue in self._waiting.items():
            if lane in (None, name):
                cells += [item for item in queue if isinstance(item, Cell)]
                self._waiting[name] = deque(item for item in queue if not isinstance(item, Cell))
        return cells

    def _blocked(self, lane: str, item: Cell | Message) -> bool:
        ahead = [cell for cell in self.running.values() if self.lane(cell.request) == lane]
        if not isinstance(item, Cell):
            return any(cell.phase < Phase.RUNNING for cell in ahead)
        # The kernel's answers to two cells with one key could not be told apart.
        return bool(ahead) or item.request.key in self.running
