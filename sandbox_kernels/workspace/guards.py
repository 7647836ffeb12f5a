"""The rules themselves: what is kept from the guest, and why."""

from __future__ import annotations

import collections
import os
import stat
import sys
from collections.abc import Sequence

from .. import locations
from ..errors import SettingsError
from ..settings import POLICY_PRESETS, Settings
from ..text import one_line
from . import search
from .environment import Environment, is_conda, split_path
from .links import create_empty, names_in, read_text
from .paths import below, lineage, listed, within
from .places import Places
from .rules import Access, Rules, Share, deepest_existing

# Where installers keep credentials, and a conda installation's other environments and downloads.
_IN_PREFIX = ("pip.conf", "uv.toml")
_IN_CONDA = (".condarc", "condarc", "condarc.d", ".mambarc", "conda-meta/state", "envs", "pkgs")
# Dot-entries in all but name.
_IN_HOME = ("snap", "Library", "AppData")
_MOST_UNSEARCHED = 100


def guard_settings(rules: Rules, settings: Settings) -> None:
    for path in settings.protect:
        rules.guard(path, Access.READ, firm=True)
    for path in settings.hide:
        rules.set(rules.links.route(path).real, Access.HIDDEN, firm=True)
    for path in settings.expose:
        route = rules.links.route(path)
        link = rules.links.suspect(path)
        # Where a guest's link leads stays covered: the guest would be choosing what is lifted.
        rules.exposed.add(link or route.real)
        for folder, name in () if link else map(os.path.split, lineage(path)):
            rules.exposed_links.add(os.path.join(rules.links.route(folder).real, name))
    rules.lifted |= rules.exposed
    if settings.env_file:
        rules.guard(settings.env_file, Access.READ)


def guard_jupyter(rules: Rules, places: Places) -> None:
    for folder in (*places.jupyter_private, *places.jupyter_config):
        rules.reserve(folder, Access.HIDDEN)
    for folder in places.jupyter_data:
        rules.reserve(folder, Access.READ)
        rules.reserve(kernels := os.path.join(folder, "kernels"), Access.HIDDEN)
        for spec in filter(os.path.islink, (os.path.join(kernels, name) for name in names_in(kernels))):
            rules.reserve(spec, Access.HIDDEN)


def guard_own_files(rules: Rules, settings: Settings, private: Sequence[str]) -> None:
    """What this package obeys or keeps. No setting lifts these, except where said."""
    folders = (locations.runtime_dir(), locations.cache_dir())
    for folder in (*folders, locations.ceiling_file().parent, locations.default_audit_log().parent):
        rules.reserve(str(folder), Access.HIDDEN, firm=True)
    rules.reserve(str(locations.settings_file()), Access.HIDDEN, firm=True, folder=False)
    # A kubeconfig can name a program, which the next start of a pod runs. Other backends can `expose` it.
    for name in filter(None, (settings.pod_template, *os.environ.get("KUBECONFIG", "").split(os.pathsep))):
        if os.path.isfile(file := os.path.abspath(os.path.expanduser(name))) or not os.path.exists(file):
            rules.guard(file, Access.HIDDEN, firm=settings.backend == "kubernetes")
    mounted = {mount.source for mount in settings.mounts}
    for path in map(os.path.abspath, filter(None, private)):
        # A wrapped kernel may need the files beside its kernel.json.
        wanted = path in mounted and os.path.isfile(os.path.join(path, "kernel.json"))
        rules.guard(path, Access.READ if wanted else Access.HIDDEN, firm=True)


def guard_environment(rules: Rules, environment: Environment) -> None:
    for path in (*environment.installed, *environment.entries):
        rules.reserve(path, Access.READ, folder=not path.endswith((".zip", ".py")))
    for path in environment.refused:
        rules.guard(path, Access.READ)
    for prefix in environment.prefixes:
        for name in _IN_PREFIX + (_IN_CONDA if is_conda(prefix) else ()):
            path = os.path.join(rules.links.route(prefix).real, name)
            if os.path.exists(path) and not os.path.islink(path):
                rules.set(path, Access.HIDDEN)


def guard_search_paths(rules: Rules) -> None:
    """The gateway finds programs, libraries and bytecode here, whether or not the guest needs them."""
    for value in (os.environ.get("PATH"), os.environ.get("LD_LIBRARY_PATH"), sys.pycache_prefix):
        for folder in split_path(value or ""):
            rules.reserve(folder, Access.READ)


