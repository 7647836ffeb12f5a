"""The proxy, a forwarded port and the package layer, in one kernel and its restart."""

from tests.network import rig


def test_listed_hosts_are_reached_and_a_package_survives_a_restart(backend, start, tmp_path):
    rig.wheel(tmp_path / "index", "demo")
    tls, authority = rig.private_authority(tmp_path / "ca")
    with (
        rig.own_settings(),
        rig.files(tmp_path / "index", tls=tls) as index,
        rig.files(tmp_path / "index") as unlisted,
        rig.Server(rig.Echo, "127.0.0.1") as database,
    ):
        kernel = start(
            backend,
            policy="off",
            allow_hosts=["@pip", f"db.localhost:{database.port}"],
            environ={"PIP_INDEX_URL": f"{index.url}/simple", "PIP_CERT": str(authority)},
        )
        assert kernel.value("import socket\n[name for _, name in socket.if_nameindex()]") == ["lo"]
        refused = kernel.run(f"import urllib.request\nurllib.request.urlopen({unlisted.url!r})")
        assert (refused.ename, unlisted.seen) == ("HTTPError", [])
        assert f"add `{unlisted.site}` to the `allow_hosts` setting" in rig.shown(refused)

        assert kernel.run("import demo").ename == "ModuleNotFoundError"
        installed = kernel.run("%pip install demo")
        assert kernel.run("import demo").status == "ok", rig.shown(installed)
        kernel.restart(now=True)
        assert kernel.value("import demo\ndemo.VERSION") == "1"
        assert kernel.run("!demo").stdout.startswith("ran 1")
        assert kernel.value(rig.exchange("db.localhost", database.port)) == "hello ping bye"
