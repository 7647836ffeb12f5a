"""Random combinations of settings, judged by what the plan's mounts add up to."""

import itertools
import random
from pathlib import Path

import pytest

from sandbox_kernels.errors import SettingsError
from tests.workspace.hosts import write

NAMES = ("a", "a-b", ".git")


def holder(mounts, guest):
    """The mount in force at a path: the last one at or above it."""
    return next((mount for mount in reversed(mounts) if guest.is_relative_to(mount.target)), None)


def ways_to(mounts, file):
    """Each name that the guest has for the host's `file`, with the kind of mount there."""
    for mount in mounts:
        if mount.kind in ("ro", "rw") and file.is_relative_to(mount.source):
            guest = mount.target / file.relative_to(mount.source)
            if holder(mounts, guest) is mount:
                yield guest, mount.kind


@pytest.mark.parametrize("seed", range(3))
def test_protect_and_hide_hold_in_any_combination(host, seed):
    chance = random.Random(seed)
    folders = [host.folder.joinpath(*parts) for n in range(4) for parts in itertools.product(NAMES, repeat=n)]
    files = [write(folder / "file") for folder in folders]
    writable = 0
    for _ in range(40):
        protect, hide, expose, sources = (
            chance.sample(folders + files, chance.randrange(4)) for _ in range(4)
        )
        mounts = [
            {"source": path, "target": chance.choice([None, f"/m{n}"]), "mode": chance.choice(["ro", "rw"])}
            for n, path in enumerate(sources)
        ]
        settings = {"protect": protect, "hide": hide, "expose": expose, "mounts": mounts}
        mode, folder = chance.choice(["rw", "rw", "ro", "discard", "copy"]), chance.choice(folders[:8])
        try:
            plan = host.plan(folder, host_environment=False, workspace_mode=mode, **settings).plan
        except SettingsError:
            continue
        points = {Path(mount.target) for mount in plan.mounts}
        for file in files:
            for guest, kind in ways_to(plan.mounts, file):
                assert not any(map(file.is_relative_to, hide)), settings
                writable += kind == "rw"
                if any(map(file.is_relative_to, protect)):
                    assert kind == "ro", settings
                    movable = [
                        each for each in guest.parents if each not in points and holder(plan.mounts, each)
                    ]
                    assert all(holder(plan.mounts, each).kind != "rw" for each in movable), settings
    assert writable
