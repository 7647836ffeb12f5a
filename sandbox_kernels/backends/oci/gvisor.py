"""The system call filter under gVisor, which ignores a container's seccomp profile.

Without one, a guest could leave a setuid program in the workspace. So the first process loads the filter.
"""

from __future__ import annotations

import base64
import sys

from ...errors import SandboxStartError

_LOAD_FILTER = """\
import base64, struct, sys
try:
    import ctypes
except ImportError:
    sys.exit("Under gVisor, the image's Python needs its ctypes module.")
program = base64.b64decode({program!r})
code = ctypes.create_string_buffer(program)
header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
if prctl(NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) or prctl(SET_SECCOMP, word(FILTER), header):
    sys.exit("gVisor refused the sandbox's system call filter.")
"""


def prelude() -> str:
    """Python to run before the agent."""
    if sys.platform != "linux":
        raise SandboxStartError("gVisor needs a Linux host. Leave out the `runtime` setting.")
    from ...linux.seccomp import RULES, compile_filter

    return _LOAD_FILTER.format(program=base64.b64encode(compile_filter(RULES)).decode())
