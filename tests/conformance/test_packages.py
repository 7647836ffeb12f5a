"""The package layer, filled from an index of the test's own."""

import importlib.util

from tests.network import rig


def test_a_package_survives_a_restart(backend, start, tmp_path):
    rig.wheel(tmp_path / "index", "demo")
    tls, authority = rig.private_authority(tmp_path / "ca")
    with rig.own_settings(), rig.files(tmp_path / "index", tls=tls) as index:
        environ = {"PIP_INDEX_URL": f"{index.url}/simple", "PIP_CERT": str(authority)}
        kernel = start(backend, policy="off", allow_hosts=["@pip"], environ=environ)
        assert kernel.run("import demo").ename == "ModuleNotFoundError"
        installed = kernel.run("%pip install demo")
        assert kernel.run("import demo").status == "ok", rig.shown(installed)
        kernel.restart(now=True)
        assert kernel.value("import demo\ndemo.VERSION") == "1"
        assert kernel.run("!demo").stdout.startswith("ran 1")
    importlib.invalidate_caches()
    assert importlib.util.find_spec("demo") is None
