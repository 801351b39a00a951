from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import needing_stack
from tests.kueue.scenarios import SCENARIOS
from tests.kueue.site import IS_REAL, open_site
from tests.kueue.team import Team

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(request, kafka, tmp_path_factory):
    """The chosen scenarios share one site, and several run at a time, as teams would."""
    items = (item for item in request.session.items if item.module is request.module)
    chosen = {name: SCENARIOS[name] for name in (item.callspec.params["name"] for item in items)}
    playable = {name: own for name, own in chosen.items() if IS_REAL or not own.needs_real_kueue}
    pools = {name: rules for own in playable.values() for name, rules in own.pools.items()}
    with (
        needing_stack(),
        open_site(tmp_path_factory.mktemp("kueue"), kafka, pools) as site,
        ThreadPoolExecutor(8) as teams,
    ):
        yield {name: teams.submit(own.play, Team(site, name, own.path)) for name, own in playable.items()}


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_ends_right(outcomes, name):
    if name not in outcomes:
        pytest.skip("it needs the real Kueue")
    assert outcomes[name].result() is None
