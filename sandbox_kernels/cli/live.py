"""The `ps` and `kill` commands."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import click

from .. import control
from ..errors import SandboxError, SettingsError
from ..settings import format_limit
from ..text import one_line
from . import display
from .options import json_option

_STATUS_TIMEOUT = 5
_KILL_TIMEOUT = 60
_FIELDS = (
    *("id", "kernel_id", "pid", "state", "started", "backend", "isolation", "image"),
    *("workspace", "session", "policy", "limits", "usage"),
)
"""Those of a gateway's status that `ps --json` promises."""


@click.command()
@json_option
def ps(as_json: bool) -> None:
    """List your live sandboxes and what they use."""
    control.reap_leftovers()
    sandboxes = asyncio.run(_statuses())
    if as_json:
        rows = [{name: status.get(name) for name in _FIELDS} for status in sandboxes]
        display.print_json({"version": 1, "sandboxes": rows})
    elif sandboxes:
        headings = (
            "id",
            "state",
            "backend",
            "age",
            "memory",
            "cpu time",
            "pids",
            "scratch",
            "notebook or folder",
        )
        display.print_table(headings, map(_row, sandboxes), numbers=headings[3:-1])
    else:
        click.echo("No sandboxes are running.")


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
def kill(ids: tuple[str, ...]) -> None:
    """End sandboxes at once. Their variables are lost.

    ID is an id that `ps` shows, or Jupyter's id of the kernel, or the start of either.
    """
    asyncio.run(_kill(ids))


async def _statuses() -> list[dict[str, Any]]:
    found = await asyncio.gather(*map(_status, control.live_gateways()))
    return sorted(filter(None, found), key=lambda status: status.get("started") or 0)


async def _status(gateway: control.ControlClient) -> dict[str, Any] | None:
    try:
        status: dict[str, Any] = await asyncio.wait_for(gateway.call("status"), _STATUS_TIMEOUT)
    except control.GatewayGone:
        return None
    except (TimeoutError, SandboxError):
        return {"id": gateway.id, "state": "no answer"}
    return status


def _row(status: dict[str, Any]) -> tuple[str, ...]:
    usage, limits = status.get("usage") or {}, status.get("limits") or {}

    def used(measure: str, limit: str) -> str:
        amount = display.UNKNOWN if usage.get(measure) is None else format_limit(limit, usage[measure])
        return f"{amount}/{format_limit(limit, limits[limit]['value'])}" if limits.get(limit) else amount

    return (
        status["id"],
        status.get("state") or display.UNKNOWN,
        status.get("backend") or display.UNKNOWN,
        display.duration(time.time() - status["started"] if status.get("started") else None),
        used("memory", "memory"),
        display.duration(usage.get("cpu_seconds")),
        used("pids", "pids"),
        used("scratch", "disk"),
        status.get("session") or status.get("workspace") or display.UNKNOWN,
    )


async def _kill(ids: tuple[str, ...]) -> None:
    """A wrong id kills nothing."""
    statuses = await _statuses()
    wanted = {_match(given, statuses) for given in ids}
    for gateway in control.live_gateways():
        if gateway.id in wanted:
            try:
                await asyncio.wait_for(gateway.call("kill"), _KILL_TIMEOUT)
            except control.GatewayGone:
                pass  # A sandbox does not outlive its gateway.
            except TimeoutError:
                raise SandboxError(
                    f"The gateway of {gateway.id} did not answer in {_KILL_TIMEOUT} s."
                ) from None
            click.echo(f"Killed {gateway.id}.")


def _match(given: str, statuses: list[dict[str, Any]]) -> str:
    matches: list[str] = [
        status["id"]
        for status in statuses
        if given and any((status.get(key) or "").startswith(given) for key in ("id", "kernel_id"))
    ]
    if not matches:
        raise SettingsError(
            f"No live sandbox has the id `{one_line(given)}`. `sandbox-kernels ps` lists them."
        )
    if len(matches) > 1:
        raise SettingsError(f"`{given}` could be {' or '.join(matches)}. Give more of the id.")
    return matches[0]
