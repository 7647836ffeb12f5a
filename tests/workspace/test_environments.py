"""The user's own Python, in the ways that people install it and their code."""

import sys

import pytest

from sandbox_kernels.errors import SettingsError
from tests.workspace.hosts import (
    BASE_PYTHON,
    command,
    install_editable,
    lend_packages,
    link,
    make_uv_venv,
    make_venv,
    site_of,
    write,
)

IMPORT = "import mine, zmq, ssl, sqlite3; print(mine.VALUE)"


@pytest.mark.parametrize("place", ["home/work/.venv", "home/.venv", "outside/e n,v"])
@pytest.mark.parametrize("copies", [[], ["--copies"]])
def test_a_venv(host, place, copies):
    prefix = host.root / place
    host.python = make_venv(prefix, *copies)
    module = write(site_of(prefix) / "mine.py", "VALUE = 1")
    code = IMPORT + "; import os, shutil; print(os.environ['VIRTUAL_ENV'], shutil.which('python'))"
    assert host.run(code).output == f"1\n{prefix} {host.python}"
    expected = {module: "read", prefix: "read", write(prefix / "pip.conf"): "none", host.folder: "write"}
    assert host.check(expected) == ""


def test_a_venv_among_the_hidden_dot_entries_of_home(host):
    host.python = make_venv(host.home / ".venv")
    host.check({host.home / ".venv/pyvenv.cfg": "read", write(host.home / ".netrc"): "none"}, host.home)


def test_a_uv_venv_whose_base_is_reached_through_links(host):
    base = link(host.home / ".local/share/uv/python/cpython-3", sys.base_prefix)
    prefix = host.folder / ".venv"
    host.python = make_uv_venv(prefix, base / "bin" / BASE_PYTHON.name)
    write(site_of(prefix) / "mine.py", "VALUE = 1")
    assert host.run(IMPORT).output == "1"
    assert host.check({prefix: "read", write(host.home / ".local/share/other"): "none"}) == ""


def test_a_venv_made_in_the_workspace_itself(host):
    host.python = make_venv(host.folder)
    assert host.check({"bin": "read", "lib": "read", "pyvenv.cfg": "read", ".": "write"}) == ""


@pytest.mark.parametrize("prefix", ["", ".local"])
def test_a_prefix_never_brings_home_along(host, prefix):
    host.python = make_venv(host.home / prefix)
    secrets = [write(host.home / name) for name in ("letter", ".netrc", ".local/share/keyrings/login")]
    host.check(dict.fromkeys(secrets, "none") | {site_of(host.home / prefix): "read"})


def test_a_linked_venv_in_the_workspace_cannot_be_swapped(host):
    make_venv(host.outside / "env")
    host.python = link(host.folder / ".venv", host.outside / "env") / "bin/python"
    assert ".venv" in host.check({".": "read", ".venv/pyvenv.cfg": "read"})


def test_the_user_site(host):
    host.python = BASE_PYTHON
    lend_packages(user_site := site_of(host.home / ".local"))
    module = write(user_site / "mine.py", "VALUE = 1")
    assert host.run(IMPORT).output == "1"
    host.check({module: "read", write(host.home / ".local/share/keyrings/login"): "none"})


def test_pythonpath(host, monkeypatch):
    module = write(host.outside / "mine.py", "VALUE = 1")
    monkeypatch.setenv("PYTHONPATH", f"{host.outside}:{host.folder / 'not-yet'}")
    assert host.run(IMPORT).output == "1"
    host.check({module: "read", "not-yet": "none", ".": "write"})


def test_home_on_the_import_path_is_left_out(host, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(host.home))
    assert "`mounts`" in host.check({write(host.home / "letter"): "none", ".": "write"})


def test_an_import_folder_that_is_a_guests_link(host, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(link(host.folder / "sub/lib", host.outside)))
    assert "`mounts`" in host.check({write(host.outside / "secret"): "none", "sub": "read"})


@pytest.mark.parametrize(
    ("layout", "mode"), [("src/mine", "lenient"), ("mine", "lenient"), ("mine", "strict")]
)
def test_editable_installs(host, layout, mode):
    """setuptools makes a .pth file, a finder, and a tree of links of these three."""
    host.python = make_venv(prefix := host.outside / "env")
    project = host.home / "project"
    module = write(project / layout / "__init__.py", "VALUE = 1")
    install_editable(project, prefix, mode)
    other = write(project / "notes.txt")
    assert host.run(IMPORT).output == "1"
    assert host.check({module: "read", other: "none"}) == ""
    assert host.check({module: "read", other: "write"}, project) == ""


def test_a_workspace_that_the_host_imports_from(host, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(host.folder))
    file, config = write(host.folder / "file"), write(host.folder / ".git/config")
    notice = host.check({file: "read"})
    assert "imports from it" in notice and "`expose`" in notice
    assert host.check({file: "write", config: "read"}, expose=".") == ""
    assert host.check({file: "write", config: "read"}, mounts=".:rw") == ""


