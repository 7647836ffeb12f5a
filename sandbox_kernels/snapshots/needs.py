"""What a sandbox must be for a snapshot to hold all of it."""

from __future__ import annotations

from ..errors import SandboxError
from ..settings import Settings

_BACKENDS = ("qemu", "firecracker")
"""Those that are a `Restorer`. They are named here so that asking imports none of them."""


def lacking(settings: Settings) -> list[str]:
    """In words for people. Empty if it can have snapshots."""
    needs = {
        f"a microVM (`backend` = {' or '.join(_BACKENDS)})": settings.backend in _BACKENDS,
        "an `image`": settings.image is not None or settings.backend == "firecracker",  # It has a default.
        "a `workspace_mode` of copy, discard or empty": settings.workspace_mode not in ("rw", "ro"),
        "no `mounts`": not settings.mounts,
    }
    return [need for need, is_met in needs.items() if not is_met]


def require(settings: Settings) -> None:
    if missing := lacking(settings):
        raise SandboxError(
            f"Snapshots, forks and rollbacks need {', and '.join(missing)}. Your variables are intact."
        )
