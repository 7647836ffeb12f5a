"""Which of the host's paths are read-only or hidden, through whichever mount they are reached.

1. A firm rule covers its path and all below, always. Settings and this package's own files make firm rules.
2. A built-in rule covers its path and all below, but not a mount that starts below it. A mount that starts
   right at a hidden path shows it read-only.
3. Lifting a path undoes the built-in rules at and above it. Those further down stay.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from .links import Links, names_in
from .paths import lineage, moved, within

ShareKind = Literal["asked", "copy", "needed", "installed", "system"]

MOST_FROZEN_ENTRIES = 300


class Access(IntEnum):
    HIDDEN = 0
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Share:
    """A real path of the host that the guest is to see, before the rules apply."""

    source: str
    target: str
    access: Access
    kind: ShareKind = "asked"
    """`asked` for by a setting, or as a `copy`; the rest get a mount only if no other shows them."""

    def guest(self, path: str) -> str:
        return moved(path, self.source, self.target)


@dataclass
class Rules:
    """All paths are real."""

    links: Links
    firm: dict[str, Access] = field(default_factory=dict)
    built_in: dict[str, Access] = field(default_factory=dict)
    lifted: set[str] = field(default_factory=set)
    exposed: set[str] = field(default_factory=set)
    """The lifted paths that are shown even if they cannot be searched."""
    exposed_links: set[str] = field(default_factory=set)
    """Where each part of a path in `expose` lies. A link there is one that the user named."""
    frozen: set[str] = field(default_factory=set)
    """Read-only folders that show only the entries they had at the start, so that no later name appears."""
    held_links: dict[str, bool] = field(default_factory=dict)
    """Links that a guest must not replace, and whether the rule behind each is firm."""
    reserved: dict[str, bool] = field(default_factory=dict)
    """Paths that a guest must not create, and whether each is a folder."""
    loose: set[str] = field(default_factory=set)
    """Masks that may move with their folder."""

    def set(self, real: str, access: Access, *, firm: bool = False) -> None:
        table = self.firm if firm else self.built_in
        table[real] = min(access, table.get(real, access))

    def guard(self, path: str, access: Access, *, firm: bool = False) -> str:
        """Cover a path that the host goes by, and the links on the way to it. Returns the real path."""
        route = self.links.route(path)
        self.set(route.real, access, firm=firm)
        for place, _ in route.links:
            self.held_links[place] = firm or self.held_links.get(place, False)
        return route.real

    def reserve(self, path: str, access: Access, *, firm: bool = False, folder: bool = True) -> None:
        """Like `guard`, and also if the path does not exist yet."""
        self.reserved[self.guard(path, access, firm=firm)] = folder

    def freeze(self, folder: str) -> bool:
        """False if the folder has too many entries that are not hidden."""
        paths = (os.path.join(folder, name) for name in names_in(folder))
        if sum(self.firm.get(path) != Access.HIDDEN for path in paths) > MOST_FROZEN_ENTRIES:
            return False
        self.frozen.add(folder)
        return True

    def firm_access(self, path: str) -> Access:
        return min(self.firm.get(each, Access.WRITE) for each in lineage(path))

    def access(self, share: Share, path: str) -> Access:
        """What the guest may do to `path`, which lies in `share`."""
        access = min(share.access, self.firm_access(path))
        for each in lineage(path):
            if each in self.lifted:
                break
            rule = self.built_in.get(each, Access.WRITE)
            if each == share.source:
                return min(access, max(rule, Access.READ))
            access = min(access, rule)
        return access

    def reach(self, shares: list[Share], path: str) -> Access:
        """The most that the guest may do to the host's `path` through any mount."""
        holding = (each for each in shares if each.kind != "copy" and within(path, each.source))
        return max((self.access(each, path) for each in holding), default=Access.HIDDEN)


def deepest_existing(path: str) -> str:
    return next((each for each in lineage(path) if os.path.lexists(each)), path)
