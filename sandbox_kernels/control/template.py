"""The owner's template of gateways, which has only done their imports. Linux only."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

from .. import locations
from ..linux.forks import Fork, ForkServer, is_possible

_NEEDED_TO_START = re.compile("PYTHON[A-Z0-9]+|PYTHON_(GIL|JIT)|LD_LIBRARY_PATH|HOME|LANG|LC_(ALL|CTYPE)")
"""Whole names: LANGCHAIN_API_KEY and HOMEBREW_GITHUB_API_TOKEN begin like two of them."""

_lock = threading.Lock()
_servers: dict[str, ForkServer] = {}
"""At most one, under what it was started from."""


def fork(argv: Sequence[str], env: Mapping[str, str], stderr: int | IO[Any] | None) -> Fork | None:
    """A gateway that has yet to be told `env`: the template holds no more of it than Python needs."""
    if not is_possible() or stderr in (subprocess.PIPE, subprocess.DEVNULL):
        return None
    errors = 2 if stderr is None else stderr if isinstance(stderr, int) else stderr.fileno()
    needed = {name: value for name, value in env.items() if _NEEDED_TO_START.fullmatch(name)}
    origin = repr((os.getpid(), os.geteuid(), sorted(needed.items()), locations.package_stamps()))
    with _lock:
        if origin in _servers:
            with contextlib.suppress(OSError):  # It has expired.
                return _servers[origin].fork(errors)
        _close()
        _servers[origin] = ForkServer([*argv, "--template"], needed)
        return _servers[origin].fork(errors)


def close() -> None:
    with _lock:
        _close()


def _close() -> None:
    while _servers:
        _servers.popitem()[1].close()
