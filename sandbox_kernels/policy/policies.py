"""Policies as values. The classes take the arguments of llm-sandbox's classes of the same names."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import SettingsError
from ..text import one_line
from .rules import DEFAULT_SEVERITIES, PRESET_RULES, Rule, SecurityIssueSeverity

if TYPE_CHECKING:
    import regex

    from .verdict import Verdict

_Entry = TypeVar("_Entry")


class PolicyValueError(SettingsError, ValueError):
    """A bad argument. It is a ValueError too, which is what llm-sandbox's users catch."""


@dataclass(frozen=True)
class SecurityPattern:
    """A regular expression to look for in cells of any language."""

    pattern: str
    description: str = ""
    severity: SecurityIssueSeverity = SecurityIssueSeverity.HIGH

    def __post_init__(self) -> None:
        _check_entry(self)
        if not isinstance(self.pattern, str) or not self.pattern:
            raise PolicyValueError("`pattern` must be a regular expression in quotes.")
        _ = self._compiled

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        import regex

        try:
            return regex.compile(self.pattern, regex.MULTILINE)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            shown = one_line(self.pattern, 60)
            raise PolicyValueError(f"'{shown}' is not a valid regular expression: {error}.") from None


@dataclass(frozen=True)
class _RestrictedName:
    name: str
    description: str = ""
    severity: SecurityIssueSeverity = SecurityIssueSeverity.HIGH

    def __post_init__(self) -> None:
        _check_entry(self)
        if (
            not isinstance(self.name, str)
            or not self.name
            or any(c.isspace() or c in "*()" for c in self.name)
        ):
            raise PolicyValueError(
                f"`name` must be a name such as 'os.path', not {one_line(repr(self.name))}."
            )

    def _covers(self, dotted: str) -> bool:
        return dotted == self.name or dotted.startswith(self.name + ".")


class RestrictedModule(_RestrictedName):
    """A module, with its submodules, that a cell may not import."""


class RestrictedCall(_RestrictedName):
    """A function, by its full name, or a shell command that a cell may not call."""


class SecurityPolicy:
    """What the screen refuses: a preset's rules, changed and added to.

    A finding refuses the cell when its severity reaches `severity_threshold`, and is a warning otherwise.
    `rules` maps a built-in rule's name to True, False or a severity.
    """

    def __init__(
        self,
        severity_threshold: SecurityIssueSeverity | int | str | None = None,
        patterns: Iterable[SecurityPattern | Mapping[str, Any]] | None = None,
        restricted_modules: Iterable[RestrictedModule | Mapping[str, Any] | str] | None = None,
        *,
        restricted_calls: Iterable[RestrictedCall | Mapping[str, Any] | str] | None = None,
        rules: Mapping[str, bool | SecurityIssueSeverity | str] | None = None,
        extends: str = "standard",
    ) -> None:
        self.extends = choose(extends, PRESET_RULES, "preset")
        self._name = "custom"
        if severity_threshold is None:
            severity_threshold = "safe" if self.extends == "audit" else "medium"
        self.severity_threshold = parse_severity(severity_threshold)
        self.patterns = _entries(SecurityPattern, patterns)
        self.restricted_modules = _entries(RestrictedModule, restricted_modules)
        self.restricted_calls = _entries(RestrictedCall, restricted_calls)
        self.rules = {rule: DEFAULT_SEVERITIES[rule] for rule in PRESET_RULES[self.extends]}
        for name, setting in (rules or {}).items():
            self._set_rule(name, setting)

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> SecurityPolicy:
        """A preset (`off`, `audit`, `standard`, `strict`) or a TOML file. A mistake raises `SettingsError`."""
        if isinstance(name_or_path, str) and name_or_path in PRESET_RULES:
            policy = cls(extends=name_or_path)
        else:
            from .policy_file import read_policy

            policy = read_policy(os.fspath(name_or_path))
        policy._name = os.fspath(name_or_path)
        return policy

    def check(self, code: str, language: str = "python") -> Verdict:
        """Screen one cell on its own, with the current folder as its workspace. Nothing is run."""
        from .screen import Screen

        return Screen([self], language=language, workspace=os.getcwd()).check(code)

    is_safe = check

    def add_pattern(self, pattern: SecurityPattern) -> None:
        self.patterns.append(make_entry(SecurityPattern, pattern))

    def add_restricted_module(self, module: RestrictedModule) -> None:
        self.restricted_modules.append(make_entry(RestrictedModule, module))

    def _set_rule(self, name: str, setting: object) -> None:
        rule = Rule(choose(str(name).replace("_", "-"), Rule, "rule"))
        if setting is False or setting == "off":
            self.rules.pop(rule, None)
        elif setting is True or setting == "on":
            self.rules[rule] = DEFAULT_SEVERITIES[rule]
        else:
            self.rules[rule] = parse_severity(setting)

    def __repr__(self) -> str:
        return (
            f"<SecurityPolicy {self._name}: extends {self.extends}, threshold {self.severity_threshold.name}>"
        )


def choose(word: object, choices: Iterable[str], kind: str) -> str:
    """The choice that `word` spells, in any case, or an error that suggests the nearest one."""
    names = [str(choice) for choice in choices]
    spelled = str(word).strip().lower()
    if isinstance(word, str) and spelled in names:
        return spelled
    near = difflib.get_close_matches(spelled[:100], names, n=1)
    hint = f"Did you mean '{near[0]}'?" if near else f"Use one of: {', '.join(names)}."
    raise PolicyValueError(f"Unknown {kind} {one_line(repr(word), 60)}. {hint}")


def parse_severity(value: object) -> SecurityIssueSeverity:
    if isinstance(value, int) and not isinstance(value, bool) and 0 <= value <= SecurityIssueSeverity.HIGH:
        return SecurityIssueSeverity(value)
    names = (each.name.lower() for each in SecurityIssueSeverity)
    return SecurityIssueSeverity[choose(value, names, "severity").upper()]


def make_entry(kind: type[_Entry], given: object) -> _Entry:
    """An entry from itself, from a table of its arguments, or from its first argument alone."""
    if isinstance(given, kind):
        return given
    first = "pattern" if kind is SecurityPattern else "name"
    if isinstance(given, str):
        given = {first: given}
    if not isinstance(given, Mapping) or not given:
        raise PolicyValueError(f"Expected a table with `{first}`, `description` and `severity`.")
    arguments = {
        choose(key, (first, "description", "severity"), "key"): value for key, value in given.items()
    }
    if first not in arguments:
        raise PolicyValueError(f"This entry has no `{first}`. Add one.")
    return kind(**arguments)


def _entries(kind: type[_Entry], given: Iterable[object] | None) -> list[_Entry]:
    """One entry may stand for a list of one. A string must not be taken for a list of its letters."""
    listed = [given] if given and isinstance(given, (str, Mapping, kind)) else given or ()
    return [make_entry(kind, each) for each in listed]


def _check_entry(entry: SecurityPattern | _RestrictedName) -> None:
    object.__setattr__(entry, "severity", parse_severity(entry.severity))
    if not isinstance(entry.description, str):
        raise PolicyValueError("`description` must be text in quotes.")
