"""The table of MIME types, and its application to a bundle of an output's representations."""

from __future__ import annotations

import base64
import enum
import re

from ..text import one_line
from . import charts, notices
from .document import Object, Reader, Unfit, Value, is_string, literal
from .markup import Markup
from .vocabulary import is_plain_markdown, is_plain_svg


class Kind(enum.Enum):
    PASSIVE = enum.auto()
    """Front ends show it without running it or fetching anything. It is not read."""
    HTML = enum.auto()
    MARKDOWN = enum.auto()
    SVG = enum.auto()
    PLOTLY = enum.auto()
    VEGA = enum.auto()
    SCRIPT = enum.auto()
    UNKNOWN = enum.auto()
    """Any extension may render it, in any way."""


TYPES = {
    "text/plain": Kind.PASSIVE,
    "text/latex": Kind.PASSIVE,
    "text/csv": Kind.PASSIVE,
    **{f"image/{name}": Kind.PASSIVE for name in ("png", "jpeg", "gif", "webp", "bmp")},
    "application/json": Kind.PASSIVE,
    "application/vnd.jupyter.stdout": Kind.PASSIVE,
    "application/vnd.jupyter.stderr": Kind.PASSIVE,
    "application/vnd.jupyter.widget-view+json": Kind.PASSIVE,  # Only the name of a model.
    "application/papermill.record+json": Kind.PASSIVE,
    **{f"application/scrapbook.scrap.{name}+json": Kind.PASSIVE for name in ("json", "text", "pandas")},
    "text/html": Kind.HTML,
    "text/markdown": Kind.MARKDOWN,
    "image/svg+xml": Kind.SVG,
    "application/vnd.plotly.v1+json": Kind.PLOTLY,
    **{f"application/vnd.vega.v{version}{end}json": Kind.VEGA for version in "56" for end in "+."},
    **{f"application/vnd.vegalite.v{version}{end}json": Kind.VEGA for version in "3456" for end in "+."},
    "application/javascript": Kind.SCRIPT,
    "text/javascript": Kind.SCRIPT,
}

_HTML, _PLAIN = "text/html", "text/plain"
_BLANK = re.compile(rb'"(?:\\n| ){0,99}"\s*')


def filter_bundle(value: Value, markup: Markup, reader: Reader) -> Value:
    """What cannot be shown is replaced within the bundle, so that its notice appears wherever the bundle does."""
    try:
        bundle = reader.object(value)
        remarks = [
            remark
            for mime in sorted(bundle, key=lambda mime: mime != _HTML)
            if (remark := _filter_one(bundle, mime, markup, reader))
        ]
        if remarks and bundle.keys() <= {_PLAIN}:
            _explain(bundle, remarks[0], reader)
        return reader.write(bundle)
    except Unfit as reason:
        return literal({_PLAIN: notices.as_text(notices.left_out("This output", reason))})


def _filter_one(bundle: Object, mime: str, markup: Markup, reader: Reader) -> str | None:
    """Keep one representation, turn it into HTML, or remove it and say why."""
    kind, value = TYPES.get(mime, Kind.UNKNOWN), bundle[mime]
    if kind is Kind.PASSIVE:
        return None
    what = "JavaScript output" if kind is Kind.SCRIPT else f"Output of type {one_line(mime, 80)}"
    is_chart = kind in (Kind.PLOTLY, Kind.VEGA)
    if kind in (Kind.SCRIPT, Kind.UNKNOWN) or (is_chart and not markup.isolate):
        del bundle[mime]
        return None if _BLANK.fullmatch(value) else notices.would_run(what)
    try:
        if is_chart:
            reader.inspect(value)
            page = charts.plotly(value, markup.hosts) if kind is Kind.PLOTLY else charts.vega(value, mime)
            html: bytes | None = markup.frames.around(page, charts.height(value))
            bundle.setdefault(_PLAIN, literal(f"[{kind.name.title()} chart]"))
        else:
            html = _as_html(kind, reader.text(value), markup, reader)
        if html is not None:
            del bundle[mime]
            if is_chart or _HTML not in bundle:
                bundle[_HTML] = reader.string(html)
    except Unfit as reason:
        bundle.pop(mime, None)
        return notices.left_out(what, reason)
    return None


def _as_html(kind: Kind, text: bytes, markup: Markup, reader: Reader) -> bytes | None:
    """None if the text can be shown as it is."""
    if kind is Kind.HTML:
        html = markup.html(text, reader)
        return None if html is text else html
    if kind is Kind.MARKDOWN:
        return None if is_plain_markdown(text) else markup.inert(text, reader, markdown=True)
    if is_plain_svg(text):
        return None
    # As a picture it runs nothing and fetches nothing, also in the front ends that would put it into the page.
    if b"http://www.w3.org/2000/svg" not in text:
        text = text.replace(b"<svg", b'<svg xmlns="http://www.w3.org/2000/svg"', 1)
    return b'<img src="data:image/svg+xml;base64,%b">' % base64.b64encode(text)


def _explain(bundle: Object, words: str, reader: Reader) -> None:
    plain = bundle.get(_PLAIN)
    kept = reader.text(plain) + b"\n" if plain and is_string(plain) and len(plain) < 1 << 16 else b""
    bundle[_PLAIN] = reader.string(kept + notices.as_text(words).encode())
    bundle[_HTML] = literal(notices.as_html(words))