def guard_homes(rules: Rules, places: Places, shares: list[Share]) -> None:
    for home in places.homes - rules.lifted:
        kinds = {share.kind for share in shares if within(home, share.source)}
        if kinds == {"system"}:
            rules.set(home, Access.HIDDEN)
        if kinds <= {"system"}:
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
    if reach == Access.WRITE or not (folder in rules.frozen or rules.freeze(folder)):
        raise SettingsError(
            f"The audit log {one_line(log)} is in a folder that the sandbox can reach. Point `audit_log` "
            f"outside it, or at a folder of its own, such as {one_line(os.path.join(folder, 'audit', name))}."
        )
    return []


def guard_policies(rules: Rules, shares: list[Share], settings: Settings) -> None:
    for policy in (settings.policy, settings.minimum_policy):
        if policy is None or policy in POLICY_PRESETS:
            continue
        _refuse_if_writable(rules, shares, "The policy file", policy)
        rules.guard(policy, Access.HIDDEN, firm=True)


def guard_boot_files(rules: Rules, shares: list[Share], settings: Settings) -> None:
    """A cell that replaced one would be root in the next microVM, or could link it to any file of the host."""
    for name in ("guest_kernel", "guest_initramfs"):
        if file := getattr(settings, name):
            _refuse_if_writable(rules, shares, f"The `{name}`", file)
            rules.guard(file, Access.READ, firm=True)  # Or it would come back from a copy.


def _refuse_if_writable(rules: Rules, shares: list[Share], what: str, file: str) -> None:
    route = rules.links.route(file)
    for path in (route.real, *(place for place, _ in route.links)):
        if rules.reach(shares, os.path.dirname(path)) == Access.WRITE or any(
            share.source == path and share.access == Access.WRITE for share in shares
        ):
            raise SettingsError(
                f"{what} {one_line(file)} is in a folder that the sandbox can write to, so a "
                "cell could rewrite it. Move it out of the workspace and any `rw` mount, or set "
                "`workspace_mode` to `ro`, `copy` or `discard`."
            )


def guard_contents(rules: Rules, shares: list[Share]) -> tuple[search.Search, list[str]]:
    """Mask sockets and FIFOs, protect repositories, and hide what could not be searched. Also gives notices."""
    mounted = [each for each in shares if each.kind not in ("copy", "system")]
    roots = {each.source for each in mounted if each.kind != "installed"}
    roots |= {each for each in rules.lifted if rules.reach(mounted, each) and not os.path.islink(each)}
    software = {each.source for each in mounted} - roots
    hidden = {path for table in (rules.firm, rules.built_in) for path in table if not table[path]}
    found = search.Search(skip=roots | software | hidden)
    for root in sorted(filter(rules.firm_access, software)):
        found.software(root)
    unfinished = found.bounded(sorted(filter(rules.firm_access, roots - rules.exposed)))
    found.exposed(sorted(filter(rules.firm_access, roots & rules.exposed)))
    bound = (rules.links.route(path).real for path in search.bound_sockets())
    for path in (*found.special, *(each for each in bound if rules.reach(shares, each) and _is_socket(each))):
        if path not in rules.built_in and path not in rules.firm:
            rules.loose.add(path)
        rules.set(path, Access.HIDDEN)
    for path in found.listed:
        if os.path.basename(path) == ".git" and rules.reach(mounted, os.path.dirname(path)) == Access.WRITE:
            guard_repository(rules, mounted, path)
    return found, _hide_unsearched(rules, unfinished, _closed(rules, mounted, found), roots | software)


def _closed(rules: Rules, shares: list[Share], found: search.Search) -> list[str]:
    """Folders in which nothing can be covered, and that a guest could get into.

    A guest can close one of the caller's own before a restart, and open it again afterwards.
    """
    above = (deepest_existing(path) for path in (*rules.firm, *rules.built_in) if _is_barred(path))
    folders = {*found.unreadable, *(each for each in above if rules.reach(shares, each) == Access.WRITE)}
    return sorted(
        each for each in folders if _is_own(each) or (each not in rules.exposed and os.access(each, os.X_OK))
    )


