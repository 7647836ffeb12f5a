"""The kernel's command, where it runs in the host's environment."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping

from ..errors import SettingsError
from ..text import one_line
from .environment import Finder, split_path
from .paths import nearest
from .rules import Share

DEFAULT_COMMAND = ("python", "-m", "ipykernel_launcher", "-f", "{connection_file}")

_OWN_PYTHON = ("python", "python3", "python{}.{}".format(*sys.version_info))  # As jupyter_client has it.


def resolve_command(
    command: tuple[str, ...], finder: Finder, workspace: str, mounts: list[Share], env: Mapping[str, str]
) -> tuple[str, ...]:
    """The command with its program found. `finder` learns of all that it names, and of `env`'s imports."""
    program, *arguments = command
    if program in _OWN_PYTHON:
        program = "python"
    elif not nearest(program, [share.target for share in mounts if share.target != share.source]):
        program = _find(program, workspace, env)
        if not finder.add_program(program):
            real = one_line(os.path.realpath(finder.found.refused[-1]))
            raise SettingsError(
                f"`command` starts {one_line(program)}, which a sandboxed cell could have pointed at {real}. "
                "If you do mean that, give its environment's real path in `command`."
            )
    for argument in filter(os.path.isfile, filter(os.path.isabs, arguments)):
        if os.path.basename(os.path.dirname(argument)) == "bin":  # Behind a wrapper such as `env`.
            finder.add_program(os.path.normpath(argument))
        else:
            finder.add_extras([argument])
    finder.add_extras(split_path(env.get("PYTHONPATH", "")))
    return (program, *arguments)


def _find(program: str, workspace: str, env: Mapping[str, str]) -> str:
    path = os.path.normpath(os.path.join(workspace, program)) if "/" in program else program
    folders = [*split_path(env.get("PATH", os.environ.get("PATH", ""))), os.path.dirname(sys.executable)]
    found = shutil.which(path, path=os.pathsep.join(folders))
    if found is None:
        raise SettingsError(
            f"`command` starts {one_line(program)}, but there is no such program. Install it, or give its "
            "full path."
        )
    return found
