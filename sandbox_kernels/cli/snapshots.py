"""The `snapshots` command."""

from __future__ import annotations

import dataclasses

import click

from ..client.api.snapshot import Snapshot, listing
from ..errors import SettingsError
from ..text import one_line
from . import display
from .options import json_option


@click.command()
@click.option("--remove", metavar="ID", multiple=True, help="Delete this snapshot instead.")
@json_option
def snapshots(remove: tuple[str, ...], as_json: bool) -> None:
    """List your saved sandboxes, or remove some."""
    found = {each.id: each for each in listing()}
    if unknown := [id for id in remove if id not in found]:
        raise SettingsError(f"No snapshot has the id `{one_line(unknown[0])}`. Nothing was removed.")
    for id in dict.fromkeys(remove):
        found.pop(id).remove()
    if as_json:
        rows = [
            dataclasses.asdict(each) | {"created": each.created and each.created.isoformat()}
            for each in found.values()
        ]
        display.print_json({"version": 1, "snapshots": rows})
    elif remove:
        click.echo(f"Removed {', '.join(dict.fromkeys(remove))}.")
    elif found:
        display.print_table(
            ("id", "taken", "size", "after", "image"), map(_row, found.values()), numbers=["size"]
        )
    else:
        click.echo("There are no snapshots.")


def _row(snapshot: Snapshot) -> tuple[str, ...]:
    return (
        snapshot.id,
        f"{snapshot.created.astimezone():%Y-%m-%d %H:%M}" if snapshot.created else display.UNKNOWN,
        display.size(snapshot.size),
        snapshot.previous or display.UNKNOWN,
        snapshot.image or snapshot.problem or display.UNKNOWN,
    )
