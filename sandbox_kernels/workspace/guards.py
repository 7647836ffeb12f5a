"""The rules themselves: what is kept from the guest, and why."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from .. import locations
from ..errors import SettingsError
from ..settings import POLICY_PRESETS, Settings
from ..text import one_line
from . import search
from .environment import Environment, is_conda
from .links import names_in, read_text
from .paths import below, listed, nearest, within
from .places import Places
from .rules import Access, Rules, Share, deepest_existing

# Where installers keep credentials, and a conda installation's other environments and downloads.
_IN_PREFIX = ("pip.conf", "uv.toml")
_IN_CONDA = (".condarc", "condarc", "condarc.d", ".mambarc", "conda-meta/state", "envs", "pkgs")
# Dot-entries in all but name.
_IN_HOME = ("snap", "Library", "AppData")


def guard_settings(rules: Rules, settings: Settings) -> None:
    for path in settings.protect:
        rules.guard(path, Access.READ, firm=True)
    for path in settings.hide:
        rules.set(rules.links.route(path).real, Access.HIDDEN, firm=True)
    for path in settings.expose:
        route = rules.links.route(path)
        link = rules.links.suspect(path)
        # Where a guest's link leads stays covered: the guest would be choosing what is lifted.
        rules.lifted.add(link or route.real)
    if settings.env_file:
        rules.guard(settings.env_file, Access.READ)


def guard_jupyter(rules: Rules, places: Places, private: Sequence[str]) -> None:
    """Jupyter's folders, and this package's own files."""
    for folder in (*places.jupyter_private, *places.jupyter_config):
        rules.reserve(folder, Access.HIDDEN)
    for folder in places.jupyter_data:
        rules.reserve(folder, Access.READ)
        rules.reserve(os.path.join(folder, "kernels"), Access.HIDDEN)
    own = (locations.runtime_dir(), locations.cache_dir())
    for path in (*own, locations.ceiling_file().parent, locations.default_audit_log().parent):
        rules.reserve(str(path), Access.HIDDEN, firm=True)
    rules.reserve(str(locations.settings_file()), Access.HIDDEN, firm=True, folder=False)
    for each in private:
        rules.guard(os.path.abspath(each), Access.HIDDEN, firm=True)


def guard_environment(rules: Rules, environment: Environment) -> None:
    for path in (*environment.installed, *environment.entries):
        rules.reserve(path, Access.READ, folder=not path.endswith((".zip", ".py")))
    for prefix in environment.prefixes:
        for name in _IN_PREFIX + (_IN_CONDA if is_conda(prefix) else ()):
            path = os.path.join(rules.links.route(prefix).real, name)
            if os.path.exists(path) and not os.path.islink(path):
                rules.set(path, Access.HIDDEN)


def guard_homes(rules: Rules, places: Places, shares: list[Share]) -> None:
    for home in places.homes - rules.lifted:
        if not any(within(home, share.source) for share in shares):
            continue
        rules.set(home, Access.READ)
        rules.frozen.add(home)
        for name in names_in(home):
            if name.startswith(".") or name in _IN_HOME:
                rules.set(path := os.path.join(home, name), Access.HIDDEN)
                real = rules.links.route(path).real  # Dotfile managers link ~/.ssh to ~/dotfiles/ssh.
                if below(real, home):
                    rules.set(real, Access.HIDDEN)


def guard_audit_log(rules: Rules, shares: list[Share], log: str) -> list[str]:
    """Rotation makes new names, so only hiding the log's folder keeps it out of reach. Returns notices."""
    real = rules.guard(log, Access.HIDDEN, firm=True)
    folder, name = os.path.split(real)
    names = names_in(folder)
    for each in names:
        if each.startswith(name):
            rules.set(os.path.join(folder, each), Access.HIDDEN, firm=True)
    reach = rules.reach(shares, folder)
    if reach == Access.HIDDEN:
        return []
    if not any(within(share.source, folder) for share in shares):
        rules.reserve(folder, Access.HIDDEN, firm=True)
        if all(each.startswith(name) for each in names):
            return []
        return [f"{one_line(folder)} is hidden, because the audit log is there. `audit_log` moves it."]
    if reach == Access.WRITE:
        raise SettingsError(
            f"The audit log {one_line(log)} is in a folder that the sandbox can write to. Point `audit_log` "
            f"outside it, or at a folder of its own, such as {one_line(os.path.join(folder, 'audit', name))}."
        )
    rules.frozen.add(folder)
    return []


def guard_policies(rules: Rules, shares: list[Share], settings: Settings) -> None:
    for policy in (settings.policy, settings.minimum_policy):
        if policy is None or policy in POLICY_PRESETS:
            continue
        route = rules.links.route(policy)
        for path in (route.real, *(place for place, _ in route.links)):
            if rules.reach(shares, os.path.dirname(path)) == Access.WRITE or any(
                share.source == path and share.access == Access.WRITE for share in shares
            ):
                raise SettingsError(
                    f"The policy file {one_line(policy)} is in a folder that the sandbox can write to, so a "
                    "cell could rewrite it. Move it out of the workspace and any `rw` mount, or set "
                    "`workspace_mode` to `ro` or `discard`."
                )
        rules.set(route.real, Access.HIDDEN, firm=True)


