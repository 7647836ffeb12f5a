"""A gateway that runs as the kernel itself, for a client that starts a kernelspec's `argv` directly.

It behaves as a kernel's process does: SIGINT interrupts, SIGTERM ends it, and it exits when the kernel does.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jupyter_core.paths import jupyter_path, secure_write

from .. import settings
from ..control.requests import CHANNELS, GatewayConfig, StartRequest, expand_spec_env, spec_settings
from ..errors import SandboxError, SettingsError
from ..text import printable
from . import owner
from .gateway import Gateway
from .loop import Loop
from .wire import Json


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="sandbox_kernels.gateway", allow_abbrev=False)
    parser.add_argument("-f", "--f", dest="file", required=True, help="the connection file")
    parser.add_argument("--name", required=True, help="the kernelspec's name")
    parser.add_argument("--spec", default="", help="the kernelspec's folder, if the client fills it in")
    options, extra = parser.parse_known_args(argv)
    try:
        file = Path(options.file).absolute()
        return _serve(file, _request(_find_spec(options.spec, options.name), file, extra))
    except SandboxError as error:
        print(printable(str(error)), file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 3


def _serve(file: Path, request: StartRequest) -> int:
    is_ours = not file.exists()
    connection = {"transport": "tcp", "ip": "127.0.0.1", "signature_scheme": "hmac-sha256", "key": ""}
    connection |= {"key": os.urandom(16).hex()} if is_ours else _read_json(file, "connection file")
    loop = Loop()
    kernel_id = file.stem.removeprefix("kernel-")
    gateway = Gateway(
        loop, GatewayConfig(kernel_id, os.getppid(), connection, str(file) if is_ours else None)
    )
    problems: list[SandboxError] = []

    def started(result: object) -> None:
        if isinstance(result, SandboxError):
            problems.append(result)
            gateway.close(orphaned=True)

    try:
        if not all(connection.get(f"{name}_port") for name in CHANNELS):
            _write_ports(
                file, connection | {f"{name}_port": port for name, port in gateway.clients.ports.items()}
            )
        _obey_the_client(loop, gateway)
        gateway.start(request, started)
        loop.run()
    finally:
        gateway.release()
    if problems:
        raise problems[0]
    status = gateway.kernel.describe()["exit_status"] if gateway.kernel else 0
    return int(status if status >= 0 else 128 - status)


def _obey_the_client(loop: Loop, gateway: Gateway) -> None:
    close = partial(gateway.close, orphaned=True)
    gateway.on_kernel_end = gateway.on_shutdown_while_starting = close
    named = os.environ.get("JPY_PARENT_PID", "")
    # On Windows that variable holds a handle.
    for pid in {os.getppid(), int(named) if named.isdigit() and os.name == "posix" else 0} - {0, 1}:
        owner.watch_process(pid, partial(loop.post, close))

    def interrupt() -> None:
        gateway.signal("SIGINT")

    signal.set_wakeup_fd(loop.waker.fileno())
    signal.signal(signal.SIGINT, lambda number, frame: loop.post(interrupt))
    signal.signal(signal.SIGTERM, lambda number, frame: loop.post(close))


def _request(spec_folder: Path, file: Path, extra: Sequence[str]) -> StartRequest:
    spec = _read_json(spec_folder / "kernel.json", "kernelspec")
    folder = os.getcwd()
    resolved = settings.resolve(folder, spec=spec_settings(spec.get("metadata")), picker=True)
    return StartRequest(
        dataclasses.replace(resolved, warm=0),  # This gateway ends with its first kernel.
        folder,
        interrupt_mode=spec.get("interrupt_mode", "signal"),
        spec_env=expand_spec_env(spec.get("env") or {}, os.environ),
        session=os.environ.get("JPY_SESSION_NAME"),
        private=(str(file), str(spec_folder)),
        extra_arguments=tuple(extra),
    )


def _find_spec(folder: str, name: str) -> Path:
    if folder and folder != "{resource_dir}":
        return Path(folder).absolute()
    for place in jupyter_path("kernels"):
        if Path(place, name, "kernel.json").is_file():
            return Path(place, name).absolute()
    raise SettingsError(f"There is no kernelspec {name!r}. Make it with `sandbox-kernels install`.")


def _read_json(file: Path, what: str) -> Json:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read the {what} {file}: {error}") from None
    if not isinstance(content, dict):
        raise SettingsError(f"The {what} {file} must hold a JSON object.")
    return content


def _write_ports(file: Path, connection: Json) -> None:
    try:
        with secure_write(str(file)) as opened:
            opened.write(json.dumps(connection, indent=2))
    except OSError as error:
        raise SettingsError(f"Cannot write the connection file {file}: {error.strerror}.") from None
