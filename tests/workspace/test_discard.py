import os

import pytest

from sandbox_kernels.errors import SettingsError
from sandbox_kernels.workspace import seed
from tests.workspace.hosts import link, write


def copied(prepared):
    return [record["path"] for record, _ in prepared.seed() if record["op"] != "more"]


def test_the_records(host):
    content = os.urandom(seed.CHUNK * 2 + 1)
    script = write(host.folder / "sub/run")
    script.write_bytes(content)
    script.chmod(0o4750)
    os.utime(script, (1000, 1000))
    script.parent.chmod(0o555)
    link(host.folder / "out", write(host.outside / "secret").parent)
    prepared = host.plan(workspace_mode="discard")
    records, chunks = zip(*prepared.seed(), strict=True)
    script.parent.chmod(0o755)
    assert records == (
        {"op": "link", "path": "out", "to": str(host.outside)},
        {"op": "dir", "path": "sub", "mode": 0o755},
        {"op": "file", "path": "sub/run", "mode": 0o750, "mtime": 1000},
        {"op": "more"},
        {"op": "more"},
    )
    assert b"".join(chunks) == content and max(map(len, chunks)) == 256 << 10
    assert ("scratch", prepared.plan.cwd) in [(mount.kind, mount.target) for mount in prepared.plan.mounts]


@pytest.mark.parametrize("mode", ["rw", "ro", "empty"])
def test_other_modes_have_none(host, mode):
    write(host.folder / "file")
    assert copied(host.plan(workspace_mode=mode)) == []


def test_what_is_left_out(host):
    names = ("kept", "a.log", "b.log", "big/a", "other.ipynb", "data/a", "fixed/a", "audit.jsonl.1", "p.toml")
    for name in (*names, ".git/HEAD", ".ipynb_checkpoints/other-checkpoint.ipynb"):
        write(host.folder / name)
    os.mkfifo(host.folder / "fifo")
    settings = {
        "workspace_mode": "discard",
        "exclude": ["*.log", "!b.log", "big/"],
        "hide": "other.ipynb",
        "mounts": "data",
        "protect": "fixed",
        "audit_log": "audit.jsonl",
        "policy": "p.toml",
    }
    assert copied(host.plan(**settings)) == ["b.log", "kept"]
    host.check({"data/a": "read", "fixed/a": "read", ".": "write"}, **settings)
    assert ".git/HEAD" in copied(host.plan(workspace_mode="discard", exclude="!.git"))


def test_a_copy_of_home_has_no_dot_entries(host):
    write(host.home / ".netrc")
    write(host.folder / ".kept")
    assert copied(host.plan(host.home, workspace_mode="discard")) == ["work", "work/.kept"]


@pytest.mark.parametrize("name", ["b", "b/file"])
def test_a_link_that_appears_during_the_copy_is_not_followed(host, name):
    write(host.folder / "b/a", "own")
    write(host.folder / "b/file", "own")
    write(host.outside / "b/file")
    data = b""
    for record, chunk in host.plan(workspace_mode="discard").seed():
        data += chunk
        if record["path"] == {"b": "b", "b/file": "b/a"}[name]:
            (host.folder / name).rename(host.home / "moved")
            link(host.folder / name, host.outside / name)
    assert (host.folder / name).is_symlink() and b"canary" not in data


def test_an_oversized_copy_is_refused(host, monkeypatch):
    os.truncate(write(host.folder / "data/large"), 3 << 20)
    write(host.folder / "small")
    with pytest.raises(SettingsError, match=r"`disk` is 2M.*data \(3M\), small.*`exclude`"):
        host.plan(workspace_mode="discard", disk="2M")
    assert copied(host.plan(workspace_mode="discard", disk="2M", exclude="data")) == ["small"]
    monkeypatch.setattr(seed, "MOST_ENTRIES", 2)
    with pytest.raises(SettingsError, match=r"over 2 files.*data \(2\)"):
        host.plan(workspace_mode="discard")


def test_a_bad_pattern_is_explained(host):
    with pytest.raises(SettingsError, match="`exclude` takes gitignore patterns"):
        host.plan(workspace_mode="discard", exclude="a\\")


def test_a_thousand_hidden_paths_cost_no_mount(host):
    write(host.folder / "pyproject.toml")
    own = write(host.folder / "in/own.ipynb")
    hide = [write(own.with_name(f"{number}.ipynb")) for number in range(500)]
    hide += [host.folder / f"out/{number}.ipynb" for number in range(500)]
    prepared = host.plan(own.parent, workspace_mode="discard", hide=hide)
    assert prepared.plan.mounts == host.plan(own.parent, workspace_mode="discard").plan.mounts
    assert prepared.paths.to_guest(str(host.folder / "pyproject.toml")) is None
    assert (copied(prepared), prepared.notices) == (["own.ipynb"], ())


def test_a_result_written_later_does_not_show_through_a_mount(host):
    hidden = [write(host.outside / "other.ipynb"), host.outside / "a.out.ipynb", host.outside / "out/b.ipynb"]
    expected = dict.fromkeys(hidden, "none") | {write(host.outside / "data.csv"): "read"}
    options = {"workspace_mode": "discard", "mounts": host.outside, "meanwhile": hidden}
    assert host.check(expected, hide=hidden, **options) == ""
    host.check(dict.fromkeys(hidden, "read"), **options)


def test_a_result_that_cannot_be_hidden_in_advance_is_named(host):
    prepared = host.plan(workspace_mode="discard", mounts=f"{host.outside}:rw", hide=host.outside / "result")
    assert "visible once it is made" in prepared.notices[0]
