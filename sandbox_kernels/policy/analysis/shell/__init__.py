"""Reading shell text, and the command lines that Python builds."""

from . import file_commands, network_commands, system_commands, text_commands  # noqa: F401  They fill the table.
from .commands import run_command
from .interpreters import is_shell, language_of
from .reader import read_shell

__all__ = ["is_shell", "language_of", "read_shell", "run_command"]
