import os
import socket
import tempfile
from pathlib import Path

import pytest

OTHER_ID = 54322

_TRY = """
import errno, json, os
def attempt(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
"""


def status_of(text):
    return dict(line.partition(":\t")[::2] for line in text.splitlines())


def test_no_capabilities_and_no_way_to_gain_any(caller):
    status = status_of(caller.run("print(open('/proc/self/status').read())").output)
    assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert (status["Uid"].split()[0], status["Gid"].split()[0]) == ("1000", "1001")


def test_a_capability_can_be_kept(caller):
    code = "import os; os.chroot('/usr')"
    assert caller.run(code, capabilities=["CAP_SYS_CHROOT"], syscalls=[]).status == 0
    assert "PermissionError" in caller.run(code, syscalls=[]).errors


def test_user_namespaces_are_off_even_without_the_filter(caller):
    assert caller.evaluate("import ctypes; print(ctypes.CDLL(None).unshare(0x10000000))", syscalls=[]) == -1


@pytest.mark.root
def test_each_sandbox_of_root_has_its_own_unprivileged_ids(root):
    seen = set()
    for _ in range(2):
        with root.start("print('hold'); input()") as process:
            status = status_of(Path(process.stdout.readline().split()[1], "status").read_text())
            root.finish(process)
        (host_id,) = set(status["Uid"].split() + status["Gid"].split())
        assert host_id != "0" and status["Groups"].strip() == ""
        seen.add(host_id)
    assert len(seen) == 2


def test_every_namespace_is_new(caller):
    names = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]
    code = f"import json, os; print(json.dumps([os.readlink('/proc/self/ns/' + n) for n in {names}]))"
    assert not set(caller.evaluate(code)) & {os.readlink(f"/proc/self/ns/{name}") for name in names}


def test_no_descriptor_or_variable_leaks_in(caller):
    code = """
        import json, os
        fds = [fd for fd in range(1024) if os.path.lexists(f"/proc/self/fd/{fd}")]
        print(json.dumps([fds, open("/proc/1/environ").read().split("\\0")]))
    """
    mounts = [("rw", "/w", caller.folder), ("text", "/etc/hosts", "x")]
    found = caller.evaluate(code, mounts=mounts, env=[("GIVEN", "a b\n--c")])
    assert found == [[0, 1, 2], ["GIVEN=a b\n--c", "PWD=/", ""]]


def test_proc_is_masked(caller):
    files = [
        f"/proc/{n}" for n in ("kcore", "keys", "timer_list", "interrupts") if os.path.exists(f"/proc/{n}")
    ]
    settings = ["/proc/sys/kernel/core_pattern", "/proc/sys/kernel/shmmax", "/proc/sysrq-trigger"]
    code = f"""
print(json.dumps([
    [attempt(open, path) for path in {[*files, "/proc/meminfo"]}],
    [os.access(path, os.W_OK) for path in {[*settings, "/proc/self/comm"]}],
    sorted(name for name in os.listdir("/proc") if name.isdigit()),
]))"""
    assert files
    expected = [["EACCES"] * len(files) + ["ok"], [False, False, False, True], ["1", "2"]]
    assert caller.evaluate(_TRY + code) == expected


def test_only_sized_scratch_space_is_writable(caller):
    code = """
        import json, os
        points = [line.split()[4] for line in open("/proc/self/mountinfo")]
        sizes = {p: os.statvfs(p) for p in points if os.path.isdir(p) and os.access(p, os.W_OK)}
        print(json.dumps({p: s.f_blocks * s.f_frsize >> 20 for p, s in sizes.items() if s.f_blocks}))
    """
    mounts = [("hide-dir", "/usr/share"), ("scratch", "/usr/share/work"), ("hide-dir", "/home/someone")]
    found = caller.evaluate(code, mounts=mounts, limits={"disk": 8 << 20, "memory": 64 << 20})
    assert found == {"/tmp": 8, "/usr/share/work": 8, "/dev/shm": 64}
    assert caller.evaluate(code, scratch=False) == {}


def test_core_dumps_are_off(caller):
    assert caller.evaluate("import resource; print(resource.getrlimit(resource.RLIMIT_CORE)[1])") <= 1


def test_private_sources_with_awkward_names_work_and_new_files_are_the_callers(caller):
    folder = caller.make(caller.folder / "--a b,c:d\né\\040'\"$x\udcff")
    file = caller.make(caller.folder / "private", "7")
    code = f"open({str(folder / 'new')!r}, 'w').write(open('/etc/one file').read()); print(0)"
    caller.evaluate(code, mounts=[("rw", folder, folder), ("ro", "/etc/one file", file)])
    assert ((folder / "new").read_text(), (folder / "new").stat().st_uid) == ("7", caller.uid)


