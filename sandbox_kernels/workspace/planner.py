"""The planner's steps, in order."""

from __future__ import annotations

import dataclasses
import functools
import os
import posixpath
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import SettingsError
from ..plan import Limits, Mount, Plan
from ..settings import Settings
from ..settings.hosts import hosts_file_lines
from ..text import one_line
from . import guards, listed, shares, system, variables
from .command import DEFAULT_COMMAND, resolve_command
from .copy import Copy
from .environment import Environment, Finder
from .links import Links, names_in
from .lookout import Survey
from .names import is_listed
from .paths import PathMap, below, guest_form, nearest, within
from .places import Places
from .rules import Access, Rules, Share
from .view import View, at_own_path


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    notices: tuple[str, ...]
    """For the first cell: what happened, and which setting changes it."""
    paths: PathMap
    granted: tuple[str, ...]
    """The names of the variables that the user gave to the kernel."""
    workspace: str = ""
    """Its real path on the host."""
    survey: Survey = field(default_factory=Survey, repr=False, compare=False)
    copy: Copy | None = field(default=None, repr=False, compare=False)
    """Under `copy` and `discard`, what is to be written below `plan.cwd`."""


def prepare(
    settings: Settings,
    *,
    folder: str,
    backend: str,
    host_environment: bool,
    spec_env: Mapping[str, str],
    session: str | None,
    private: Sequence[str],
    can_mount: bool = True,
    guest_workspace: str | None = None,
) -> Prepared:
    """Resolve what one sandbox sees. Raises `SettingsError` with the fix.

    `folder` is the notebook's, `session` the host's JPY_SESSION_NAME, and `private` are further host paths to
    keep out of reach. The only change on the host is an empty folder or file where a mount must cover a
    missing one. Where the backend cannot mount the host's files, the workspace is by default a `copy`.
    `guest_workspace` is where the guest has the workspace, if not at the host's path.
    """
    if not can_mount and settings.workspace_mode == "rw" and "workspace_mode" not in settings.chosen:
        settings = dataclasses.replace(settings, workspace_mode="copy")
    planner = _Planner(settings, os.path.abspath(folder), host_environment, can_mount)
    planner.cwd = guest_workspace or ""
    granted = variables.granted(settings, spec_env, planner.links)
    planner.choose_shares({**spec_env, **dict(settings.env)}, private)
    planner.apply_guards()
    mounts = planner.build_mounts()
    paths = planner.path_map(mounts)
    python_env, env = planner.variables(paths)
    if session:
        name = paths.to_guest(session) if os.path.isabs(session) else session
        env["JPY_SESSION_NAME"] = name or posixpath.join(planner.cwd, os.path.basename(session))
    plan = Plan(
        backend=backend,
        image=settings.image,
        python=os.path.abspath(sys.executable) if host_environment else None,
        python_env=tuple(sorted(python_env.items())),
        command=planner.command,
        env=tuple(sorted({**env, **granted}.items())),
        cwd=planner.cwd,
        account=planner.account,
        mounts=mounts,
        home_links=planner.home_links(paths),
        limits=_limits(settings),
        options=_options(settings),
        hosts=hosts_file_lines(settings.allow_hosts),
        preload=settings.preload,
        may_fork=bool(settings.preload) and settings.command is None and not granted,
    )
    copy = planner.copy(mounts)
    notices = tuple(dict.fromkeys(planner.notices))
    return Prepared(plan, notices, paths, tuple(sorted(granted)), planner.workspace, planner.survey, copy)


