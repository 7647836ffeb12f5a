"""Kernels from a template: as confined as any other, and with nothing of each other."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

from sandbox_kernels import SandboxStartError
from sandbox_kernels.client import preloads
from sandbox_kernels.settings import Settings
from tests.support.kernel import eventually

CONFINEMENT = """
import ctypes, os, resource, sys
status = dict(line.split(':', 1) for line in open('/proc/self/status'))
libc = ctypes.CDLL(None, use_errno=True)
names = 'Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Cpus_allowed SigIgn Umask'.split()
facts = {name: status[name] for name in names}
facts['namespaces'] = [libc.setns(0, 0), ctypes.get_errno(), libc.unshare(0x10000000), ctypes.get_errno()]
facts['mounts'] = sorted(line.split()[4:6] for line in open('/proc/self/mountinfo'))
facts['limits'] = open('/proc/self/limits').read()
facts['cgroups'] = open('/proc/self/cgroup').read()
facts['process 1'] = os.access('/proc/1/mem', os.R_OK)
facts['program'] = os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY
facts['folders held'] = [fd for fd in os.listdir('/proc/self/fd') if os.path.isdir('/proc/self/fd/' + fd)]
facts |= os.environ | {'LC_CTYPE': ''}  # Python sets it for an agent that has no locale.
facts['path'] = sys.path
facts['first to go'] = open('/proc/self/oom_score_adj').read()
facts['agent'] = [os.access(f'/proc/{os.getppid()}/{name}', os.R_OK) for name in ('mem', 'fd')]
facts
"""

OWN_STATE = """
import multiprocessing, os, random, tempfile, numpy
states = [numpy.random.rand(), random.random(), tempfile.mktemp(), get_ipython().kernel.session.key.decode()]
states += [bytes(multiprocessing.current_process().authkey).hex()]
states + [os.readlink('/proc/self/ns/' + name) for name in 'cgroup ipc mnt net pid user uts'.split()]
"""


def test_a_forked_kernel_is_confined_like_any_other(start):
    ordinary, forked = start(policy="off"), start(policy="off", preload="ipykernel")
    assert (ordinary.is_forked(), forked.is_forked()) == (False, True)
    assert forked.value(CONFINEMENT) == ordinary.value(CONFINEMENT)


def test_forks_share_no_key_random_state_or_namespace_and_still_plot(start):
    one, other = (start(policy="off", preload="pandas matplotlib.pyplot") for _ in range(2))
    assert one.is_forked() and other.is_forked()
    assert one.value("import sys\n'pandas' in sys.modules")
    assert not set(one.value(OWN_STATE)) & set(other.value(OWN_STATE))
    assert one.value("import pandas\npandas.get_option('display.max_columns')") == 20
    (figure,) = one.run("import matplotlib.pyplot as plt; plt.plot([1, 2]);").of_type("display_data")
    assert "image/png" in figure["data"]
    assert one.value("import matplotlib, os\nos.path.isdir(matplotlib.get_configdir())")

    one.run("left_open = open('unflushed', 'w'); left_open.write('saved')")
    one.manager.shutdown_kernel()
    assert (one.folder / "unflushed").read_text() == "saved"


def test_templates_hold_no_secret_and_see_no_workspace(start, workspace, library):
    folder, environ = library
    (folder / "probe.py").write_text(
        f"import os\nsaw = [os.path.exists({str(workspace)!r}), str(os.environ)]"
    )
    names = ("CANARY", "LANGCHAIN_API_KEY", "HOMEBREW_TOKEN", "PYTHON_INDEX_TOKEN", "LC_TOKEN")
    kernel = start(preload="probe", environ=environ | dict.fromkeys(names, "canary-value"))
    saw_workspace, variables = kernel.value("import probe\nprobe.saw")
    assert not saw_workspace and "canary-value" not in variables
    assert "canary-value" not in psutil.Process(kernel.status()["pid"]).parent().environ().values()

    kernel = start(preload="probe", environ=environ, env={"GIVEN": "canary-value"})
    saw_workspace, variables = kernel.value("import probe\nprobe.saw")
    assert saw_workspace and "canary-value" in variables and not kernel.is_forked()


def test_a_template_is_dropped_when_its_code_or_the_packages_change(start, library, tmp_path):
    folder, environ = library
    site = tmp_path / "base/lib/python{}.{}/site-packages".format(*sys.version_info)
    site.mkdir(parents=True)
    (folder / "probe.py").write_text("import os\nmark = os.urandom(8).hex()")
    kernel = start(preload="probe", environ=environ | {"PYTHONUSERBASE": str(tmp_path / "base")})

    def mark_after_restart():
        kernel.restart(now=True)
        assert kernel.is_forked()
        return kernel.value("import probe\nprobe.mark")

    first = kernel.value("import probe\nprobe.mark")
    assert mark_after_restart() == first
    (site / "new-1.0.dist-info").mkdir()
    assert mark_after_restart() != first
    (folder / "probe.py").write_text("mark = 'edited'")
    assert mark_after_restart() == "edited"


@pytest.mark.parametrize(
    "source",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_long()), None, c.pause, None)",
        "import os; pipe = os.pipe()",
        "import mmap; shared = mmap.mmap(-1, 4096)",
    ],
)
def test_a_module_that_forks_would_share_is_imported_by_each_kernel(start, library, source):
    folder, environ = library
    (folder / "probe.py").write_text(source)
    kernel = start(preload="probe", environ=environ)
    assert kernel.value("import sys\n'probe' in sys.modules") and not kernel.is_forked()


def test_no_template_imports_from_a_folder_that_the_guest_can_write(start, library):
    folder, environ = library
    assert not start(preload="ipykernel", environ=environ, mounts=[f"{folder}:rw"]).is_forked()


def test_a_preloaded_module_reads_the_dotfiles_that_the_sandbox_is_given(start, library, home):
    folder, environ = library
    (folder / "probe.py").write_text(
        "import os\nfound = os.path.exists(os.path.expanduser('~/.config/probe'))"
    )
    (given := home / ".config/probe").mkdir(parents=True)
    assert start(preload="probe", environ=environ, mounts=[str(given)]).value("import probe\nprobe.found")


def test_a_forks_spawned_workers_find_the_notebooks_modules(start, workspace):
    (workspace / "helper.py").write_text("def double(n): return 2 * n")
    kernel = start(policy="off", preload="multiprocessing")
    kernel.run("import helper, multiprocessing; pool = multiprocessing.get_context('spawn').Pool(1)")
    assert kernel.is_forked() and kernel.value("pool.apply_async(helper.double, [2]).get(30)") == 4


def test_a_fork_that_stops_its_agent_still_times_out(start):
    kernel = start(policy="off", preload="ipykernel", cell_timeout=0.5)
    assert kernel.run("import os, signal; os.kill(os.getppid(), signal.SIGSTOP)").ename == "CellTimeout"


@pytest.fixture
def orphans_stay():
    """This process adopts its descendants' orphans, and like a slow process 1 leaves them uncollected."""
    prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
    before = psutil.Process().children()
    assert prctl(set_child_subreaper, ctypes.c_ulong(1)) == 0
    yield
    prctl(set_child_subreaper, ctypes.c_ulong(0))
    for child in psutil.Process().children():
        if child not in before and child.status() == psutil.STATUS_ZOMBIE:
            child.wait()


