"""A backend as the tests need it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    name: str
    settings: dict = field(default_factory=dict)
    environ: dict = field(default_factory=dict)
    """Variables for the process that starts the kernel."""
    slowness: float = 1
    """Scales the time that tests wait for it."""
    is_remote: bool = False
    """It may take a lease's time to end."""
    can_mount: bool = True
    """It can show this machine's files."""