@pytest.mark.parametrize(
    ("name", "access"),
    [("notebooks", "write"), ("package/examples", "read"), ("sitecustomize", "read"), ("json", "read")],
)
def test_a_folder_below_an_import_folder(host, monkeypatch, name, access):
    monkeypatch.setenv("PYTHONPATH", str(host.folder))
    write(host.folder / "package/__init__.py", "")
    file = write(host.folder / name / "file")
    assert bool(host.check({file: access, host.folder: "read"}, file.parent)) == (access == "read")


def test_import_folders_are_protected_from_an_image_too(host, monkeypatch):
    monkeypatch.syspath_prepend(host.folder / "src")
    monkeypatch.syspath_prepend(host.folder / "scripts")
    write(host.folder / "src/mine.py")
    mounts = host.plan(host_environment=False).plan.mounts
    assert ("ro", str(host.folder / "src")) in [(mount.kind, mount.target) for mount in mounts]


def test_a_command_in_another_venv(host):
    python = make_venv(prefix := host.home / "envs/other")
    write(site_of(prefix) / "mine.pth", str(write(host.outside / "mine.py", "VALUE = 1").parent))
    code = IMPORT + "; import os; print(os.environ['VIRTUAL_ENV'])"
    assert host.run(code, command=command(python)).output == f"1\n{prefix}"
    host.check({prefix: "none", host.outside: "none"})


def test_a_command_is_found_without_being_run(host, monkeypatch):
    marker = host.outside / "ran"
    program = write(host.home / ".tool/bin/tool", f"#!/bin/sh\ntouch {marker}\n")
    program.chmod(0o755)
    library, token = write(host.home / ".tool/lib/library"), write(host.home / ".tool/credentials")
    script = write(host.outside / "kernel.cfg")
    monkeypatch.setenv("PATH", str(program.parent))
    prepared = host.plan(command=["tool", str(script), "{connection_file}"])
    assert prepared.plan.command[0] == str(program) and not marker.exists()
    shown = [bool(prepared.paths.to_guest(str(path))) for path in (program, library, script, token)]
    assert shown == [True, True, True, False]


def test_a_venv_that_a_guest_wrote_shows_nothing_new(host, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(host.folder / "runtime"))
    make_venv(prefix := host.folder / "env")
    secret, key = write(host.outside / "bin/secret"), write(host.folder / "runtime/sub/key")
    lines = (secret.parent, key.parent, "/" + "x/" * 3000, "/\0")
    write(site_of(prefix) / "planted.pth", "\n".join(map(str, lines)))
    write(site_of(prefix) / "__editable___a_finder.py", f"MAPPING = {{'a': '{secret}', 'b': '/\\ud800'}}")
    link(site_of(prefix) / "planted", secret)
    write(prefix / "pyvenv.cfg", f"home = {secret.parent}")
    prepared = host.plan(command=command("env/bin/python"))
    assert prepared.paths.to_guest(str(prefix)) and "`mounts`" in prepared.notices[0]
    assert [prepared.paths.to_guest(str(path)) for path in (secret, key)] == [None, None]


@pytest.mark.parametrize("planted", ["env/bin/python", "env"])
def test_a_command_that_a_guest_redirected_is_refused(host, planted):
    make_venv(host.outside / "env", "--copies")
    link(host.folder / planted, host.outside / planted)
    with pytest.raises(SettingsError, match="could have pointed"):
        host.plan(command=command("env/bin/python"))


def test_a_conda_installation_shows_no_credentials_or_other_environments(host):
    base = host.home / "conda"
    for prefix in (base, base / "envs/a"):
        write(prefix / "conda-meta/history")
        write(prefix / "bin/tool").chmod(0o755)
    files = [write(base / name) for name in ("ssl/cert.pem", ".condarc", "pkgs/urls.txt", "envs/a/file")]
    for prefix, expected in ((base, [True, False, False, False]), (base / "envs/a", [False] * 3 + [True])):
        prepared = host.plan(command=command(prefix / "bin/tool"))
        assert [bool(prepared.paths.to_guest(str(file))) for file in files] == expected
        assert dict(prepared.plan.env)["CONDA_PREFIX"] == str(prefix)


def test_the_system_feels_ordinary(host):
    code = """
        import getpass, grp, os, pwd, socket, ssl, subprocess
        assert pwd.getpwuid(os.getuid()).pw_name == getpass.getuser() != "root" and os.getuid()
        assert grp.getgrgid(os.getgid()) and len(pwd.getpwall()) == 3
        assert socket.gethostbyname(socket.gethostname()) == "127.0.0.1"
        subprocess.run("echo a | awk '{print}'", shell=True, check=True)
    """
    assert host.run(code).output == "a"
