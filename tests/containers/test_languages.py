"""The shipped images run real notebooks through nbclient, from the shipped kernelspecs."""

import asyncio
import base64
import json

import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from sandbox_kernels import locations
from sandbox_kernels.images.oci import recipes
from tests.containers.rig import images

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KERNELSPECS = locations.shipped("kernelspecs")
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


class Interrupting(NotebookClient):
    """Presses the stop button when a cell prints `asleep`."""

    def process_message(self, msg, cell, cell_index):
        if "asleep" in msg["content"].get("text", ""):
            self.pressed = asyncio.ensure_future(self.km.interrupt_kernel())
        return super().process_message(msg, cell, cell_index)


@pytest.fixture
def execute(docker_engine, workspace, monkeypatch):
    def execute(image, spec, *sources):
        images.shipped(docker_engine, image)
        monkeypatch.setenv("DOCKER_HOST", docker_engine.environ["DOCKER_HOST"])
        specs = KernelSpecManager(kernel_dirs=[str(KERNELSPECS)])
        manager = AsyncKernelManager(kernel_name=spec, kernel_spec_manager=specs)
        notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
        client = Interrupting(notebook, manager, allow_errors=True, timeout=60)
        client.execute(cwd=str(workspace), cleanup_kc=True)
        return notebook.cells

    return execute


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


def picture(cell):
    (found,) = [output.data["image/png"] for output in cell.outputs if "image/png" in output.get("data", ())]
    data = base64.b64decode(found)
    assert data.startswith(b"\x89PNG")
    return data


def errors(cell):
    return [output.ename for output in cell.outputs if output.output_type == "error"]


@pytest.fixture
def forbidding(tmp_path, monkeypatch):
    """A policy that refuses the word `forbidden`, in any language."""
    (file := tmp_path / "policy.toml").write_text('[[patterns]]\npattern = "forbidden"\nseverity = "high"')
    monkeypatch.setenv("SANDBOX_KERNELS_POLICY", str(file))


def test_r(execute, workspace, forbidding):
    (workspace / "data.csv").write_text("x\n40\n2\n")
    total, plot, asleep, refused, after = execute(
        "r",
        "sandbox-r",
        'kept <- sum(read.csv("data.csv")$x); writeLines("é", "out.txt"); cat(kept)',
        "plot(cars)",
        'cat("asleep\\n"); flush.console(); Sys.sleep(600); kept <- 0',
        "kept <- forbidden <- 0",
        "cat(kept)",
    )
    assert printed(total) == printed(after) == "42"
    assert (workspace / "out.txt").read_text("utf-8") == "é\n"
    assert len(picture(plot)) > 5000
    assert printed(asleep) == "asleep\n"
    assert errors(refused) == ["PolicyViolation"]
    assert refused.execution_count + 1 == after.execution_count == 5


def test_bash(execute, workspace, forbidding):
    total, plot, asleep, refused, after = execute(
        "bash",
        "sandbox-bash",
        "kept=$(echo '40 + 2' | bc); echo é > out.txt; echo $kept",
        f"echo {PIXEL} | base64 --decode | display",
        "sh -c 'echo asleep; exec sleep 600' && kept=0",
        "kept=forbidden",
        "echo $kept",
    )
    assert printed(total) == printed(after) == "42\n"
    assert (workspace / "out.txt").read_text("utf-8") == "é\n"
    assert picture(plot) == base64.b64decode(PIXEL)
    assert printed(asleep).startswith("asleep\n")
    assert errors(refused) == ["PolicyViolation"]
    assert refused.execution_count + 1 == after.execution_count == 5


def test_python(execute):
    plot, widget = execute(
        "python",
        "sandbox-python-image",
        "import numpy, pandas\npandas.Series(numpy.arange(5)).plot();",
        "import ipywidgets\nipywidgets.IntSlider(7)",
    )
    assert len(picture(plot)) > 5000
    assert "application/vnd.jupyter.widget-view+json" in widget.outputs[0].data


def test_each_image_has_a_kernelspec():
    specs = [json.loads(file.read_text()) for file in KERNELSPECS.glob("*/kernel.json")]
    named = {spec["metadata"]["kernel_provisioner"]["config"].get("image") for spec in specs}
    assert named - {None} == {recipes.PREFIX + name for name in recipes.names()}
