"""HTML with script, shown in a frame that has no origin and no network.

There are two frames, one inside the other. A Content Security Policy does not keep a document from navigating
itself to any address, with whatever data it likes; the policy of the document around it does. The outer frame holds
nothing but that policy, which the inner one inherits.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from . import notices
from .document import Unfit

_LARGEST = 10 << 20
_USUAL_HEIGHT = 420
_HEIGHT = re.compile(rb"""(?<![\w-])height["']?\s?[:=]\s?["']?(\d{3,4})(?![\d%])""")
_VISIBLE = re.compile(
    rb"<(?:div|body|canvas|svg|iframe|img|table|button|p|form|object|embed)\b", re.IGNORECASE
)
_OPENING = re.compile(rb'<div style="height:(\d{1,4})px')
_ESCAPES = ((b"&", b"&amp;amp;"), (b'"', b"&amp;quot;"), (b"'", b"&#39;"))
_STRAY = re.compile(rb"""["']|&(?!amp;amp;|amp;quot;|#39;)""")
_CLOSING = b""""></iframe>'></iframe></div>"""

# A help, not a guard: it tells the user which host the policy has refused.
_PRELUDE = """<!doctype html><style>body{margin:4px;font:13px sans-serif}</style><script>(() => {
const seen = new Set();
addEventListener("securitypolicyviolation", event => {
  const host = (/^https?:..([a-z0-9.:-]+)/.exec(event.blockedURI) || [])[1];
  if (!host || seen.has(host) || seen.add(host).size > 5) return;
  document.documentElement.insertAdjacentHTML("afterbegin", NOTICE.replaceAll("HOST", host));
});
})()</script>""".replace("NOTICE", json.dumps(notices.as_html(notices.needs_host("HOST"))))


class Frames:
    def __init__(self, hosts: Sequence[str]) -> None:
        sources = " ".join(host if "://" in host else f"https://{host} http://{host}" for host in hosts)
        self._policy = (
            f"default-src data: blob: {sources} 'unsafe-inline' 'unsafe-eval'; frame-src {sources}; "
            "object-src; form-action; base-uri"
        )

    def around(self, markup: bytes, height: int | None = None) -> bytes:
        """Raises `Unfit`."""
        if len(markup) + sum(markup.count(old) * len(new) for old, new in _ESCAPES) > _LARGEST:
            raise Unfit("it is too large for a frame")
        opening = self._opening(height or _guess_height(markup))
        return b"".join((opening, _escape(_PRELUDE.encode()), _escape(markup), _CLOSING))

    def is_frame(self, markup: bytes) -> bool:
        """An output widget sends back what it was given, which must not gain a frame each time."""
        match = _OPENING.match(markup)
        opening = self._opening(int(match[1])) if match else None
        if opening is None or not markup.startswith(opening) or not markup.endswith(_CLOSING):
            return False
        return not _STRAY.search(markup, len(opening), len(markup) - len(_CLOSING))

    def _opening(self, height: int) -> bytes:
        frame = (
            '<iframe title="Isolated output" sandbox="allow-scripts" referrerpolicy="no-referrer" '
            'style="display:block;width:100%;height:100%;border:0;background:white" srcdoc='
        )
        outer = (
            f'<!doctype html><meta http-equiv="Content-Security-Policy" content="{self._policy}">'
            f'<style>html,body{{height:100%;margin:0}}</style>{frame}"'
        ).replace("'", "&#39;")
        holder = (
            f'<div style="height:{height}px;width:100%;padding-bottom:10px;resize:vertical;overflow:hidden">'
        )
        return f"{holder}{frame}'{outer}".encode()


def _escape(markup: bytes) -> bytes:
    """For an attribute in double quotes, in a document that stands in an attribute in single quotes."""
    for old, new in _ESCAPES:
        markup = markup.replace(old, new)
    return markup


def _guess_height(markup: bytes) -> int:
    """A frame with no origin cannot be measured from outside. The user can drag its corner."""
    ends = markup if len(markup) < 1 << 17 else markup[: 1 << 12] + markup[-(1 << 14) :]
    if not _VISIBLE.search(ends):
        return 60
    stated = [int(height) for height in _HEIGHT.findall(ends)]
    return min(max([_USUAL_HEIGHT, *(height + 30 for height in stated)]), 1200)
