"""IPython's additions to Python's syntax, rewritten to the calls that they stand for.

IPython's own transformer takes a third of a second to import, scans the cell again after each magic, and loses
line numbers. This one makes a single pass and keeps every line in place. The tests compare the two.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

# An unclosed string runs to the end of its line, or of the text, so that no quote is scanned twice.
STRING = "|".join(
    rf"{q}{q}{q}(?:[^{q}\\]|\\.|{q}(?!{q}{q}))*+(?:{q}{q}{q})?|{q}(?:[^{q}\\\n]|\\.)*+{q}?" for q in "'\""
)
_TOKEN = re.compile(
    rf"{STRING}|#[^\n]*|\\\n|[-+*/%&|^@<>!=:]=|[][(){{}}=\n]|\?(?=[ \t]*(?:\n|\Z))", re.DOTALL
)
_REST_OF_LINE = r"((?:\\\n|[^\n])*+)"
_ESCAPED_LINE = re.compile(r"([ \t\f]*+)(!!|[!%?,;/])" + _REST_OF_LINE)
_ESCAPED_VALUE = re.compile(r"([ \t]*+)([!%])" + _REST_OF_LINE)
_INDENT = re.compile(r"[ \t]*")
_DOCTEST_PROMPT = re.compile(r"^[ \t]*+(?:>>>|\.\.\.)[ \t]?", re.MULTILINE)
_IPYTHON_PROMPT = re.compile(r"^(?:(?:\[nav\]|\[ins\])? ?In \[\d+\]: |[ \t]*+\.{3,}+: ?)", re.MULTILINE)
_BREAKS = r"\n\v\f\x1c-\x1e\x85\u2028\u2029"  # IPython cuts a cell with `str.splitlines`.
_CELL_MAGIC = re.compile(rf"(\n*+)%%(?!\w+\?)(\S*+)([^{_BREAKS}]*+)[{_BREAKS}]?")
_AUTOMAGIC = re.compile(r"(\n*+)(\w++)(?:[ \t]++(?![=,])[^\n]*+)?\s*+")


class CellMagic(NamedTuple):
    line: int
    name: str
    arguments: str
    body: str


def clean(text: str) -> str:
    """Remove what pasting leaves behind: blanks at the start, a common indent and prompts."""
    blank = text[: len(text) - len(text.lstrip())]
    indent = blank[len(blank.rstrip(" \t")) :]
    text = "\n" * blank.count("\n") + indent + text[len(blank) :]
    if indent:
        text = _dedent(text, indent)
    if ">>>" in text and _has_doctest_prompt(text):
        text = textwrap.dedent(_DOCTEST_PROMPT.sub("", text))
    if any(_IPYTHON_PROMPT.match(line) for line in text.lstrip("\n").split("\n", 2)[:2]):
        text = _IPYTHON_PROMPT.sub("", text)
    return text


def _dedent(text: str, indent: str) -> str:
    """Older IPythons take the first line's indent off each line. Where newer ones differ, nothing runs."""
    return "\n".join(line.removeprefix(indent) for line in text.split("\n"))


def _has_doctest_prompt(text: str) -> bool:
    outside_strings = re.sub(STRING, "''", text, flags=re.DOTALL)
    return re.search(r"^[ \t]*+>>>", outside_strings, re.MULTILINE) is not None


def cell_magic(text: str) -> CellMagic | None:
    match = _CELL_MAGIC.match(text)
    return match and CellMagic(len(match[1]) + 1, match[2], match[3].strip(), text[match.end() :])


def with_automagic(text: str, is_magic: Callable[[str], bool]) -> str:
    """In a cell of one line, a magic needs no `%`."""
    match = _AUTOMAGIC.fullmatch(text)
    return f"{match[1]}%{text[match.end(1) :]}" if match and is_magic(match[2]) else text


def expand_escapes(text: str) -> str:
    pieces = []
    position = 0
    while position < len(text):
        if escaped := _ESCAPED_LINE.match(text, position):
            piece, position = _as_call(escaped, assigned=False), escaped.end()
        else:
            piece, position = _logical_line(text, position)
        pieces.append(piece)
    return "".join(pieces)


def _logical_line(text: str, start: int) -> tuple[str, int]:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        kind = token[0]
        if kind in ("(", "[", "{"):
            depth += 1
        elif kind in (")", "]", "}"):
            depth = max(depth - 1, 0)
        elif depth:
            continue
        elif kind == "\n":
            return text[start : token.end()], token.end()
        elif kind == "=" and (escaped := _ESCAPED_VALUE.match(text, token.end())):
            return text[start : token.end()] + _as_call(escaped, assigned=True), escaped.end()
        elif kind == "?":
            indent = _INDENT.match(text, start)
            lines = text.count("\n", start, token.end())
            return (indent[0] if indent else "") + "pass" + "\n" * lines, token.end()
    return text[start:], len(text)


def _as_call(escaped: re.Match[str], *, assigned: bool) -> str:
    indent, escape, rest = escaped.groups()
    padding = "\n" * rest.count("\n")
    rest = rest.replace("\\\n", " ")
    name, _, arguments = rest.strip().partition(" ")
    if escape == "?" or (escape == "%" and not arguments and name.endswith("?")):
        call = "pass"
    elif escape in ("!", "!!"):
        call = f"get_ipython().{'getoutput' if assigned or escape == '!!' else 'system'}({rest!r})"
    elif escape == "%":
        call = f"get_ipython().run_line_magic({name!r}, {arguments!r})"
    elif escape == ",":
        call = f"{name}({', '.join(map(repr, arguments.split()))})"
    elif escape == ";":
        call = f"{name}({arguments!r})"
    else:
        call = f"{name}({', '.join(arguments.split())})"
    return indent + call + padding
