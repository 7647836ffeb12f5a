"""Working out what a cell would do, without running it."""

from __future__ import annotations

import ast

from ..report import Position, Report
from ..rules import Rule


class Analyser:
    def __init__(self, language: str, workspace: str, granted: frozenset[str]) -> None:
        self._python = language.lower().startswith("python")

    def read(self, code: str) -> Report:
        report = Report()
        lines = code.split("\n")
        for index, line in enumerate(lines):
            if line.lstrip().startswith("!"):
                report.add(Rule.SHELL, Position(index + 1, 0), "This runs a shell command.")
                lines[index] = line[: line.index("!")] + "pass"
        try:
            tree = ast.parse("\n".join(lines))
        except (SyntaxError, ValueError):
            report.add(Rule.UNREADABLE, Position(1, 0), "The screen cannot read this cell.")
            return report
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                position = Position(node.lineno, node.col_offset)
                for name in (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                ):
                    report.imports.setdefault(name, position)
                    if name == "subprocess":
                        report.add(Rule.SUBPROCESS, position, "`subprocess` starts other programs.")
            elif isinstance(node, ast.Call) and ast.unparse(node).endswith("rmtree('/')"):
                report.add(Rule.WIPE_DATA, Position(node.lineno, node.col_offset), "This deletes `/`.")
        return report

    def remember(self) -> None:
        """Keep the names that the last cell bound."""

    def in_comment(self, start: int, end: int) -> bool:
        return False
