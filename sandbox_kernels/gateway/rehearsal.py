"""Work that a first start or cell would otherwise wait for, done while nobody is waiting."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence

from ..errors import SandboxError
from ..policy import Screen, SecurityPolicy

_LATE_IMPORTS = (
    *("..gateway.provisioned", "..backends.bubblewrap", "..backends.template_view", "..output.messages"),
    "psutil",
)


def try_screen(policies: Sequence[SecurityPolicy]) -> None:
    """Load the screen's parsers. The screen that is used for it is thrown away."""
    Screen(policies, language="python", workspace="/").check("import os\nprint(os.sep)")


def import_everything() -> None:
    """For a template of gateways."""
    from ..linux import host, seccomp

    for name in _LATE_IMPORTS:
        importlib.import_module(name, __package__)
    try_screen([SecurityPolicy.load("standard")])
    with contextlib.suppress(SandboxError):  # A start that needs them reports it.
        host.find_bwrap()
        seccomp.compile_filter(seccomp.RULES)
