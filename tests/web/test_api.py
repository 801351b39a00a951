"""The dashboard's API, its probes and its metrics."""

import orjson
import pytest
import urllib3

from pipeline import summaries
from pipeline.audit.index import Index
from pipeline.audit.space import Limits
from pipeline.hosts.embedded import open_engine
from pipeline.model.times import SECOND
from pipeline.telemetry import Health, now_ms
from pipeline.web.server import serve
from pipeline.web.view import FleetView
from tests.builders import Lab, live, node, pods, workload
from tests.conftest import fleetscale, json_lines
from tests.stack.processes import free_port


class Shown(Lab):
    """A lab whose records also go to an engine behind a view, on the real clock."""

    def __init__(self, engine, *objects, **config):
        self._engine = engine
        super().__init__(*objects, **config)
        self.ts = now_ms()
        self.put()

    def feed(self, *records):
        self._engine.store((self.name, data, None) for data in records)
        self._engine.sum_up()
        return super().feed(*records)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(summaries, "REPEAT_SECONDS", -10)
    view, objects = FleetView(), (node("n1"), *pods("web", 4), workload("train", 1))
    view.index = Index(tmp_path)
    with open_engine(tmp_path, Limits(), view) as engine:
        yield view, Shown(engine, *objects, name="arn:aws:eks:eu/prod+1", pools={"general": live(max=2)})


def test_a_clusters_document_has_its_decisions_explanation_and_queues(fleet):
    view, lab = fleet
    view.index.read_on()
    url = serve(view, ("127.0.0.1", 0))
    document = orjson.loads(urllib3.request("GET", f"{url}/api/v1/cluster", fields={"name": lab.name}).data)
    assert (document["explanation"]["found"], document["queues"][0]["queue"]) == (True, "shop/main")
    decision = urllib3.request("GET", f"{url}/api/v1/decision", fields={"id": lab.decision()["id"]})
    assert document["decisions"][0] == orjson.loads(decision.data) == lab.decision() | {"results": []}
    assert urllib3.request("GET", f"{url}/api/v1/explain?subject=a/b/c/d").status == 400


def test_the_api_needs_its_token_or_a_loopback_name_and_only_reads(fleet):
    guarded, local = serve(fleet[0], ("127.0.0.1", 0), lambda: "sesame"), serve(fleet[0], ("127.0.0.1", 0))
    assert urllib3.request("GET", guarded, headers={"Authorization": "Bearer wrong"}).status == 401
    assert urllib3.request("GET", local, headers={"Host": "rebound.example"}).status == 403
    assert urllib3.request("POST", f"{local}/api/v1/status").status == 405
    assert "wants its token" in fleetscale("status", "--server", guarded, status=2).stderr
    assert (
        " general  live  1        2"
        in fleetscale("status", "--server", guarded, env={"FLEETSCALE_TOKEN": "sesame"}).stdout
    )
    (document,) = json_lines(fleetscale("explain", "pod/web-3", "--server", local, "-o", "json").stdout)
    assert [item["verdict"] for item in document["items"]] == ["limited"]


def test_a_silent_watcher_and_a_broken_watch_show_as_stale(fleet, monkeypatch):
    view, lab = fleet
    lab.ts -= 60 * SECOND
    lab.send([])
    assert view.clusters()[0]["trouble"] == "watcher silent"
    lab.send([], down=["Pod"])
    assert view.clusters()[0]["trouble"] == "watch down: Pod"
    monkeypatch.setattr("pipeline.web.view.now_ms", lambda: now_ms() + 30 * SECOND)
    assert view.clusters()[0]["trouble"] == "no news from the agents"


def test_probes_and_metrics_tell_the_truth(fleet, monkeypatch):
    health, port = Health(), free_port()
    health.serve(("127.0.0.1", port))

    def get(path):
        return urllib3.request("GET", f"http://127.0.0.1:{port}/{path}", retries=False)

    assert (get("healthz").status, get("readyz").status) == (200, 503)
    health.obstacle = lambda: None
    assert get("readyz").status == 200
    assert (
        f'fleetscale_pool_held{{cluster="{fleet[1].name}",code="max",pool="general"}} 1.0'
        in get("metrics").data.decode()
    )
    fleet[1].delete("Pod", *(f"web-{n}" for n in range(4)))
    assert 'code="max"' not in get("metrics").data.decode()
    monkeypatch.setattr("pipeline.telemetry.STALL_SECONDS", -1)
    assert (get("healthz").status, get("readyz").status) == (503, 503)
