"""`image build python --from-project`, and building from an installed wheel."""

import sys
from pathlib import Path

import pytest

from sandbox_kernels import SettingsError
from sandbox_kernels.images.oci import project, recipes
from tests.containers.rig import feed

PYPROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["iniconfig==2.0.0"]\n'
VERSION = "import importlib.metadata\nimportlib.metadata.version('iniconfig')"


@pytest.fixture
def prepare(workspace, tmp_path):
    """Writes a project, and gives what the engine would get of it."""

    def prepare(files):
        for name, content in files.items():
            (workspace / name).parent.mkdir(exist_ok=True)
            (workspace / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (context := tmp_path / "context").mkdir()
        project.prepare(workspace, context)
        sent = context / "project"
        return {
            file.relative_to(sent).as_posix(): file.read_text() for file in sent.rglob("*") if file.is_file()
        }

    return prepare


def test_only_the_lists_go_to_the_engine(prepare):
    files = {"requirements.txt": "-e .[test]\n-r more/a.txt\n", "more/a.txt": "six\n-r ../requirements.txt\n"}
    sent = prepare(files | {".env": "TOKEN=1", "main.py": ""})
    assert sent == files | {"requirements.txt": "-r more/a.txt\n"}


def test_a_lock_file_wins(prepare):
    files = {"uv.lock": "version = 1", "pyproject.toml": PYPROJECT}
    assert prepare(files | {"requirements.txt": "six"}) == files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_from_windows(prepare, encoding):
    assert prepare({"requirements.txt": "six\r\nrich".encode(encoding)}) == {
        "requirements.txt": "six\nrich\n"
    }


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"requirements.txt": "-r ../secret.txt"}, "leads out of the project"),
        ({"requirements.txt": "-r link.txt"}, "leads out of the project"),
        ({"requirements.txt": "-c absent.txt"}, "absent.txt is missing"),
        ({"requirements.txt": b"\x80"}, "Cannot read"),
        ({"pyproject.toml": "[project"}, "not valid TOML"),
        ({"uv.lock": ""}, "pyproject.toml is missing"),
    ],
)
def test_a_bad_list(prepare, workspace, files, complaint):
    (workspace.parent / "secret.txt").write_text("canary")
    (workspace / "link.txt").symlink_to("../secret.txt")
    with pytest.raises(SettingsError, match=complaint):
        prepare(files)


def _build(terminal, engine, *arguments, **options):
    terminal.env |= engine.environ
    with feed.build_arguments(engine) as proxies:
        flags = [f"--build-arg={name}={value}" for name, value in proxies.items()]
        command = (*arguments, "image", "build", "python", "--from-project", "--network=host", *flags)
        return terminal.run(*command, **options).stdout.strip()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_lock_file_becomes_an_image(terminal, start, podman_engine, podman_backend):
    (terminal.folder / "pyproject.toml").write_text(PYPROJECT)
    terminal.run("lock", "--system-certs", "--python", sys.executable, program="uv")
    (terminal.folder / "pyproject.toml").write_text(PYPROJECT.replace("==", ">="))
    image = _build(terminal, podman_engine)
    assert image == "localhost/sandbox-kernels/python-course"
    assert start(podman_backend, image=image).value(VERSION) == "2.0.0"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_installed_wheel_builds_images_and_installs_their_kernelspecs(
    terminal, docker_engine, docker_backend
):
    repository, site = Path(__file__).parents[2], terminal.root / "site"
    install = (
        "pip",
        "install",
        "--system-certs",
        "--no-deps",
        f"--python={sys.executable}",
        f"--target={site}",
    )
    terminal.run(*install, repository, program="uv")
    terminal.env["PYTHONPATH"] = str(site)
    where = "from sandbox_kernels import locations; print(locations.shipped('dockers'))"
    dockers = Path(terminal.run("-c", where, program=sys.executable).stdout.strip())
    assert dockers.is_relative_to(site)
    assert sorted(file.parent.name for file in dockers.glob("*/Dockerfile")) == recipes.names()

    program = str(site / "bin/sandbox-kernels")
    (terminal.folder / "requirements.txt").write_text("iniconfig==2.0.0\n")
    image = _build(terminal, docker_engine, program=program)
    terminal.run("install", "sandbox-python-image", "--image", image, program=program)
    terminal.notebook("a.ipynb", VERSION)
    terminal.run("run", "a.ipynb", "--kernel=sandbox-python-image", program=program)
    assert terminal.outputs("a.out.ipynb") == ["'2.0.0'"]
