"""Plain TCP ports. Each connection goes to the proxy's port, after a line that says where it is meant for.

One thread serves them all, since threads count against `pids`.
"""

from __future__ import annotations

import asyncio
import socket
import threading
from functools import partial

_CHUNK = 1 << 16


def start(sites: dict[socket.socket, str], proxy: tuple[str, int]) -> None:
    threading.Thread(target=lambda: asyncio.run(_serve(sites, proxy)), daemon=True).start()


async def _serve(sites: dict[socket.socket, str], proxy: tuple[str, int]) -> None:
    servers = [
        await asyncio.start_server(partial(_forward, site, proxy), sock=listener)
        for listener, site in sites.items()
    ]
    await asyncio.gather(*(server.serve_forever() for server in servers))


async def _forward(
    site: str, proxy: tuple[str, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    writers = [writer]
    try:
        far_reader, far_writer = await asyncio.open_connection(*proxy)
        writers.append(far_writer)
        far_writer.write(f"FORWARD {site} HTTP/1.1\r\nHost: {site}\r\n\r\n".encode())
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
    except OSError:
        pass
    finally:
        for each in writers:
            each.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(_CHUNK):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