def guard_contents(rules: Rules, shares: list[Share]) -> list[str]:
    """Mask sockets and FIFOs, protect repositories, and hide what could not be searched. Returns notices."""
    mounted = [each for each in shares if each.kind not in ("copy", "system")]
    installed = {each.source for each in mounted if each.kind == "installed"}
    roots = {each.source for each in mounted} | {each for each in rules.lifted if rules.reach(mounted, each)}
    roots = {each for each in roots if rules.firm_access(each) and not os.path.islink(each)}
    hidden = {path for table in (rules.firm, rules.built_in) for path in table if not table[path]}
    found = search.Search(skip=roots | hidden)
    for root in sorted(roots & installed):
        found.installed(root)
    found.bounded(sorted(roots - installed))
    for path in found.special:
        if path not in rules.built_in and path not in rules.firm:
            rules.loose.add(path)
        rules.set(path, Access.HIDDEN)
    for path in found.repositories:
        if rules.reach(mounted, path) == Access.WRITE:
            _guard_repository(rules, path)
    unsearched = [each for each in found.unfinished if os.path.dirname(each) not in rules.lifted]
    closed = [each for each in found.unreadable if _can_be_entered(each) and each not in rules.lifted]
    for path in (*unsearched, *closed):
        rules.set(path, Access.HIDDEN, firm=path in roots)
    reasons = (
        (
            unsearched,
            f"too large to search for sockets and repositories (over {search.MOST_ENTRIES:,} entries)",
        ),
        (closed, "not readable, so it cannot be searched for sockets and repositories"),
    )
    return [
        f"Hidden, because it is {reason}: {listed(paths)}. To show a folder as it is, add it to `expose`."
        for paths, reason in reasons
        if paths
    ]


def _can_be_entered(folder: str) -> bool:
    """By a guest, which could change the mode of the caller's own folder."""
    try:
        return os.access(folder, os.X_OK) or os.lstat(folder).st_uid == os.getuid()
    except (OSError, AttributeError):
        return os.path.lexists(os.path.dirname(folder))


def _guard_repository(rules: Rules, path: str) -> None:
    """`.git` is a folder, a link to one, or a file that names one. That one may name a common folder."""
    real = rules.guard(path, Access.READ)
    pointer = read_text(real, 4096)
    if pointer.startswith("gitdir:"):
        named = os.path.join(os.path.dirname(path), pointer.removeprefix("gitdir:").strip())
        real = rules.guard(os.path.normpath(named), Access.READ)
    if common := read_text(os.path.join(real, "commondir"), 4096).strip():
        rules.guard(os.path.normpath(os.path.join(real, common)), Access.READ)


def hold_links(rules: Rules, shares: list[Share]) -> list[str]:
    """Nothing can be mounted on a link, so only a read-only folder keeps one in place. Returns notices."""
    notices = []
    for link, firm in sorted(rules.held_links.items()):
        folder = os.path.dirname(link)
        if rules.reach(shares, folder) < Access.WRITE or (not firm and {link, folder} & rules.lifted):
            continue
        rules.set(folder, Access.READ, firm=firm)
        fix = "Use the real path in its place" + ("" if firm else ", or add the link to `expose`")
        notices.append(
            f"{one_line(folder)} is read-only, because a cell could otherwise replace the protected link "
            f"{one_line(link)}. {fix}."
        )
    return notices[:3]


def occupy_reserved(rules: Rules, shares: list[Share]) -> None:
    """Create, empty, what a guest could otherwise create, so that a mount can cover it."""
    for path, folder in sorted(rules.reserved.items()):
        holder = deepest_existing(path)
        if holder == path or path in rules.lifted or rules.reach(shares, holder) < Access.WRITE:
            continue
        try:
            os.makedirs(path if folder else os.path.dirname(path), mode=stat.S_IRWXU, exist_ok=True)
            if not folder:
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError:
            if not os.path.lexists(path):
                rules.set(deepest_existing(path), Access.READ, firm=True)


def hide_in_advance(rules: Rules, shares: list[Share], paths: Sequence[str]) -> list[str]:
    """Keep `paths` hidden even if the host creates or replaces them later. Returns notices."""
    copies = {share.source for share in shares if share.kind == "copy"}
    parents = {os.path.dirname(rules.links.route(path).real) for path in paths}
    writable = []
    for folder in sorted({deepest_existing(parent) for parent in parents}):
        reach = rules.reach(shares, folder)
        if reach == Access.READ:
            rules.frozen.add(folder)
        elif reach == Access.WRITE and nearest(folder, copies) is None:
            writable.append(folder)
    for path in paths:  # A missing folder on the way must not appear later either.
        real = rules.links.route(path).real
        if not os.path.lexists(real) and deepest_existing(real) in writable:
            return [
                f"{one_line(real)} is in `hide`, but does not exist yet and lies in a writable mount, so it "
                "will be visible once it is made. Move it, or make that mount read-only."
            ]
    return []
