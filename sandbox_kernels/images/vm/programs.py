"""Finding and running the host's programs that a microVM needs."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ...errors import SandboxStartError
from ...linux import host
from ...text import one_line

_OTHER_FOLDERS = ("/usr/sbin", "/sbin", "/usr/libexec", "/usr/lib", "/usr/lib/qemu")


def look_for(name: str) -> str | None:
    """Like every program that this package runs, it is never taken from PATH."""
    return host.find_program(name) or shutil.which(name, path=os.pathsep.join(_OTHER_FOLDERS))


def find(name: str, package: str) -> str:
    if found := look_for(name):
        return found
    raise SandboxStartError(f"A microVM needs the program {name}, which was not found. Install {package}.")


def run(*argv: str | Path, cwd: Path | str = "/", stdin: bytes = b"", fds: Sequence[int] = ()) -> bytes:
    """A program's output. Raises `SandboxStartError` with its last words if it fails."""
    env = {**os.environ, "LC_ALL": "C", "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
    done = subprocess.run(argv, cwd=cwd, input=stdin, capture_output=True, env=env, pass_fds=fds)
    if done.returncode:
        words = one_line(done.stderr[-400:].decode(errors="replace"), 400)
        raise SandboxStartError(f"{Path(argv[0]).name} ended with status {done.returncode}: {words}")
    return done.stdout