def _hide_unsearched(rules: Rules, unfinished: list[str], closed: list[str], roots: set[str]) -> list[str]:
    too_large = f"too large to search for sockets and repositories (over {search.MOST_ENTRIES:,} entries)"
    fix = "To show a folder unsearched, add it to `expose`."
    opening = "Open it with chmod. If it is another user's, `expose` shows it unsearched."
    if crowded := sorted(roots.intersection(unfinished)):
        raise SettingsError(
            f"{listed(crowded)} has too many folders and links to search (over {search.MOST_AT_TOP:,}). {fix}"
        )
    if len(unfinished) > _MOST_UNSEARCHED:
        [(folder, _)] = collections.Counter(map(os.path.dirname, unfinished)).most_common(1)
        raise SettingsError(f"{one_line(folder)} is {too_large}. {fix}")
    if unreadable_roots := sorted(roots.intersection(closed)):
        raise SettingsError(f"Cannot list {listed(unreadable_roots)}. {opening}")
    for path in (*unfinished, *closed):
        rules.set(path, Access.HIDDEN)
    unreadable = "unreadable, and may hold secrets, sockets or repositories"
    return [
        f"Hidden, because it is {reason}: {listed(paths)}. {remedy}"
        for paths, reason, remedy in ((unfinished, too_large, fix), (closed, unreadable, opening))
        if paths
    ]


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False


def _is_barred(path: str) -> bool:
    try:
        os.lstat(path)
    except (OSError, ValueError) as error:  # A guest's venv can name what is no path at all.
        return isinstance(error, PermissionError)
    return False


def _is_own(folder: str) -> bool:
    """In doubt it is."""
    try:
        return os.lstat(folder).st_uid == os.getuid()
    except (OSError, AttributeError):
        return os.path.lexists(os.path.dirname(folder))


def guard_repository(rules: Rules, shares: list[Share], path: str) -> None:
    """`.git` is a folder, a link to one, or a file that names one. That one may name a common folder."""
    folder = os.path.dirname(path)

    def cover(base: str, name: str) -> str:
        """The real path, if it is one that the guest sees. A guest may have written `name`."""
        named = os.path.normpath(os.path.join(base, name.strip()))
        route = rules.links.route(named)
        for place, _ in route.links:
            rules.held_links.setdefault(place, False)
        if within(folder, route.real) or not rules.reach(shares, route.real):
            return ""
        rules.set(route.real, Access.READ)
        return route.real

    real = cover(folder, ".git")
    if (pointer := read_text(real, 4096)).startswith("gitdir:"):
        real = cover(folder, pointer.removeprefix("gitdir:"))
    if real and (common := read_text(os.path.join(real, "commondir"), 4096)):
        cover(real, common)


def hold_links(rules: Rules, shares: list[Share], hide: Sequence[str]) -> list[str]:
    """Nothing can be mounted on a link, so only a read-only folder keeps one in place. Returns notices."""
    for route in map(rules.links.route, hide):  # Without its link, the next start would not hide it.
        if route.links and any(within(route.real, share.source) for share in shares):
            rules.held_links.update((place, True) for place, _ in route.links)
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
    missing = [path for path in rules.reserved if not os.path.lexists(path)]
    missing = [path for path in missing if path in rules.firm or path not in rules.lifted]
    for path in sorted(
        each for each in missing if rules.reach(shares, deepest_existing(each)) == Access.WRITE
    ):
        if not create_empty(path, folder=rules.reserved[path]):
            rules.set(deepest_existing(path), Access.READ, firm=True)  # A guest could remove the obstacle.


def hide_in_advance(rules: Rules, shares: list[Share], paths: Sequence[str]) -> list[str]:
    """Keep `paths` hidden even if the host creates or replaces them later. Returns notices."""
    by_parent = collections.defaultdict(list)
    for path in paths:
        real = rules.links.route(path).real
        by_parent[os.path.dirname(real)].append(real)
    uncovered = []
    for parent, hidden in sorted(by_parent.items()):
        if not any(within(parent, share.source) for share in shares if share.kind != "copy"):
            continue
        folder = deepest_existing(parent)
        reach = rules.reach(shares, folder)
        if reach == Access.WRITE or (reach and folder not in rules.frozen and not rules.freeze(folder)):
            uncovered += [each for each in hidden if not os.path.lexists(each)]
    if not uncovered:
        return []
    return [
        f"In `hide`, but visible once it is made: {listed(uncovered)}. It does not exist yet, and lies in a "
        "writable or very full folder that the sandbox sees. Create it first, or hide its folder."
    ]
