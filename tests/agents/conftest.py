import pytest

from tests.agents.site import Site


@pytest.fixture
def site(bus, spawn, tmp_path):
    with Site(bus, spawn, tmp_path) as made:
        yield made