class _Planner:
    def __init__(self, settings: Settings, folder: str, host_environment: bool, can_mount: bool) -> None:
        self.can_mount = can_mount
        self.settings = settings
        self.folder = folder
        self.host_environment = host_environment
        self.account = system.account()
        self.places = Places()
        self.links = Links(self.places)
        self.rules = Rules(self.links)
        self.workspace, self.detour = shares.locate_workspace(settings, folder, self.links, self.places)
        self.command = settings.command or DEFAULT_COMMAND
        self.environment = Environment()
        self.shares: list[Share] = []
        self.system_links: dict[str, str] = {}
        self.notices: list[str] = []
        self.survey = Survey()
        self.cwd = ""
        self.is_empty = settings.workspace_mode == "empty"

    def choose_shares(self, given: Mapping[str, str], private: Sequence[str]) -> None:
        guards.guard_settings(self.rules, self.settings)
        guards.guard_jupyter(self.rules, self.places)
        guards.guard_search_paths(self.rules)
        guards.guard_own_files(self.rules, self.settings, private)
        self.shares = shares.mount_shares(self.settings, self.rules, with_links=self.host_environment)
        finder = Finder(self.links, self.places, self.workspace)
        finder.add_own()
        self.environment = finder.found
        if self.host_environment:
            self.command = resolve_command(self.command, finder, self.workspace, self.shares, given)
        # In an image too, since the host's environment may lie in the workspace.
        guards.guard_environment(self.rules, self.environment)
        left_out: list[str] = []
        if self.host_environment:
            folders, self.system_links = system.host_paths(self.links, self.places)
            needed, left_out = shares.environment_shares(self.environment, self.rules, self.places, folders)
            self.shares += [*needed, *(at_own_path(each, Access.READ, "system") for each in folders)]
        self._add_workspace()
        self.notices += shares.left_out_notices(left_out, self.rules, self.shares)

    def _add_workspace(self) -> None:
        real, mode = self.workspace, self.settings.workspace_mode
        is_copy = mode in ("copy", "discard")
        if not self.is_empty and (notice := shares.why_empty(real, self.detour, self.rules, self.places)):
            self.notices.append(notice)
            self.is_empty = True
        self.cwd = self.cwd or shares.workspace_target(None if self.is_empty else real, self.shares)
        if self.is_empty:
            return
        if named := [each for each in self.shares if each.kind == "asked" and each.target == self.cwd]:
            if named[0].source != real or is_copy:
                raise SettingsError(
                    f"`mounts` has an entry for {one_line(self.cwd)}, where the workspace is. Give it "
                    "another target, or change `workspace`."
                )
        else:
            access = Access.READ if mode == "ro" else Access.WRITE
            self.shares.append(Share(real, self.cwd, access, "copy" if is_copy else "asked"))
        if mode == "discard":
            if self.can_mount:
                self._add_protected_in_copy()
            return
        if notice := shares.why_read_only(real, self.environment, self.rules, self.places):
            self.rules.set(real, Access.READ)
            self.notices += [notice] if mode != "ro" or self.places.holds_home(real) else []
        project = None if self.settings.workspace or is_copy else self.places.project(real)
        if project and project != real:
            self.shares.append(at_own_path(project, Access.READ, "needed"))

    def _add_protected_in_copy(self) -> None:
        copy = self.shares[-1]
        for path in (self.links.route(each).real for each in self.settings.protect):
            ordinary = os.path.isdir(path) or os.path.isfile(path)
            if below(path, copy.source) and ordinary and self.rules.access(copy, path):
                self.shares.append(Share(path, copy.guest(path), Access.READ, "needed"))

    def apply_guards(self) -> None:
        rules, settings = self.rules, self.settings
        guards.guard_homes(rules, self.places, self.shares)
        guards.guard_policies(rules, self.shares, settings)
        guards.guard_boot_files(rules, self.shares, settings)
        if settings.audit_log:
            self.notices += guards.guard_audit_log(rules, self.shares, settings.audit_log)
        self._guard_contents()
        self.notices += guards.hold_links(rules, self.shares, settings.hide)
        guards.occupy_reserved(rules, self.shares)
        if settings.workspace_mode in ("discard", "empty"):
            self.notices += guards.hide_in_advance(rules, self.shares, settings.hide)

    def _guard_contents(self) -> None:
        rules, started = self.rules, time.time_ns()
        found, notices = guards.guard_contents(rules, self.shares)
        hidden = listed.guard_listed(rules, self.shares, found.listed, self.settings.env_file)
        private = (self.links.route(path).real for path in self.places.jupyter_private)
        hidden += [*found.special, *filter(names_in, private)]
        self.notices += notices + listed.hidden_notice(rules, self.shares, hidden, self.workspace)
        writable = [each for each in self.shares if each.access == Access.WRITE and each.kind != "copy"]
        roots = {each.source for each in writable}
        self.survey = Survey(
            roots=frozenset(each for each in roots if not nearest(os.path.dirname(each), roots)),
            folders=tuple(found.folders),
            listed=frozenset(found.listed),
            links=frozenset(found.links),
            exposed=frozenset(rules.lifted),
            access=functools.partial(rules.reach, writable),
            time_ns=started,
        )

    def _named_paths(self) -> list[str]:
        """Paths by which the user or the kernel knows what is shown. They may lead through links."""
        found = self.environment
        named = [mount.source for mount in self.settings.mounts if mount.target is None]
        named += [] if self.is_empty else [self.settings.workspace or self.folder]
        return named + ([*found.installed, *found.entries, *found.extras] if self.host_environment else [])

    def build_mounts(self) -> tuple[Mount, ...]:
        view = View(self.rules, with_links=self.host_environment)
        if self.is_empty:
            view.add(Mount("scratch", self.cwd))
        if self.host_environment:
            for mount in system.generated(self.account, hosts_file_lines(self.settings.allow_hosts)):
                view.add(mount)
            for place, text in self.system_links.items():
                if not any(within(place, share.source) for share in self.shares if share.kind == "system"):
                    view.add_link(place, text)
        view.add_shares(self.shares)
        if self.host_environment:
            for route in map(self.links.route, self._named_paths()):
                for place, text in route.links if os.path.exists(route.real) else ():
                    view.add_link(place, text)
            view.add_second_scratch("/var/tmp")
        self.notices += view.notices
        return view.mounts()

    def path_map(self, mounts: tuple[Mount, ...]) -> PathMap:
        sources = {share.target: share.source for share in self.shares if share.kind == "copy"}
        sources |= {mount.target: mount.source for mount in mounts if mount.kind in ("ro", "rw", "system")}
        pairs = tuple((sources.get(mount.target), mount.target) for mount in mounts if mount.kind != "link")
        named = {self.folder, *self._named_paths(), *self.system_links}
        aliases = ((path, self.links.route(path).real) for path in sorted(named, reverse=True))
        return PathMap(pairs, tuple(pair for pair in aliases if pair[0] != pair[1]))

    def variables(self, paths: PathMap) -> tuple[dict[str, str], dict[str, str]]:
        """The agent's, and the kernel's own."""
        env = variables.ordinary(self.account, self.settings.cpus)
        if not self.host_environment:
            return {}, env
        if paths.to_guest(self.links.route(os.path.abspath(sys.executable)).real) is None:
            raise SettingsError(
                f"`hide` covers {one_line(sys.executable)}, which the sandbox needs. Narrow it."
            )
        program = sys.executable if self.command[0] == "python" else self.command[0]
        env |= variables.for_host_kernel(program, paths) | self.environment.variables
        return variables.for_interpreter(paths, env.get("PYTHONUSERBASE")), env

    def home_links(self, paths: PathMap) -> tuple[tuple[str, str], ...]:
        """So that `~/name` finds what a setting shows of the host's home folder."""
        home, settings = self.places.home, self.settings
        named = [*(mount.source for mount in settings.mounts), *settings.expose]
        named += [] if self.is_empty else [settings.workspace or self.folder, self.workspace]
        if paths.to_guest(home) or home in self.rules.frozen:
            named += [os.path.join(home, name) for name in names_in(home) if not name.startswith(".")]
        found = {}
        for path in named:
            base = nearest(os.path.dirname(path), (home, os.path.expanduser("~")))
            if base is None or path == base or (target := paths.to_guest(path)) is None:
                continue
            parts = os.path.relpath(path, base).split(os.sep)
            # Linking the top folder also shows the enclosing project. But ~/.cache must stay writable.
            if not parts[0].startswith(".") and target == guest_form(os.path.join(home, *parts)):
                parts, target = parts[:1], guest_form(os.path.join(home, parts[0]))
            found["/".join(parts)] = target
        return tuple(sorted(each for each in found.items() if not nearest(posixpath.dirname(each[0]), found)))

    def copy(self, mounts: tuple[Mount, ...]) -> Copy | None:
        """Its contents can call for further rules, as a `.git` file does that names another folder."""
        share = next((each for each in self.shares if each.kind == "copy"), None)
        if share is None:
            return None
        rules, as_mounted = self.rules, [dataclasses.replace(share, kind="asked")]
        inside = (mount.target for mount in mounts if below(mount.target, share.target))
        mounted = [posixpath.relpath(target, share.target) for target in inside]
        copy = Copy(share, rules, self.settings, mounted)
        scan = copy.scan()
        found = [
            copy.real(each) for each in (*scan.found, *scan.opaque) if is_listed(each.rpartition("/")[2])
        ]
        hidden = listed.guard_listed(rules, as_mounted, found, self.settings.env_file)
        for path in found:
            if os.path.basename(path) == ".git":
                guards.guard_repository(rules, as_mounted, path)
        self.notices += listed.hidden_notice(rules, as_mounted, hidden, self.workspace)
        if found:
            copy = Copy(share, rules, self.settings, mounted)
        copy.check_size(scan)
        return copy


def _limits(settings: Settings) -> Limits:
    values = {name: getattr(settings, name) for name in ("memory", "cpus", "pids", "disk")}
    required = tuple(name for name, value in values.items() if value is not None and name in settings.chosen)
    return Limits(**values, required=required)


def _options(settings: Settings) -> tuple[tuple[str, str], ...]:
    names = (each.name for each in dataclasses.fields(settings) if each.metadata.get("backend_option"))
    return tuple((name, str(value)) for name in names if (value := getattr(settings, name)) is not None)
