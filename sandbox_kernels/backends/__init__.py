"""Where kernels run. A backend is a module here with a `BACKEND`, and an entry in `BACKEND_NAMES`."""

from __future__ import annotations

import contextlib
import importlib
import sys

from ..settings import Settings
from .base import Backend


def load(name: str) -> Backend:
    """Import a backend only when it is used, since some bring a large SDK."""
    backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend


def choose(settings: Settings) -> Backend:
    """The backend that the settings ask for. `auto` never swaps the user's packages for an image's."""
    if settings.backend != "auto":
        return load(settings.backend)
    if sys.platform == "linux" and settings.image is None:
        return load("bubblewrap")
    from ..images import oci

    with contextlib.closing(oci.connect()) as engine:
        return load(engine.name)
