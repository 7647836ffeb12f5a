"""An HTTP proxy that lets a build in a private engine reach this machine's package registries."""

import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


@contextlib.contextmanager
def serving(listener, handler):
    """Answer on a socket that is listening already. Gives its address as `host:port`."""
    with socketserver.ThreadingTCPServer(None, handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket, server.daemon_threads = listener, True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield "{}:{}".format(*listener.getsockname())
        finally:
            server.shutdown()


class Proxy(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        with contextlib.suppress(OSError, ValueError):
            method, target, _ = self.rfile.readline().decode().split()
            headers = list(iter(lambda: self.rfile.readline().strip(), b""))
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            with socket.create_connection((url.hostname, url.port or 80), timeout=120) as server:
                if method == "CONNECT":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    kept = [line for line in headers if b"connection:" not in line.lower()]
                    first = f"{method} {target.split(url.netloc, 1)[1]} HTTP/1.1".encode()
                    server.sendall(b"\r\n".join([first, *kept, b"Connection: close", b"", b""]))
                carry(self.request, server)


def carry(one, another):
    """Copy both ways, until either ends."""
    other = {one: another, another: one}
    while True:
        for ready in select.select(list(other), [], [])[0]:
            if not (data := ready.recv(1 << 16)):
                return
            other[ready].sendall(data)


@contextlib.contextmanager
def build_arguments(engine):
    """What a build on the engine's own network (`--network host`) needs in order to install packages."""
    with serving(engine.listen(), Proxy) as address:
        yield dict.fromkeys(("http_proxy", "https_proxy"), f"http://{address}")
