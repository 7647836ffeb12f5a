"""All that is public. Once released, a name here must keep working: add one with care, and never take one away."""

import asyncio
import dataclasses
import inspect
import json
import re
from pathlib import Path

import click
import pytest

import sandbox_kernels
from sandbox_kernels import (
    AsyncSandbox,
    RestrictedModule,
    Sandbox,
    SecurityIssueSeverity,
    SecurityPattern,
    SecurityPolicy,
    cli,
    settings,
)
from sandbox_kernels.client import kernelspecs
from sandbox_kernels.client.api import result, sandbox, snapshot, tables, transfer
from sandbox_kernels.client.mcp.server import make_server
from sandbox_kernels.policy import Finding, Verdict

MANUAL = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
DOCUMENTED = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`[^`\n]+`", MANUAL))))

EXPORTS = """AsyncSandbox RestrictedModule Sandbox SandboxError SandboxProvisioner SandboxStartError
    SecurityIssueSeverity SecurityPattern SecurityPolicy SettingsError"""
METHODS = {
    "run": "code timeout on_output",
    "install": "packages timeout",
    "read_file": "path offset size to",
    "write_file": "path data",
    "list_files": "path recursive",
    "to_notebook": "path",
    "rollback": "snapshot",
    "restore": "snapshot settings",
    "fork": "count",
    **dict.fromkeys(("interrupt", "restart", "close", "usage", "describe"), ""),
    **dict.fromkeys(("pause", "resume", "snapshot", "snapshots"), ""),
}
MEMBERS = [
    (
        result.CellResult,
        "ok stdout stderr result code execution_count seconds outputs images tables error state_lost for_model",
    ),
    (result.CellError, "name value traceback findings"),
    (result.Image, "mime_type data"),
    (tables.Table, "columns rows"),
    (transfer.FileEntry, "path size is_dir"),
    (sandbox.Usage, "memory peak_memory cpu_seconds pids scratch"),
    (snapshot.Snapshot, "id created size image previous problem remove"),
    (Verdict, "ok findings"),
    (Finding, "rule severity line message description remedy blocked"),
    (SecurityPattern, "pattern description severity"),
    (RestrictedModule, "name description severity"),
    (
        SecurityPolicy(),
        """severity_threshold patterns restricted_modules restricted_calls rules extends
        load check is_safe add_pattern add_restricted_module""",
    ),
]
SETTINGS = """backend image command runtime start_timeout memory cpus pids disk cell_timeout max_output
    workspace workspace_mode protect hide expose exclude mounts max_file_size min_free_disk env pass_env env_file
    allow_hosts policy audit_log active_output output_hosts warm preload
    accel vsock guest_kernel guest_initramfs namespace pod_template pod_network"""
COMMANDS = {
    "run": "-o --output -j --jobs --kernel --allow-errors --notebook-timeout --json SETTINGS",
    "install": "--user --sys-prefix --prefix --from --display-name SETTINGS",
    "check": "--policy --json",
    "doctor": "--json SETTINGS",
    "ps": "--json",
    "kill": "",
    "snapshots": "--remove --json",
    "image build": "--backend --base --tag --from-project --build-arg --network --timeout",
    "mcp": "--kernel --max-sandboxes --idle-timeout SETTINGS",
}
TOOLS = {
    "execute_code": "code sandbox timeout",
    "install_packages": "packages sandbox",
    "read_file": "path sandbox offset encoding",
    "write_file": "path content sandbox encoding",
    "list_files": "path sandbox recursive",
    "restart": "sandbox",
    "list_sandboxes": "",
    "close_sandbox": "sandbox",
    "snapshot": "name sandbox",
    "rollback": "name sandbox",
    "fork": "names sandbox",
}


def members(thing):
    fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return {name for name in (*dir(thing), *fields) if not name.startswith("_")}


def commands(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def test_the_exports():
    assert sandbox_kernels.__all__ == EXPORTS.split()
    assert [getattr(sandbox_kernels, name).__name__ for name in sandbox_kernels.__all__] == EXPORTS.split()
    assert list(SecurityIssueSeverity.__members__) == ["SAFE", "LOW", "MEDIUM", "HIGH"]


@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])
def test_a_sandboxs_methods(kind):
    arguments = {name: inspect.signature(getattr(kind, name)).parameters for name in members(kind())}
    assert {name: " ".join(each).removeprefix("self").strip() for name, each in arguments.items()} == METHODS


@pytest.mark.parametrize(("thing", "names"), MEMBERS)
def test_the_members_of_results_and_policies(thing, names):
    assert members(thing) == set(names.split())


def test_the_settings():
    assert set(settings.DECLARED) == set(SETTINGS.split())


def test_the_commands_and_their_options():
    flags = " ".join(f"--{name.replace('_', '-')}" for name in SETTINGS.split())
    found = {
        name: {flag for each in command.params if isinstance(each, click.Option) for flag in each.opts}
        for name, command in commands(cli.main)
    }
    assert found == {name: set(own.replace("SETTINGS", flags).split()) for name, own in COMMANDS.items()}


def test_the_mcp_tools():
    everything = {"backend": "qemu", "image": "any", "workspace_mode": "copy", "allow_hosts": "@pip"}
    tools = asyncio.run(make_server(None, everything, 1, None).list_tools())
    assert {each.name: " ".join(each.input_schema.get("properties", ())) for each in tools} == TOOLS


def test_the_manual_names_all_of_it():
    listed = [EXPORTS, SETTINGS, *METHODS, *COMMANDS, *COMMANDS.values(), *TOOLS]
    names = " ".join([*listed, *(names for _, names in MEMBERS)]).split()
    assert set(names) - DOCUMENTED == {"SETTINGS"}


def test_what_an_installed_kernelspec_names():
    """Kernelspecs on users' disks outlive the release that wrote them."""
    for name, folder in kernelspecs.shipped().items():
        spec = json.loads(Path(folder, "kernel.json").read_bytes())
        argv = f"-P -m sandbox_kernels.gateway --name {name} --spec {{resource_dir}} -f {{connection_file}}"
        assert spec["argv"][1:] == kernelspecs.gateway_argv(name)[1:] == argv.split()
        assert spec["metadata"]["kernel_provisioner"]["provisioner_name"] == "sandbox-provisioner"
