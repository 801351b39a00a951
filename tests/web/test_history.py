"""Charts and spending over weeks, from an audit directory and samples that were made on a turned clock."""

import re

import pytest
from playwright.sync_api import expect

from pipeline.audit.index import Index
from pipeline.audit.space import Limits
from pipeline.hosts.embedded import open_engine
from pipeline.model.times import DAY, HOUR, MINUTE, format_time
from pipeline.telemetry import now_ms
from pipeline.web.recorder import Recorder
from pipeline.web.server import serve
from pipeline.web.view import FleetView
from tests import builders
from tests.builders import Lab, node, pod
from tests.stack.processes import wait_for
from tests.web.running import plotted


@pytest.fixture
def past(tmp_path, monkeypatch):
    """200 nodes for three hours, half of each requested."""
    monkeypatch.setattr(builders, "START", now_ms() // HOUR * HOUR - 3 * HOUR)
    names = [f"n{number}" for number in range(200)]
    running = (pod(f"on-{name}", cpu="2", on=name) for name in names)
    lab = Lab(*map(node, names), *running, pools={"general": {"price": 2}})
    lab.wait(now_ms() - lab.ts)
    view = FleetView()
    view.index = Index(tmp_path)
    with open_engine(tmp_path, Limits(), view) as engine:
        engine.store(("lab", record, None) for record in lab.records)
        lab.records.clear()

        def catch_up(*objects):
            lab.wait(now_ms() - lab.ts)
            lab.put(*objects)
            engine.store(("lab", record, None) for record in lab.records)
            lab.records.clear()
            engine.sum_up()
            return view.cluster("lab")

        wait_for(lambda: not catch_up()["stale"], "fresh data")
        while view.index.read_on():
            pass
        yield view, catch_up, serve(view, ("127.0.0.1", 0))


def test_a_small_step_after_a_long_quiet_is_plain_to_see_with_dates_and_values(past, page):
    view, catch_up, url = past
    recorder, now = Recorder(view, view.index), now_ms()
    for moment in range(now - 20 * DAY, now - 7 * HOUR, 5 * MINUTE):
        if not now - 10 * DAY < moment < now - 9 * DAY:
            recorder.turn(moment)
    for moment in range(now - 7 * HOUR, now - HOUR, MINUTE):
        recorder.turn(moment)
    view.index.forget_the_old(now)
    wait_for(lambda: catch_up(*(node(f"new{number}") for number in range(3)))["nodes"] == 203, "three more nodes")
    for moment in range(now - HOUR, now, MINUTE):
        recorder.turn(moment)
    page.goto(f"{url}/history?cluster=lab&range=30d")
    assert plotted(page, "Pool general")["nodes"]["y"] == [200, 200, None, 200, 203, 203]
    page.get_by_role("link", name="24h").click()
    nodes, figure = plotted(page, "Pool general")["nodes"], page.locator("figure", has_text="Pool general")
    assert nodes["x"][1][:13] in (format_time(now - HOUR - slack)[:13] for slack in (0, 5 * MINUTE))
    expect(figure.locator(".ytick")).to_have_text(["200", "201", "202", "203"])
    expect(figure.locator(".xaxislayer-above")).to_contain_text(re.compile(r"[A-Z][a-z]{2} \d+, 20\d\d"))
    box = figure.locator(".nsewdrag").bounding_box()
    figure.scroll_into_view_if_needed()
    page.mouse.move(box["x"] + box["width"] - 3, box["y"] + box["height"] / 2)
    expect(figure.locator(".hoverlayer")).to_contain_text(re.compile(r"20\d\d-\d\d-\d\d \d\d:\d\d.*nodes : 203"))


def test_spending_adds_up_by_cluster_pool_and_team_and_each_node_says_why_it_stays(past, page):
    url = past[2]
    for per, name in (("cluster", "lab"), ("pool", "general")):
        page.goto(f"{url}/money?per={per}&range=24h")
        expect(page.locator("tbody tr")).to_contain_text(
            [re.compile(rf"{name}\s*200\s*292,000.*1,200\s*600", re.DOTALL)]
        )
    page.get_by_role("link", name="team", exact=True).click()
    spent = plotted(page, "Spent each hour, by team")
    assert (set(spent), sum(sum(trace["y"]) for trace in spent.values())) == (
        {"shop", "(not requested)"},
        pytest.approx(1200, 0.01),
    )
    page.goto(f"{url}/cluster?name=lab&filter=n199")
    expect(page.locator("#nodes tbody tr")).to_contain_text([re.compile(r"n199.*50%.*(stays|can go)\s*\w+", re.DOTALL)])
    assert plotted(page, "What is requested of 1 node")["% of CPU"]["y"] == [50]
