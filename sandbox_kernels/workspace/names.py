"""The built-in lists: names that the host's tools run or obey, and names that hold secrets.

Case is ignored, since many file systems ignore it.
"""

from __future__ import annotations

import os
import re

from .links import read_text
from .rules import Access

_PROTECTED = frozenset(
    (
        *(".git", ".hg", ".jj", ".svn", ".githooks", ".husky", ".pre-commit-config.yaml", ".github"),
        *(".venv", ".tox", ".nox", ".pixi", "pyvenv.cfg", "conda-meta"),
        *(".envrc", ".direnv", "mise.toml", ".mise.toml"),
        *(".vscode", ".idea", ".zed", ".helix", ".devcontainer", ".devcontainer.json"),
        *(".dir-locals.el", ".exrc", ".nvim.lua", ".nvimrc"),
        *(".claude", ".codex", ".cursor", ".gemini", ".windsurf", ".continue", ".agents", ".mcp.json"),
        *("agents.md", "claude.md", "claude.local.md", "gemini.md", ".cursorrules", ".aider.conf.yml"),
    )
)
_SECRET = frozenset(
    (
        *(".ssh", ".gnupg", ".aws", ".azure", ".kube", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
        *(".netrc", "_netrc", ".pgpass", ".pypirc", ".npmrc", ".git-credentials", ".renviron"),
        *("kaggle.json", "credentials.json", "secrets.toml"),
    )
)
_SECRET_FILES = (".env", ".key", ".p12", ".pfx", ".ppk", ".jks")
_SAMPLES = (".example", ".sample", ".template", ".dist")
_ENDINGS = (*_SECRET_FILES, ".pem", ".code-workspace")
_NAMES = _PROTECTED | _SECRET

# Other people's packages bring test keys and editor settings along, and a branch can have any name.
_FOREIGN = re.compile(r"(?:^|/)(?:site-packages|dist-packages|node_modules|\.git|lib/python\d[\d.]*t?)/")

_OF_AN_ENVIRONMENT = ("bin", "Scripts", "lib", "Lib", "include")
_OF_A_REPOSITORY = ("config", "hooks")


def is_listed(name: str) -> bool:
    """A quick first test: false for nearly every name. `HEAD` makes its folder a bare Git repository."""
    low = name.lower()
    return low in _NAMES or low.endswith(_ENDINGS) or low.startswith(".env.") or name == "HEAD"


def access(path: str, *, is_folder: bool) -> Access:
    """What the lists say of the last name in the host's `path`."""
    name = os.path.basename(path)
    low = name.lower()
    if low in _PROTECTED or low.endswith(".code-workspace") or (name == "HEAD" and not is_folder):
        return Access.READ
    if low in _SECRET:
        return Access.HIDDEN
    if is_folder:
        return Access.WRITE
    if low.endswith(_SECRET_FILES) or (low.startswith(".env.") and not low.endswith(_SAMPLES)):
        return Access.HIDDEN
    if low.endswith(".pem") and "PRIVATE KEY" in read_text(path):  # Otherwise it holds certificates.
        return Access.HIDDEN
    return Access.WRITE


def is_foreign(relative: str) -> bool:
    """Whether the lists stop short of this path."""
    return _FOREIGN.search(relative.replace(os.sep, "/")) is not None


def marked_parts(path: str) -> tuple[str, ...]:
    """If `path` makes its folder an environment or a repository: the names in it that the host runs."""
    folder, name = os.path.split(path)
    if name in ("pyvenv.cfg", "conda-meta"):
        return _OF_AN_ENVIRONMENT
    return _OF_A_REPOSITORY if name == "HEAD" and os.path.isdir(os.path.join(folder, "refs")) else ()
