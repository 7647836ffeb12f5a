"""What the host and the guest's init say to each other.

The host puts `Orders` in the initramfs. Init dials the host twice, and opens each connection with the token
and the connection's purpose. It hands the link to the agent, and keeps the pulse: there it sends a `REPORT`
every `BEAT` seconds, which the host answers with its `CLOCK`, and a last one when the agent has ended.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

UP = b"sandbox-kernels: the guest is up"
"""What `init.sh` writes to the console before it does anything else."""

TOKEN_SIZE = 32
PULSE = b"P"
LINK = b"L"

BEAT = 1.0
REPORT = struct.Struct("!?hII")
"""Whether the agent has ended, its status, out-of-memory kills, and refused forks."""
CLOCK = struct.Struct("!d")


class Orders(NamedTuple):
    port: int
    token: str
    """Hexadecimal."""
    code: str
    """The agent's first lines, for `python -c`."""
    env: dict[str, str]
    uid: int
    gid: int
    user: str
    home: str
    mounts: list[tuple[str, str, str]]
    """Each is a kind, a target and a source. The kinds: `scratch`; `link`; `ro` and `rw`, from a share."""
    cgroup: dict[str, str]
    """What to write to the files of the agent's cgroup."""
    seccomp: str
    """The agent's filter, in hexadecimal."""
    hosts: str = ""
    """The text of an image's /etc/hosts. The host's environment comes with its own."""
