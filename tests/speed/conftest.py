import pytest

from sandbox_kernels.control import spares, template


@pytest.fixture(autouse=True)
def _no_spares_or_templates_are_left():
    yield
    template.close()
    for ending in spares.keep([]):
        ending.join()
