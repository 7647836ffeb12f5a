"""How the agent of a restored machine finds its new host. `guest.vm.wire` describes the exchange."""

from __future__ import annotations

import os

_VARIABLE = "SANDBOX_RENEWALS_FD"
_TOKEN_SIZE = 16


def take_pipe() -> int | None:
    """It becomes readable in a restored machine. None where there are no snapshots. No child learns of it."""
    if _VARIABLE not in os.environ:
        return None
    pipe = int(os.environ.pop(_VARIABLE))
    os.set_inheritable(pipe, False)
    return pipe


def await_token(pipe: int, reading: int, writing: int) -> bytes:
    """Clear the link of the old session, in both directions. Raises `EOFError` if it closes."""
    marker = os.read(pipe, 256)
    for descriptor in (reading, writing):
        os.set_blocking(descriptor, True)
    os.write(writing, marker)
    seen = b""
    while seen[: len(marker)] != marker or len(seen) < len(marker) + _TOKEN_SIZE:
        if not (more := os.read(reading, 1)):  # Not a byte of the hello may be taken.
            raise EOFError
        seen = (seen + more)[-len(marker) - _TOKEN_SIZE :]
    for descriptor in (reading, writing):
        os.set_blocking(descriptor, False)
    return seen[len(marker) :]
