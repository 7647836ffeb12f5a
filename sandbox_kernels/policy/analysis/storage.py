"""A `Memory` as JSON, for snapshots.

Values share their parts and nest without bound, so it is a flat table. Each row is a kind and then either a plain
value or the numbers of earlier rows. The last row is the memory.
"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable
from typing import Any

from .cell import Memory
from .python.statements import Function
from .values import Value

_PLAIN: dict[str, tuple[Callable[[Any], str], Callable[[str], object]]] = {
    "str": (str, str),
    "int": (hex, lambda text: int(text, 16)),
    "bool": (str, "True".__eq__),
    "float": (repr, float),
    "complex": (repr, complex),
    "bytes": (bytes.hex, bytes.fromhex),
    "NoneType": (str, lambda text: None),
    "ellipsis": (str, lambda text: ...),
}
_BUILT: dict[str, Callable[[list[Any]], object]] = {
    "tuple": tuple,
    "list": list,
    "frozenset": frozenset,
    "dict": lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "Value": Value._make,
    "Function": Function._make,
    "Memory": lambda parts: Memory(*parts),
}


def dump(memory: Memory) -> list[list[Any]]:
    rows: list[list[Any]] = []
    numbers: dict[int, int] = {}
    pending: list[Any] = [memory]
    while pending:
        item = pending[-1]
        kind = f"ast.{type(item).__name__}" if isinstance(item, ast.AST) else type(item).__name__
        parts = [] if kind in _PLAIN or id(item) in numbers else _parts(item)
        if missing := [part for part in parts if id(part) not in numbers]:
            pending += missing
        elif id(pending.pop()) not in numbers:
            numbers[id(item)] = len(rows)
            rows.append(
                [kind, _PLAIN[kind][0](item) if kind in _PLAIN else [numbers[id(each)] for each in parts]]
            )
    return rows


def load(rows: list[list[Any]]) -> Memory:
    made: list[Any] = []
    for kind, content in rows:
        if kind in _PLAIN:
            made.append(_PLAIN[kind][1](content))
        elif kind in _BUILT:
            made.append(_BUILT[kind]([made[number] for number in content]))
        else:
            made.append(_node(kind.removeprefix("ast."), made[content[0]]))
    memory: Memory = made[-1]
    return memory


def _parts(item: Any) -> list[object]:
    if isinstance(item, ast.AST):
        return [vars(item)]
    if isinstance(item, Memory):
        return [getattr(item, each.name) for each in dataclasses.fields(item)]
    return [part for pair in item.items() for part in pair] if isinstance(item, dict) else list(item)


def _node(name: str, fields: dict[str, object]) -> ast.AST:
    kind = getattr(ast, name, None)
    if not (isinstance(kind, type) and issubclass(kind, ast.AST)):
        raise ValueError(f"this Python has no syntax named {name}")
    return kind(**fields)
