"""Finding the Docker engine that the `docker` command would talk to, and connecting to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import docker
from docker.context import ContextAPI
from docker.context.config import get_current_context_name
from docker.utils import kwargs_from_env

from ...errors import SandboxStartError
from ...text import one_line

_SYSTEM_SOCKET = "/var/run/docker.sock"
_FIRST_ANSWER_SECONDS = 15
_ANSWER_SECONDS = 120


def locate() -> dict[str, str]:
    """The variables that lead to the engine, in a form that means the same to a later process."""
    if os.environ.get("DOCKER_HOST"):
        names = ("DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
        return {name: os.environ[name] for name in names if name in os.environ}
    if (context := os.environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default") != "default":
        return {"DOCKER_CONTEXT": context}
    if sys.platform == "win32":
        return {"DOCKER_HOST": "npipe:////./pipe/docker_engine"}
    rootless = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}", "docker.sock")
    desktop = [os.path.expanduser(f"~/.docker/{folder}/docker.sock") for folder in ("run", "desktop")]
    usable = (path for path in (_SYSTEM_SOCKET, rootless, *desktop) if os.access(path, os.W_OK))
    return {"DOCKER_HOST": "unix://" + next(usable, _SYSTEM_SOCKET)}


def connect(address: Mapping[str, str]) -> tuple[docker.APIClient, str]:
    """A client that has had an answer from the engine, and the engine's URL."""
    url = address.get("DOCKER_HOST", "")
    try:
        options = options_for(address)
        url = options["base_url"]
        api = docker.APIClient(**options, timeout=_FIRST_ANSWER_SECONDS, use_ssh_client=True)
    except SandboxStartError:
        raise
    except Exception as error:  # The SDK raises plain `Exception` for a damaged context.
        raise unavailable(url, error) from None
    api.timeout = _ANSWER_SECONDS
    return api, url


def options_for(address: Mapping[str, str]) -> dict[str, Any]:
    """The SDK's arguments, `base_url` among them."""
    if "DOCKER_HOST" in address:
        return dict(kwargs_from_env(dict(address)))
    name = address["DOCKER_CONTEXT"]
    if not (options := ContextAPI.kwargs_from_context(name)):
        raise SandboxStartError(
            f"There is no Docker context named `{one_line(name)}`. See `docker context ls`, then correct "
            "DOCKER_CONTEXT or run `docker context use NAME`."
        )
    return dict(options)


def unavailable(url: str, error: BaseException) -> SandboxStartError:
    """Word a failure to reach the engine, going by the system's error beneath the SDK's."""
    causes = list(_causes(error))
    where = f" at {one_line(url)}" if url else ""
    start = "Start Docker Desktop, or run `sudo systemctl start docker`"
    if any(isinstance(cause, PermissionError) for cause in causes):
        return SandboxStartError(
            f"This user may not use the Docker engine{where}. Use rootless Docker or Podman, or join the "
            "`docker` group (which is as powerful as root) and log in again."
        )
    if any(isinstance(cause, FileNotFoundError) for cause in causes):
        return SandboxStartError(
            f"There is no Docker engine{where}: it is stopped, or not installed. {start}; or point "
            "DOCKER_HOST at an engine."
        )
    if any(isinstance(cause, ConnectionError) for cause in causes):
        return SandboxStartError(f"The Docker engine{where} is not running. {start}.")
    if any(isinstance(cause, TimeoutError) for cause in causes):
        return SandboxStartError(f"The Docker engine{where} does not answer. Resume it or restart it.")
    return SandboxStartError(f"Cannot use the Docker engine{where}: {one_line(str(causes[-1]))}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
