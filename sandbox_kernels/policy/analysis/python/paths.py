"""What a path comes to: joined, taken apart, or named by a function that gives a well-known folder."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from ..places import HOME, RUNTIME_DIR, SITE_PACKAGES
from ..values import HOLE, UNKNOWN, Value, collection, joined, marks_of, sequence, unknown
from . import names
from .registry import Call, function, method


def path(text: str, marks: int = 0) -> Value:
    return Value(text, marks, names.PATH)


def join_paths(parts: Sequence[Value]) -> Value:
    absolute = [index for index, part in enumerate(parts) if part.text.startswith(("/", "~"))]
    return joined([part for part in parts[absolute[-1] if absolute else 0 :] if part.text], "/")


def path_attribute(owner: Value, attribute: str) -> Value | None:
    if owner.name == names.FILE and attribute == "name":
        return Value(owner.text)
    if owner.name != names.PATH:
        return None
    if attribute == "parent":
        return path(_parent(owner.text), owner.marks)
    if attribute == "parents":
        return Value(owner.text, owner.marks, "<parents>")
    if attribute in ("anchor", "root") and owner.text.startswith(("/", "~")):
        return Value("/")
    if attribute == "path":
        return owner
    return unknown(owner.marks) if attribute in ("name", "stem", "suffix") else None


def _parent(text: str) -> str:
    folder, _, last = text.rpartition("/")
    if HOLE in last or "*" in last:
        return HOLE
    return text + "/.." if last in ("", ".", "..", "~") else folder or ("/" if text[0] == "/" else ".")


@function("os.path.join")
def _path_join(call: Call) -> Value:
    return join_paths(call.arguments)


@function("os.path.dirname")
def _dirname(call: Call) -> Value:
    value = call.argument(0)
    return Value(_parent(value.text), value.marks) if "/" in value.text or value.text == "~" else UNKNOWN


@function("os.path.basename")
def _basename(call: Call) -> Value:
    value = call.argument(0)
    return Value(posixpath.basename(value.text), value.marks) if "/" in value.text else unknown(value.marks)


@function("pathlib.Path")
def _path(call: Call) -> Value:
    return path(join_paths(call.arguments).text or ".", marks_of(call.arguments))


@method("joinpath")
def _joinpath(call: Call) -> Value:
    return path(join_paths([call.receiver, *call.arguments]).text, call.receiver.marks)


@function("os.getcwd os.getcwdb pathlib.Path.cwd pathlib.Path().cwd")
def _cwd(call: Call) -> Value:
    return path(call.cell.memory.cwd)


_FOLDERS = {
    **dict.fromkeys(("pathlib.Path.home", "pathlib.Path().home"), HOME),
    **dict.fromkeys(("site.getusersitepackages", "sysconfig.get_path"), SITE_PACKAGES),
    "distutils.sysconfig.get_python_lib": SITE_PACKAGES,
    "tempfile.gettempdir": "/tmp",
    "IPython.paths.get_ipython_dir": "~/.ipython",
    "IPython.paths.locate_profile": "~/.ipython/profile_default",
    "jupyter_core.paths.jupyter_config_dir": "~/.jupyter",
    "jupyter_core.paths.jupyter_data_dir": "~/.local/share/jupyter",
    "jupyter_core.paths.jupyter_runtime_dir": RUNTIME_DIR,
    **{
        f"{module}.{verb}_connection_file": names.CONNECTION_FILE
        for module in ("ipykernel", "ipykernel.connect", "jupyter_client", "jupyter_client.connect")
        for verb in ("get", "find")
    },
}


@function(" ".join(_FOLDERS))
def _well_known_path(call: Call) -> Value:
    return path(_FOLDERS[call.name]) if call.name.startswith("pathlib") else Value(_FOLDERS[call.name])


@function("tempfile.mkdtemp tempfile.mktemp tempfile.mkstemp tempfile.TemporaryDirectory")
def _temporary_path(call: Call) -> Value:
    text = f"/tmp/{HOLE}{call.cell.position.line}"
    made = Value(text, 0, names.FILE)
    return sequence([made, Value(text)]) if call.name.endswith("mkstemp") else made


@function("site.getsitepackages sysconfig.get_paths")
def _site_folders(_call: Call) -> Value:
    return collection(Value(SITE_PACKAGES))