def test_read_only_and_hidden_entries(caller):
    for name in ("git", "secrets"):
        caller.make(caller.make(caller.folder / name) / "file", "x")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(caller.folder / "socket"))
        (caller.folder / "socket").chmod(0o777)
        server.listen()
        code = """
import socket
connect = socket.socket(socket.AF_UNIX).connect
writable = os.access("/w/git/file", os.W_OK)
print(json.dumps([writable, os.listdir("/w/secrets"), attempt(connect, "/w/socket")]))
"""
        whole = [("rw", "/w", caller.folder)]
        masks = [
            ("ro", "/w/git", caller.folder / "git"),
            ("hide-dir", "/w/secrets"),
            ("hide-file", "/w/socket"),
        ]
        assert caller.evaluate(_TRY + code, mounts=whole) == [True, ["file"], "ok"]
        assert caller.evaluate(_TRY + code, mounts=whole + masks) == [False, [], "ECONNREFUSED"]


@pytest.mark.root
def test_system_mounts_give_root_no_special_rights(root):
    root.folder.chmod(0o755)
    root.make(root.folder / "shadow", "x")
    code = "import os; print([int(os.access(p + '/shadow', os.R_OK)) for p in ('/system', '/ro')])"
    assert root.evaluate(code, mounts=[("system", "/system", root.folder), ("ro", "/ro", root.folder)]) == [
        0,
        1,
    ]


@pytest.mark.parametrize(("mode", "owner"), [(0o700, OTHER_ID), (0o777, 0)])
@pytest.mark.root
def test_root_can_work_in_another_users_folder(root, mode, owner):
    os.chown(root.folder, OTHER_ID, OTHER_ID)
    root.folder.chmod(mode)
    root.evaluate("open('/w/new', 'w'); print(0)", mounts=[("rw", "/w", root.folder)])
    assert (root.folder / "new").stat().st_uid == owner


@pytest.mark.root
def test_a_mask_in_another_users_private_folder_is_explained(root):
    private = root.make(root.folder / "private")
    root.make(private / "socket", "")
    os.chown(private, OTHER_ID, OTHER_ID)
    workspace = ("rw", "/w", root.folder)
    outcome = root.run("print(1)", mounts=[workspace, ("hide-file", "/w/private/socket")])
    assert outcome.output == "" and "Add that folder to `hide`" in outcome.errors
    assert root.evaluate("print(1)", mounts=[workspace, ("hide-dir", "/w/private")]) == 1


@pytest.mark.root
def test_without_idmap_root_can_read_and_is_told_why_it_cannot_write(root):
    source = "/sys/kernel"  # sysfs has no ID-mapped mounts.
    assert root.evaluate("import os; print(len(os.listdir('/w')))", mounts=[("ro", "/w", source)]) > 0
    outcome = root.run("print('ran')", mounts=[("rw", "/w", source)])
    assert outcome.output == "" and "ID-mapped" in outcome.errors and "ordinary user" in outcome.errors


@pytest.mark.root
def test_a_device_can_be_passed_in(root):
    os.mknod(device := root.folder / "zero", 0o20600, os.stat("/dev/zero").st_rdev)
    code = f"print(list(open({str(device)!r}, 'r+b', 0).read(2)))"
    assert root.evaluate(code, devices=[str(device)]) == [0, 0]


@pytest.mark.parametrize("source", ["link", "link/inner"])
def test_a_source_swapped_for_a_link_is_not_followed(caller, source):
    caller.make(caller.make(caller.folder / "real") / "inner")
    (caller.folder / "link").symlink_to("real")
    outcome = caller.run("print('ran')", mounts=[("ro", "/w", caller.folder / source)])
    assert outcome.output == "" and "link is a symbolic link" in outcome.errors


def test_no_mount_point_is_made_through_a_link(caller):
    work, outside = caller.make(caller.folder / "work"), caller.make(caller.folder / "outside")
    (work / "link").symlink_to(f"/oldroot{outside}")
    outcome = caller.run("", mounts=[("rw", "/w", work), ("scratch", "/w/link/new")])
    assert outcome.status is None and "link is a symbolic link" in outcome.errors
    assert not list(outside.iterdir())


def test_missing_mount_points(caller):
    work, data = caller.make(caller.folder / "work"), caller.make(caller.folder / "data", "5")
    inner = [("ro", "/w/a/b", data), ("hide-file", "/w/gone"), ("hide-dir", "/w/gone too")]
    assert "/w is read-only" in caller.run("", mounts=[("ro", "/w", work), *inner]).errors
    assert caller.evaluate("print(open('/w/a/b').read())", mounts=[("rw", "/w", work), *inner]) == 5
    assert os.listdir(work) == ["a"]


def test_bad_mounts_get_one_clear_message(caller):
    missing = caller.folder / "missing"
    said = caller.run("", mounts=[("ro", "/w", missing)]).errors
    assert said == f"Cannot mount {missing}: No such file or directory."
    assert "NUL" in caller.run("", mounts=[("scratch", "/w\0--share-net")]).errors
    many = [("hide-file", f"/m/{index}") for index in range(3000)]
    assert "Choose a smaller `workspace`" in caller.run("", mounts=many).errors


@pytest.mark.root
def test_the_folder_that_root_stages_on_can_itself_be_a_source(root):
    with tempfile.NamedTemporaryFile(dir="/tmp") as canary:
        code = f"import os; print(int(os.path.exists('/w/{os.path.basename(canary.name)}')))"
        assert root.evaluate(code, mounts=[("ro", "/w", "/tmp")]) == 1
