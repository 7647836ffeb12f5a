"""A quick look at a lock file, since every start looks at every gateway's."""

from __future__ import annotations

import fcntl
import os


def is_held(path: str) -> bool:
    """False also when that cannot be told."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
