"""The guard of a mounted workspace: lost masks, new paths and links, and the host's disk."""

import os
import subprocess
import threading
import tracemalloc

import psutil
import pytest

from sandbox_kernels.guest import inotify
from sandbox_kernels.settings import resolve
from sandbox_kernels.workspace import Guard, guard, lookout
from tests.support.kernel import eventually
from tests.workspace.hosts import link, write


class Desk:
    def __init__(self):
        self.told, self.records, self.reasons = [], [], []
        self.ended = threading.Event()

    def tell(self, text):
        self.told.append(text)

    def record(self, event, **fields):
        self.records.append((event, fields))

    def end(self, reason):
        self.reasons.append(reason)
        self.ended.set()


@pytest.fixture(params=["inotify", "no inotify", "no watches left"])
def watch(request, host, monkeypatch):
    """Gives a function that guards the workspace. That gives one which plays a cell, and says what it was told."""

    def unavailable():
        raise OSError

    if request.param == "no inotify":
        monkeypatch.setattr(guard, "Inotify", unavailable)
    elif request.param == "no watches left":
        monkeypatch.setattr(inotify, "MOST_WATCHES", 1)
    guards = []

    def begin(**settings):
        prepared, desk = host.plan(**settings), Desk()
        chosen = resolve(str(host.folder), overrides=settings)
        guards.append(made := Guard(chosen, prepared.plan, prepared.survey, prepared.workspace, desk))

        def cell(action=lambda: None):
            (made.before_cell() or int)()
            cell.ran = not desk.reasons
            action()
            (made.after_cell(None) or int)()
            told, desk.told = " ".join(desk.told), []
            return told

        cell.desk, cell.guard = desk, made
        return cell

    yield begin
    for each in guards:
        each.close()


def save_by_rename(path):
    write(path.with_name("saving")).rename(path)


def save_anew(path):
    path.unlink()
    write(path)


def swap_its_folder(path):
    path.parent.rename(path.parent.with_suffix(".old"))
    write(path)


@pytest.mark.parametrize("replace", [save_by_rename, save_anew, swap_its_folder])
@pytest.mark.parametrize("name", ["a/.env", "a/.envrc"])
def test_no_cell_runs_after_a_cover_is_lost(host, watch, name, replace):
    path, other = write(host.folder / name), write(host.folder / "b/notes")
    cell = watch()
    path.write_text("saved in place")
    replace(other)
    cell()
    assert cell.ran
    replace(path)
    cell()
    assert not cell.ran and name in cell.desk.reasons[0] and "`expose`" in cell.desk.reasons[0]


def test_a_lost_mask_ends_an_idle_sandbox_too(host, watch):
    secret = write(host.folder / ".env")
    cell = watch()
    cell()
    secret.unlink()
    assert cell() == "" and cell.ran
    write(secret)
    assert cell.desk.ended.wait(30)


def test_new_paths_of_the_lists_are_named_once(host, watch):
    write(host.folder / "old/.git/config")
    link(host.folder / "CLAUDE.md", write(host.folder / "rules"))
    cell = watch(expose=".vscode")
    assert cell(lambda: [write(host.folder / name) for name in ("a/b/data", ".vscode/tasks.json")]) == ""
    names = (".git/config", "a/b/.envrc", "new/deep/.idea/x", "old/.env", "env/pyvenv.cfg")
    told = cell(lambda: [write(host.folder / name) for name in names])
    assert all(
        name in told for name in (".git", "a/b/.envrc", "new/deep/.idea", "old/.env", "env/pyvenv.cfg")
    )
    assert "old/.git" not in told and "workspace" in dict(cell.desk.records)
    assert cell(lambda: write(host.folder / ".git/HEAD")) == ""
    assert "CLAUDE.md" in cell(lambda: save_anew(host.folder / "CLAUDE.md"))


