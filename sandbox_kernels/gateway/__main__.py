"""The gateway's process. With arguments it is a kernelspec's `argv`; without, a provisioner's child."""

from __future__ import annotations

import json
import logging
import os
import sys


def main() -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[sandbox] %(message)s"))
    logging.getLogger("sandbox_kernels").addHandler(handler)
    logging.getLogger("sandbox_kernels").setLevel(logging.INFO)
    if sys.argv[1:]:
        from . import direct

        return direct.main(sys.argv[1:])

    from ..control.requests import GatewayConfig
    from . import provisioned

    line = sys.stdin.buffer.readline()
    if not line:  # The provisioner has died already.
        return 1
    announcement = os.dup(1)
    os.dup2(2, 1)
    return provisioned.main(GatewayConfig(**json.loads(line)), (0, announcement))


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # Threads may still be waiting for the owner, and everything is cleared up.
