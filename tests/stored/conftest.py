from tests.sync.conftest import host, pair  # noqa: F401