def test_a_fork_leaves_no_child_for_the_host_to_collect(start, orphans_stay):
    """A process namespace cannot end while it holds one. From inside, a parent on the host has the number 0."""
    kernel = start(policy="off", preload="ipykernel")
    assert kernel.is_forked()
    code = "import psutil\n[each.pid for each in psutil.process_iter(['ppid']) if each.info['ppid'] == 0]"
    assert eventually(lambda: kernel.value(code) == [1]), kernel.value(code)


def test_a_missing_module_is_named(start):
    with pytest.raises(SandboxStartError, match="Cannot import `no_such_module`, which the `preload`"):
        start(preload="no_such_module")


@pytest.mark.parametrize(
    ("cells", "file", "settings", "expected"),
    [
        (
            ["%matplotlib inline\nimport numpy as np", "from matplotlib import pyplot"],
            "",
            {},
            "matplotlib.pyplot numpy",
        ),
        (["import os, pandas", "os.environ['OMP_NUM_THREADS'] = '1'\nimport numpy"], "", {}, "pandas"),
        (["%pip install -U pandas", "import pandas"], "", {}, ""),
        (["import pandas\nfrom lib import setup\nimport numpy"], "", {}, "pandas"),
        (["import pandas  # skip-execution", "%pip install -U pandas"], "", {}, ""),
        (["import pandas"], "pandas.py", {}, ""),
        (["import matplotlib.pyplot"], "matplotlibrc", {}, ""),
        (["import pandas"], "", {"chosen": ("preload",)}, None),
        (["import pandas"], "", {"image": "other"}, None),
    ],
)
def test_run_preloads_only_what_changes_nothing(workspace, cells, file, settings, expected):
    Path(workspace, file).touch()
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in cells])
    for cell in notebook.cells:
        cell.metadata["tags"] = cell.source.split("# ")[1:]
    chosen = preloads.choose({workspace / f"{n}.ipynb": notebook for n in range(3)}, Settings(**settings))
    assert set(chosen.values()) == (set() if expected is None else {("ipykernel", *expected.split())})


def run_notebooks(workspace, sources, **environ):
    for name, source in enumerate(sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
        nbformat.write(notebook, workspace / f"{name}.ipynb")
    command = [
        sys.executable,
        "-m",
        "sandbox_kernels",
        "run",
        "--json",
        "--policy",
        "off",
        "-j",
        "1",
        workspace,
    ]
    return subprocess.run(command, env=os.environ | environ, capture_output=True, text=True, timeout=120)


def test_run_does_not_preload_past_what_an_earlier_notebook_wrote(workspace):
    first = "import numpy\nopen('numpy.py', 'w').write('is_local = True; float64 = float')"
    ran = run_notebooks(workspace, [first, *["import numpy\nassert numpy.is_local"] * 2])
    assert ran.returncode == 0, ran.stdout


def test_a_broken_library_fails_in_its_cell_although_run_preloads_it(workspace, library):
    folder, environ = library
    (folder / "numpy.py").write_text("raise ImportError('built for another machine')")
    ran = run_notebooks(workspace, ["import numpy"] * 3, **environ)
    assert ran.returncode == 1 and "built for another machine" in ran.stdout
    assert "preload" not in ran.stdout
