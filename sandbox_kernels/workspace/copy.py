"""What a copy of the workspace holds, and what may come back from it. No mount helps here, so paths are judged."""

from __future__ import annotations

import collections
import os
import unicodedata
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..errors import SettingsError
from ..guest.tree import FOLDER_STAMP, MOST_DEPTH, PART, Scan, Tree, ancestry
from ..settings import Settings
from ..text import format_size, one_line
from . import names
from .environment import is_conda, is_venv
from .links import read_text
from .lookout import climbs_late
from .paths import below
from .rules import Access, Rules, Share

MOST_ENTRIES = 100_000

# They hold other versions of the workspace's files, hidden ones too.
_EXCLUDED = (".git", ".ipynb_checkpoints", "__pycache__")
_PAGE = 4096


class _State(NamedTuple):
    firm: Access
    liftable: Access
    is_vouched_for: bool = False
    """It lies in a listed folder that is exposed, so the lists say no more."""


def fold(path: str) -> str:
    """Equal for names that some file system takes for the same: by case, accents' form, or invisible marks."""
    if not path.isascii():
        path = "".join(
            each for each in unicodedata.normalize("NFKD", path) if unicodedata.category(each) != "Cf"
        )
    return "/".join(part.rstrip(". ") for part in path.casefold().split("/"))


