"""What the user reads in place of something that was left out."""

from __future__ import annotations

import html

_STYLE = "padding:4px 8px;border-left:3px solid #e8a317;font:13px sans-serif"
SETTING = "(the `active_output` setting)"
DROPPED_ADDRESS = f"The address of a link or picture was left out because it may not be safe {SETTING}."


def as_text(words: str) -> str:
    return f"[sandbox] {words}"


def as_html(words: str) -> str:
    pieces = html.escape(as_text(words)).split("`")
    marked = "".join(f"<code>{piece}</code>" if index % 2 else piece for index, piece in enumerate(pieces))
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_STYLE}">{marked}</div>'


def left_out(what: str, reason: object) -> str:
    return f"{what} was left out because {reason} {SETTING}."


def would_run(what: str) -> str:
    return left_out(what, "it could run code in this page, outside the sandbox")


def needs_host(host: str) -> str:
    return f"This output needs {host}. To load from there, add `{host}` to the `output_hosts` setting."
