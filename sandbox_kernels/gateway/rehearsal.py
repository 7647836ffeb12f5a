"""Work that a first start or cell would otherwise wait for, done while nobody is waiting."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence

from ..errors import SandboxError
from ..policy import Screen, SecurityPolicy
from .sandbox import Sandbox
from .wire import Message

_LATE_IMPORTS = (
    *("..gateway.provisioned", "..backends.bubblewrap", "..backends.template_view", "..output.messages"),
    "psutil",
)


def try_screen(policies: Sequence[SecurityPolicy]) -> None:
    """Load the screen's parsers. The screen that is used for it is thrown away."""
    Screen(policies, language="python", workspace="/").check("import os\nprint(os.sep)")


def try_kernel(sandbox: Sandbox) -> None:
    """A spare ipykernel's first request takes longest."""
    if sandbox.request.settings.command is None:
        _run_silently(sandbox, "pass")


def tell_session(sandbox: Sandbox, name: str) -> None:
    """Set in a spare what ipykernel takes from JPY_SESSION_NAME as it starts."""
    _run_silently(sandbox, f"__session__ = __import__('os').environ['JPY_SESSION_NAME'] = {name!a}")


def _run_silently(sandbox: Sandbox, code: str) -> None:
    content = {
        "code": code,
        "silent": True,
        "store_history": False,
        "allow_stdin": False,
        "stop_on_error": False,
    }
    sandbox.send("shell", Message.create("execute_request", content))


def import_everything() -> None:
    """For a template of gateways."""
    from ..linux import host, seccomp

    for name in _LATE_IMPORTS:
        importlib.import_module(name, __package__)
    try_screen([SecurityPolicy.load("standard")])
    with contextlib.suppress(SandboxError):  # A start that needs them reports it.
        host.find_bwrap()
        seccomp.compile_filter(seccomp.RULES)
