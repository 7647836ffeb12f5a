"""A registry on an engine's own loopback, with one small image. It can stall a download half-way."""

import contextlib
import hashlib
import http.server
import io
import json
import os
import platform
import select
import tarfile
import threading

from .feed import serving

_TYPES = "application/vnd.docker"


def _digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _layer():
    member, archive = tarfile.TarInfo("noise"), io.BytesIO()
    member.size = 4 << 20
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(os.urandom(member.size)))
    return archive.getvalue()


def _contents():
    """What is served, by the end of its path, and the layer."""
    layer = _layer()
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    rootfs = {"type": "layers", "diff_ids": [_digest(layer)]}
    config = json.dumps(
        {"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}
    ).encode()

    def link(kind, data):
        return {"mediaType": f"{_TYPES}.{kind}", "size": len(data), "digest": _digest(data)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPES}.distribution.manifest.v2+json",
        "config": link("container.image.v1+json", config),
        "layers": [link("image.rootfs.diff.tar.gzip", layer)],
    }
    manifest = json.dumps(manifest).encode()
    found = {_digest(data): data for data in (layer, config, manifest)}
    return found | {"latest": manifest, "": b"{}"}, layer


class Registry(contextlib.ExitStack):
    def __init__(self, engine, *, stalls=False):
        super().__init__()
        self.stalled, self.abandoned = threading.Event(), threading.Event()
        contents, layer = _contents()
        registry = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle(self):
                with contextlib.suppress(OSError):
                    if self.rfile.peek(1)[:1] == b"\x16":  # Engines try TLS first.
                        self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
                    else:
                        super().handle()

            def do_HEAD(self):
                data = contents.get(self.path.rpartition("/")[2])
                if data is None:
                    data = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
                    self.send_response(404)
                    self.send_header("Content-Type", "application/json")
                else:
                    self.send_response(200)
                    self.send_header("Content-Type", f"{_TYPES}.distribution.manifest.v2+json")
                    self.send_header("Docker-Content-Digest", _digest(data))
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                return data

            def do_GET(self):
                data = self.do_HEAD()
                if data is not layer or not stalls:
                    self.wfile.write(data)
                    return
                self.wfile.write(data[: len(data) // 2])
                registry.stalled.set()
                with contextlib.suppress(OSError):
                    self.trickle(data[len(data) // 2 :])
                registry.abandoned.set()

            def trickle(self, rest):
                """Until the engine hangs up. Docker closes a cancelled download only when more of it comes."""
                for byte in rest:
                    if select.select([self.connection], [], [], 0.2)[0]:
                        return
                    self.wfile.write(bytes([byte]))

            def log_message(self, *_):
                pass

        self.image = self.enter_context(serving(engine.listen(), Handler)) + "/test/noise"