class Copy:
    """Paths are relative to `root`, with forward slashes."""

    def __init__(self, share: Share, rules: Rules, settings: Settings, mounted: Iterable[str]) -> None:
        import pathspec

        try:
            self._excluded = pathspec.GitIgnoreSpec.from_lines([*_EXCLUDED, *settings.exclude])
        except ValueError as error:
            raise SettingsError(
                f"The setting `exclude` takes gitignore patterns. {one_line(str(error))}"
            ) from None
        self.root = share.source
        self.comes_back = settings.workspace_mode == "copy"
        self.mounted = frozenset(mounted)
        """Where the guest has a mount instead."""
        self._disk = settings.disk
        self._granted = settings.env_file and rules.links.route(settings.env_file).real
        log = settings.audit_log and self._relative(rules.links.route(settings.audit_log).real)
        self._log = fold(log) if log else "\0"  # Rotation makes names that start with it.
        self._firm = self._table(rules.firm)
        self._built_in = self._table(dict.fromkeys(rules.held_links, Access.READ) | rules.built_in)
        self._lifted = set(filter(None, map(self._relative, rules.lifted)))
        self._ways = {each for path in (*self._firm, *self._built_in) for each in ancestry(path)}
        self._home = {
            self._relative(each) for each in rules.frozen if below(each, self.root) or each == self.root
        }
        self._top = _State(rules.firm_access(self.root), rules.access(share, self.root))
        self._folders: dict[str, _State] = {}
        self._kept: tuple[dict[str, bool], dict[str, bool]] = ({}, {})

    def _relative(self, real: str) -> str:
        return os.path.relpath(real, self.root).replace(os.sep, "/") if below(real, self.root) else ""

    def _table(self, rules: Mapping[str, Access]) -> dict[str, Access]:
        ruled = sorted(rules.items(), key=lambda rule: -rule[1])  # Of two spellings, the stricter stays.
        return {fold(path): access for real, access in ruled if (path := self._relative(real))}

    def real(self, path: str) -> str:
        return os.path.join(self.root, *path.split("/"))

    def forget(self) -> None:
        """Judge folders anew, since the host may have made an environment of one."""
        self._folders.clear()

    def is_excluded(self, path: str, is_folder: bool) -> bool:
        if path in self.mounted or PART in path:
            return True
        return self._excluded.match_file(path + "/" if is_folder else path)

    def access(self, path: str, is_folder: bool) -> Access:
        """HIDDEN stays on the host. READ goes in, and never comes back."""
        state = self._state(path, is_folder)
        return min(state.firm, state.liftable)

    def is_exposed(self, path: str) -> bool:
        return path in self._lifted

    def admits_link(self, path: str, text: str) -> bool:
        """Whether it leads only to what the guest may write, and diverts nothing that has a rule."""
        if os.path.isabs(text) or climbs_late(text) or fold(path) in self._ways:
            return False
        direct = os.path.normpath(os.path.join(os.path.dirname(self.real(path)), text))
        if text.split("/").count("..") > path.count("/"):
            return False
        for real in (direct, os.path.realpath(direct)):
            target = self._relative(real)
            if real != self.root and (not target or self.access(target, os.path.isdir(real)) != Access.WRITE):
                return False
        return True

    def folder_behind(self, path: str, text: str) -> str | None:
        """The folder that an admitted link leads to, if it leads to one."""
        real = os.path.realpath(os.path.join(os.path.dirname(self.real(path)), text))
        return self._relative(real) if os.path.isdir(real) else None

    def holds_a_rule(self, folder: str) -> bool:
        return fold(folder) in self._ways if folder else bool(self._ways)

    def would_hide(self, path: str, draft: str) -> bool:
        """Whether a writable `path` would be hidden if it held what the file `draft` beside it holds."""
        above = path.rpartition("/")[0]
        if not fold(path).endswith(".pem") or path in self._lifted or self._state(above, True).is_vouched_for:
            return False
        return "PRIVATE KEY" in read_text(os.path.join(self.real(above), draft))

    def _state(self, path: str, is_folder: bool) -> _State:
        if not path:
            return self._top
        if is_folder and path in self._folders:
            return self._folders[path]
        above, _, name = path.rpartition("/")
        firm, liftable, is_vouched_for = self._state(above, True)
        folded = fold(path)
        firm = Access.HIDDEN if folded.startswith(self._log) else min(firm, self._firm.get(folded, firm))
        if path in self._lifted:
            liftable, is_vouched_for = Access.WRITE, is_vouched_for or names.is_listed(name)
        else:
            liftable = min(liftable, self._built_in.get(folded, Access.WRITE))
            if above in self._home and name.startswith("."):
                liftable = Access.HIDDEN
            if not is_vouched_for:
                liftable = min(liftable, self._listed(path, name, folded.rpartition("/")[2], is_folder))
        state = _State(firm, liftable, is_vouched_for)
        if is_folder:
            self._folders[path] = state
        return state

    def _listed(self, path: str, name: str, folded: str, is_folder: bool) -> Access:
        if is_folder and self._is_environment(path):
            return Access.READ
        if not names.is_listed(name) and not names.is_listed(folded):
            return Access.WRITE
        real = self.real(path)
        spellings = (real, os.path.join(os.path.dirname(real), folded))
        access = min(names.access(each, is_folder=is_folder) for each in spellings)
        return max(access, Access.READ) if real == self._granted or names.is_foreign(path) else access

    def _is_environment(self, path: str) -> bool:
        return is_venv(real := self.real(path)) or is_conda(real)

    def _keeps(self, path: str, is_folder: bool) -> bool:
        kept = self._kept[is_folder].get(path)
        if kept is None:
            kept = not self.is_excluded(path, is_folder) and self.access(path, is_folder) != Access.HIDDEN
            if kept and is_folder and path not in self._lifted:
                kept = not self._is_environment(path)
            if not path.lower().endswith(".pem"):  # It is judged by what it holds.
                self._kept[is_folder][path] = kept
            if len(self._kept[is_folder]) > 2 * MOST_ENTRIES:
                self._kept[is_folder].clear()
        return kept

    def scan(self) -> Scan:
        """What goes into the sandbox. Raises `SettingsError` if that is too much to list."""
        kept = []

        def keep(path: str, is_folder: bool) -> bool:
            if not (self._kept[is_folder].get(path) or self._keeps(path, is_folder)):
                return False
            kept.append(path)
            if len(kept) > MOST_ENTRIES:
                counts = collections.Counter(each.partition("/")[0] for each in kept)
                parts = ", ".join(f"{one_line(name)} ({n:,})" for name, n in counts.most_common(3))
                raise self._refusal(f"has over {MOST_ENTRIES:,} files", parts, "")
            if is_folder and path.count("/") >= MOST_DEPTH:
                raise self._refusal(
                    f"is over {MOST_DEPTH} folders deep", one_line(path.partition("/")[0]), ""
                )
            return True

        try:
            return Tree(self.root).scan(keep)
        except OSError as error:
            raise SettingsError(
                f"Cannot read the workspace {one_line(self.root)}: {error.strerror}."
            ) from None

    def check_size(self, scan: Scan) -> None:
        """Raises `SettingsError` if the copy would not fit in the sandbox's scratch space."""
        if self._disk is None or (total := sum(map(_pages, scan.found.values()))) <= self._disk:
            return
        sizes: collections.Counter[str] = collections.Counter()
        for path, stamp in scan.found.items():
            sizes[path.partition("/")[0]] += _pages(stamp)
        parts = ", ".join(f"{one_line(name)} ({format_size(n)})" for name, n in sizes.most_common(3))
        size = f"takes {format_size(total)}, and `disk` is {format_size(self._disk)}"
        raise self._refusal(size, parts, "raise `disk`, ")

    def _refusal(self, problem: str, parts: str, fix: str) -> SettingsError:
        return SettingsError(
            f"The workspace {one_line(self.root)} is too large to copy: it {problem}. Its largest parts: "
            f"{parts}. Leave some out with `exclude`, {fix}or show them read-only with `mounts`."
        )


def _pages(stamp: tuple[int, ...]) -> int:
    return 0 if stamp == FOLDER_STAMP else -(-stamp[1] // _PAGE) * _PAGE
