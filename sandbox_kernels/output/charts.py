"""Pages that draw a Plotly or Vega chart, for a frame.

JupyterLab would draw these in its own page, where a chart's addresses are fetched with the user's cookies and a flaw
in the library runs as the user.
"""

from __future__ import annotations

import base64
import functools
import importlib.util
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from .document import Value

_PLOTLY_HOST = "cdn.plot.ly"
_PLOTLY_VERSION = b"3.0.1"
_VEGA_HOST = "cdn.jsdelivr.net"
_HEIGHT = re.compile(rb'"height": ?(\d{3,4})\b')

# Compressed, Plotly's library makes a notebook grow by less; in Base64, a chart needs no escaping.
_PAGE = b"""<div id=chart style="height:calc(100vh - 8px)"></div>%b<script type=module>
const unpack = async text => {
  const bytes = Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream(`deflate`))).text();
};
const spec = JSON.parse(await unpack(`%b`));
%b
</script>"""


def plotly(spec: Value, hosts: Sequence[str]) -> bytes:
    """With the library of the host's own plotly package, unless Plotly's site is allowed or there is none."""
    draw = b"Plotly.newPlot(`chart`, {...spec, config: {responsive: true, ...spec.config}});"
    version, library = _installed_plotly()
    if library and not any(host.endswith(_PLOTLY_HOST) for host in hosts):
        return _PAGE % (b"", _pack(spec), b"(0, eval)(await unpack(`%b`));%b" % (library, draw))
    return _PAGE % (_script(_PLOTLY_HOST, b"plotly-%b.min.js" % version), _pack(spec), draw)


def vega(spec: Value, mime: str) -> bytes:
    is_lite, version = "vegalite" in mime, int(re.findall(r"\.v(\d)", mime)[0])
    core = b"%d" % max(version, 5)
    packages = [b"vega@" + core, b"vega-lite@%d" % version, b"vega-embed@" + (b"7" if version > 5 else b"6")]
    scripts = b"".join(_script(_VEGA_HOST, b"npm/" + package) for package in packages)
    draw = b"vegaEmbed(`#chart`, spec, {mode: `%b`, actions: false});" % (
        b"vega-lite" if is_lite else b"vega"
    )
    return _PAGE % (scripts, _pack(spec), draw)


def height(spec: Value) -> int:
    """A chart's own height, if it states one near its end, with room for axes."""
    return min(max([460, *(int(each) + 60 for each in _HEIGHT.findall(spec[-(1 << 15) :]))]), 1200)


def _script(host: str, path: bytes) -> bytes:
    return b'<script src="https://%b/%b"></script>' % (host.encode(), path)


def _pack(data: Value, level: int = 1) -> bytes:
    return base64.b64encode(zlib.compress(data, level))


@functools.cache
def _installed_plotly() -> tuple[bytes, bytes]:
    """Its version and the packed library. The package is not imported."""
    package = importlib.util.find_spec("plotly")
    try:
        if package is None or package.origin is None:
            raise FileNotFoundError
        library = (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    except OSError:
        return _PLOTLY_VERSION, b""
    version = re.search(rb"plotly\.js v([\d.]+)", library[:200])
    return version[1] if version else _PLOTLY_VERSION, _pack(library, 6)
