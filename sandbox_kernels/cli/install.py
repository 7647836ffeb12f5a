"""The `install` command."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from jupyter_client.kernelspec import KernelSpec
from jupyter_core.paths import jupyter_data_dir

from .. import backends, settings
from ..client import files, kernelspecs
from ..errors import SettingsError
from ..text import one_line
from .options import WithSettings, parse_flags


@click.command(cls=WithSettings)
@click.argument("name")
@click.option("--user", is_flag=True, help="Install for this user. This is the default.")
@click.option("--sys-prefix", is_flag=True, help="Install into this Python environment.")
@click.option("--prefix", metavar="DIR", help="Install under DIR/share/jupyter/kernels.")
@click.option("--from", "base", metavar="KERNELSPEC", help="Wrap this kernel, given by name or by folder.")
@click.option("--display-name", metavar="TEXT", help="The name in Jupyter's kernel picker.")
def install(
    name: str,
    user: bool,
    sys_prefix: bool,
    prefix: str | None,
    base: str | None,
    display_name: str | None,
    flags: dict[str, object],
) -> None:
    """Add a sandboxed kernel to Jupyter, with these settings."""
    if user + sys_prefix + (prefix is not None) > 1:
        raise click.UsageError("Give only one of --user, --sys-prefix and --prefix.")
    name = name.lower()
    folder = _destination(name, sys.prefix if sys_prefix else prefix)
    source = _starting_point(name, base)
    spec = kernelspecs.load(source)
    spec.argv = kernelspecs.gateway_argv(name)
    if display_name:
        spec.display_name = display_name
    elif name != spec.name:  # Two entries of one name could not be told apart in the picker.
        spec.display_name = f"{spec.display_name.removesuffix(' (sandbox)')} (sandbox: {name})"
    config = kernelspecs.config_of(spec)
    _add_flags(config, flags)
    _prepare(settings.resolve(os.getcwd(), spec=config))
    _write(spec, Path(source), folder)
    click.echo(f"Installed {name} in {one_line(str(folder), 1000)}")
    _warn_if_out_of_sight(name, folder)


def _destination(name: str, prefix: str | None) -> Path:
    if not re.fullmatch(r"[a-z0-9_][a-z0-9._-]{0,99}", name):
        raise SettingsError(
            f"`{one_line(name)}` cannot name a kernelspec. Use ASCII letters, digits and . _ - "
            "here, and --display-name for the name in the picker."
        )
    data = Path(jupyter_data_dir()) if prefix is None else Path(prefix).expanduser() / "share" / "jupyter"
    folder = (data / "kernels").resolve() / name
    if os.path.lexists(folder / "kernel.json") and not _is_ours(folder / "kernel.json"):
        raise SettingsError(
            f"{folder} holds a kernelspec that is not sandboxed, and it would be lost. "
            f"Choose another name, or first run `jupyter kernelspec remove {name}`."
        )
    return folder


def _is_ours(file: Path) -> bool:
    """Also true of one that was spoilt by hand, which installing again should mend."""
    try:
        text = file.read_text(errors="replace")
    except OSError:
        return False
    return kernelspecs.PROVISIONER in text or kernelspecs.GATEWAY in text


def _starting_point(name: str, base: str | None) -> str:
    if base is not None:
        return kernelspecs.locate(base)
    shipped = kernelspecs.shipped()
    return shipped.get(name, shipped[kernelspecs.DEFAULT])


def _add_flags(config: dict[str, Any], flags: Mapping[str, object]) -> None:
    """Paths become absolute, limits stay as they were typed, and lists add to those of the starting point."""
    inherited = settings.parse(config, os.getcwd(), "the kernelspec")
    for name, value in parse_flags(flags).items():
        if name in settings.LIMIT_NAMES:
            config[name] = flags[name]
        elif name == "env":
            config[name] = dict(inherited.get(name, ()) + value)
        elif settings.DECLARED[name].many:
            earlier = config.get(name) or []
            items = [dataclasses.asdict(item) if name == "mounts" else item for item in value]
            config[name] = (earlier if isinstance(earlier, list) else [earlier]) + items
        else:
            config[name] = value


def _prepare(chosen: settings.Settings) -> None:
    """Check that there is something to run, and fetch its image so that the first start does not have to."""
    program = chosen.command[0] if chosen.command and chosen.image is None else "python"
    backend = backends.choose(chosen)
    if backend.runs_host_environment and program != "python" and not shutil.which(program):
        raise SettingsError(f"The kernel's program, {program}, is not installed or cannot be run.")
    for notice in chosen.notices:
        click.echo(f"Note: {notice}", err=True)
    if fetch := getattr(backend, "fetch", None):
        fetch(chosen.image, lambda news: click.echo(one_line(news), err=True))


def _write(spec: KernelSpec, source: Path, folder: Path) -> None:
    """Jupyter sees the kernelspec only once it is whole, because kernel.json comes last."""
    try:
        logos = {logo.name: logo.read_bytes() for logo in source.glob("logo-*.*")}
        for name, picture in logos.items():
            files.write(folder / name, picture)
        files.write(folder / "kernel.json", (json.dumps(spec.to_dict(), indent=2) + "\n").encode())
        for logo in folder.glob("logo-*.*"):
            if logo.name not in logos:
                logo.unlink()
    except OSError as error:
        raise SettingsError(
            f"Cannot write the kernelspec to {folder}: {error.strerror}. Try --user or --prefix."
        ) from None


def _warn_if_out_of_sight(name: str, folder: Path) -> None:
    found = kernelspecs.installed().get(name)
    if found is None:
        click.echo(f"Note: Jupyter will find it only with {folder.parents[1]} in JUPYTER_PATH.", err=True)
    elif not folder.samefile(found):
        click.echo(f"Warning: Jupyter finds another {name} first, in {found}. Remove that one.", err=True)
