"""Noticing that the gateway's owner has gone, however it went."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
from collections.abc import Callable


def watch_pipe(descriptor: int, gone: Callable[[], None]) -> None:
    """Call `gone`, on another thread, when the other end of the pipe closes."""

    def wait() -> None:
        with contextlib.suppress(OSError):
            while os.read(descriptor, 4096):
                pass
        gone()

    threading.Thread(target=wait, name="owner's pipe", daemon=True).start()


def watch_process(pid: int, gone: Callable[[], None]) -> None:
    """Call `gone`, on another thread, when the process ends. A pipe is not enough: its forks hold that too."""

    def wait() -> None:
        if not _wait_by_descriptor(pid):
            import psutil

            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).wait()
        gone()

    threading.Thread(target=wait, name="owner", daemon=True).start()


def _wait_by_descriptor(pid: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.pidfd_open(pid)
    except (OSError, AttributeError):
        return False
    select.select([descriptor], [], [])
    return True
