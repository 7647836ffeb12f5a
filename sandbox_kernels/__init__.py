"""Jupyter kernels in a resource-limited sandbox, with each cell screened before it runs.

Only the names in `__all__` are public. They load on first use, because every gateway imports this package.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client.api.blocking import Sandbox
    from .client.api.sandbox import AsyncSandbox
    from .errors import SandboxError, SandboxStartError, SettingsError
    from .policy import RestrictedModule, SecurityIssueSeverity, SecurityPattern, SecurityPolicy
    from .provisioner import SandboxProvisioner

__all__ = [
    "AsyncSandbox",
    "RestrictedModule",
    "Sandbox",
    "SandboxError",
    "SandboxProvisioner",
    "SandboxStartError",
    "SecurityIssueSeverity",
    "SecurityPattern",
    "SecurityPolicy",
    "SettingsError",
]

_HOMES = {
    "AsyncSandbox": "client.api.sandbox",
    "RestrictedModule": "policy",
    "Sandbox": "client.api.blocking",
    "SandboxError": "errors",
    "SandboxProvisioner": "provisioner",
    "SandboxStartError": "errors",
    "SecurityIssueSeverity": "policy",
    "SecurityPattern": "policy",
    "SecurityPolicy": "policy",
    "SettingsError": "errors",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
