"""The administrator's ceiling, which no other source can lift."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import SettingsError
from ..text import format_size
from .declared import LIMIT_NAMES, Settings


def format_limit(name: str, value: float | None) -> str:
    """Write a limit the way its setting takes it."""
    if value is None:
        return "unlimited"
    return format_size(value) if name in ("memory", "disk", "max_output") else f"{value:.10g}"


def apply(settings: Settings, bounds: Mapping[str, Any], file: Path) -> Settings:
    """Limits are maxima, `policy` is a minimum, `protect` and `hide` add, and any other setting is fixed."""
    changes: dict[str, Any] = {"longest_cell": bounds.get("cell_timeout")}
    notices = []
    for name, bound in bounds.items():
        value = getattr(settings, name)
        if name in LIMIT_NAMES:
            if bound is not None and (value is None or value > bound):
                changes[name] = bound
                if name in settings.chosen:
                    notices.append(
                        f"`{name}` is {format_limit(name, bound)}, not {format_limit(name, value)}: "
                        f"that is the administrator's ceiling in {file}."
                    )
        elif name == "policy":
            changes["minimum_policy"] = bound
        elif name in ("protect", "hide"):
            changes[name] = value + bound
        elif name in settings.chosen and value != bound:
            raise SettingsError(f"The administrator has fixed `{name}` in {file}. Remove your own value.")
        else:
            changes[name] = bound
    bounded = [name for name, bound in bounds.items() if bound is not None and name not in settings.chosen]
    return dataclasses.replace(
        settings, **changes, chosen=(*settings.chosen, *bounded), notices=tuple(notices)
    )
