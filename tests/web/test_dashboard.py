"""The dashboard in a real browser, and its API."""

import pytest
import urllib3
from playwright.sync_api import expect, sync_playwright

from pipeline.model.times import SECOND
from pipeline.telemetry import Health, now_ms
from pipeline.web.server import serve
from pipeline.web.view import FleetView
from tests.builders import Lab, live, node, pod, pods, workload
from tests.conftest import fleetscale, json_lines, needing_stack
from tests.stack.install import chromium
from tests.stack.processes import free_port

MARKUP = '"><img src=x onerror=window.hacked=1><script>window.hacked=1<\\script>'


class Shown(Lab):
    """A lab whose engine feeds a view, on the real clock."""

    def __init__(self, view, *objects, **config):
        self._view = view
        super().__init__(*objects, **config)
        view.shards = lambda: {0: self.shard}
        self.ts = now_ms()
        self.put()

    def feed(self, *records):
        with self._view.lock:
            for data in records:
                self._view.see_step(step := self.shard.fold(self.name, data), self.shard)
                self.events += step.out.events
                for event in step.out.events:
                    self._view.see_event(event)


@pytest.fixture
def fleet():
    view = FleetView()
    objects = (
        node("n1"),
        pod(MARKUP, message=MARKUP, nodeSelector={"x": MARKUP}),
        *pods("web", 4),
        workload("train", 1),
    )
    return view, Shown(view, *objects, name="arn:aws:eks:eu/prod+1", pools={"general": live(max=2)})


@pytest.fixture
def page():
    with needing_stack(), sync_playwright() as playwright:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=chromium(), args=quiet)
        page = browser.new_page(http_credentials={"username": "anyone", "password": "sesame"})
        problems = []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
    assert problems == []


def test_pages_link_update_live_and_show_markup_as_text(fleet, page):
    view, lab = fleet
    url, requested = serve(view, ("127.0.0.1", 0), "sesame"), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    expect(page.locator("main")).to_contain_text("general may have at most 2 nodes")
    page.get_by_role("link", name=lab.name).first.click()
    expect(page.locator("main")).to_contain_text(f"pod/shop/{MARKUP}")
    expect(page.locator("main")).to_contain_text("shop/main")
    expect(page.locator("figure")).to_have_count(2)
    page.locator("summary", has_text="no pool has label").click()
    lab.put(pod("newcomer", cpu="99"))
    expect(page.locator("main")).to_contain_text("pod/shop/newcomer")
    expect(page.locator("details[open]")).to_contain_text(f"the scheduler said: {MARKUP}")
    assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)
    page.locator("a[href^=decision]").first.click()
    page.reload()
    expect(page.locator("main")).to_contain_text("Evidence")
    assert all(address.startswith(url) for address in requested)


def test_the_api_needs_its_token_or_a_loopback_name_and_only_reads(fleet):
    guarded, local = serve(fleet[0], ("127.0.0.1", 0), "sesame"), serve(fleet[0], ("127.0.0.1", 0), None)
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


def test_a_silent_watcher_and_a_broken_watch_show_as_stale(fleet):
    view, lab = fleet
    lab.ts -= 60 * SECOND
    lab.send([])
    assert view.status()["clusters"][0]["trouble"] == "watcher silent"
    lab.send([], down=["Pod"])
    assert view.status()["clusters"][0]["trouble"] == "watch down: Pod"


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