def test_links_that_lead_out_are_named(host, watch):
    write(host.folder / ".git/config")
    link(host.folder / "old", host.outside)
    link(host.folder / "a/b/up", "../../file")
    cell = watch()
    assert cell(lambda: link(host.folder / "a/inside", "../file")) == ""
    leading_out = {
        "abs": host.outside,
        "a/rel": "../../x",
        "via": "old/x",
        "git": ".git/config",
        "late": "a/../x",
    }
    for name, target in leading_out.items():
        assert f": {name}." in cell(lambda: link(host.folder / name, target))  # noqa: B023
    assert ": b/up." in cell(lambda: (host.folder / "a/b").rename(host.folder / "b"))


def test_a_flood_of_events_hides_nothing(host, watch):
    cell = watch()
    cell()

    def flood():
        with cell.guard._lock, open(host.folder / "a", "wb", 0) as a, open(host.folder / "b", "wb", 0) as b:
            for _ in range(10_000):
                a.write(b"x")
                b.write(b"x")
            write(host.folder / "sub/.envrc")

    assert "sub/.envrc" in cell(flood)


@pytest.mark.parametrize("make", [os.mkdir, lambda path: os.symlink("/", path)], ids=["folders", "links"])
def test_a_flood_of_long_names_takes_bounded_memory(host, monkeypatch, make):
    monkeypatch.setattr(lookout, "_MOST_BYTES", 100_000)
    monkeypatch.setattr(lookout, "_MOST_REPORTED", 20)
    watching = lookout.Lookout(host.plan().survey, None)
    watching.begin()
    (deep := host.folder.joinpath(*["x" * 250] * 3)).mkdir(parents=True)
    for number in range(2000):
        make(deep / f"{number:0200}")
    write(host.folder / ".envrc")
    tracemalloc.start()
    try:
        found = watching.look(sweep=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500_000 and found.protected == [str(host.folder / ".envrc")]


@pytest.mark.parametrize("watch", ["inotify"], indirect=True)
def test_a_quiet_cell_needs_no_thread_and_an_idle_guard_sleeps(host, watch, monkeypatch):
    monkeypatch.setattr(guard, "_LINGER", 0)
    write(host.folder / ".env")
    before = set(threading.enumerate())
    cell = watch()
    [thread] = set(threading.enumerate()) - before
    cell()
    assert eventually(lambda: cell.guard._asleep and not cell.guard._lock.locked())
    assert cell.guard.after_cell(None) is None
    switches = psutil.Process(thread.native_id).num_ctx_switches
    count = switches().voluntary
    assert not eventually(lambda: switches().voluntary > count + 2, 1.6)
    write(host.folder / "file")
    assert eventually(lambda: switches().voluntary > count)
    cell.guard.close()
    thread.join(30)
    assert not thread.is_alive()


@pytest.fixture
def small_disk(workspace):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m,mode=755", "test", workspace], check=True)
    yield workspace
    subprocess.run(["umount", "--lazy", workspace], check=True)


FILL = """
import time
for number in range(300):
    open(f'part-{number}', 'wb').write(bytes(1 << 20))
    time.sleep(0.003)
"""


@pytest.mark.root
def test_a_cell_that_fills_the_disk_is_ended(small_disk, start):
    assert start(policy="off", min_free_disk="unlimited").run(FILL).status == "ok"
    for part in small_disk.iterdir():
        part.unlink()
    result = start(policy="off", min_free_disk="200M").run(FILL)
    assert result.ename == "SandboxDied" and "`min_free_disk`" in result.evalue
    assert 190 < len(os.listdir(small_disk)) < 300


@pytest.mark.root
def test_an_idle_sandbox_is_not_blamed_for_a_disk_that_others_filled(small_disk, host, monkeypatch):
    monkeypatch.setattr(guard, "_LINGER", 0)
    folder = write(small_disk / "own/a").parent
    prepared, desk = host.plan(folder), Desk()
    made = Guard(resolve(str(folder)), prepared.plan, prepared.survey, prepared.workspace, desk)
    assert eventually(lambda: made._asleep)
    with open(small_disk / "others", "wb") as others:
        os.posix_fallocate(others.fileno(), 0, 300 << 20)
    write(folder / ".envrc")
    assert eventually(lambda: desk.told and made._asleep) and not desk.reasons
    with open(folder / "own", "wb") as own:
        os.posix_fallocate(own.fileno(), 0, 80 << 20)
    assert desk.ended.wait(30)
    made.close()
