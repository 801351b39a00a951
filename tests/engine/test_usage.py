import random

import pytest

from pipeline.model.times import DAY, HOUR, MINUTE, SECOND, parse_time
from tests.builders import GPU, START, Lab, live, node, pod

PRICES = {"general": 0.19, "gpu": 12.24}
POOLS = {name: {"price": price} for name, price in PRICES.items()}


def quiet(lab, duration):
    """Heartbeats, as far apart as still counts."""
    end = lab.ts + duration
    while lab.ts < end:
        lab.ts = min(end, lab.ts + MINUTE)
        lab.send([])


def test_a_price_is_shared_out_by_requests_against_allocatable():
    half = pod("train", cpu="2", on="g1", requests={"memory": "8Gi", GPU: "2"}, metadata={"labels": {"team": "ml"}})
    lab = Lab(node("g1", "gpu", devices={GPU: "4"}), half, pools=POOLS, policy={"team_labels": ["team"]})
    quiet(lab, HOUR)
    rows = [(e["namespace"], e["labels"], e["cost"], e["accelerator_hours"]) for e in lab.of("usage")]
    assert rows == [("shop", {"team": "ml"}, 6.12, 2), (None, {}, 6.12, 2)]


def test_a_week_adds_up_across_restarts_and_listings_and_says_what_is_missing():
    rng, lab, alive = random.Random(1), Lab(pools=POOLS), {}
    owed, dark = 0, 0
    while lab.ts < START + 7 * DAY:
        began, hourly, roll = lab.ts, sum(map(PRICES.get, alive.values())), rng.random()
        if roll < 0.03:
            lab.ts += rng.randint(2, 300) * MINUTE
            dark += lab.ts - began
            lab.relist()
            continue
        quiet(lab, rng.randint(1, 4000) * SECOND)
        if roll < 0.1:
            lab.restart()
        elif roll < 0.2:
            lab.ts += 20 * SECOND
            lab.relist()
        elif roll < 0.55 and alive:
            del alive[name := rng.choice(sorted(alive))]
            lab.delete("Node", name)
        else:
            pool = alive[name := f"n{lab.ts}"] = rng.choice(sorted(PRICES))
            lab.put(node(name, pool), pod(f"p{name}", cpu=f"{rng.randint(1, 5000)}m", on=name))
        owed += hourly * (lab.ts - began) / HOUR
    lab.send([], last=True)
    events = lab.of("usage")
    assert sum(event["cost"] or 0 for event in events) == pytest.approx(owed, rel=1e-6)
    intervals = {(parse_time(e["start"]), parse_time(e["ts"])): e["missing_seconds"] for e in events}
    assert sum(intervals.values()) == dark / SECOND > 0


def test_a_new_price_counts_from_when_it_is_set():
    lab = Lab(node("n1"), pools={"general": {"price": 1}})
    quiet(lab, HOUR // 2 + 30 * SECOND)
    lab.reconfigure(pools={"general": {"price": 3}})
    quiet(lab, HOUR // 2 - 30 * SECOND)
    assert [event["cost"] for event in lab.of("usage")] == [pytest.approx(2 - 1 / 60)]


def test_a_nodes_life_is_told_with_the_decisions_behind_it():
    lab = Lab(node("old"), pod("a", on="old"), pod("web-0"), pools={"general": live(price=2)})
    bought = lab.decision()["id"]
    lab.result("general")
    lab.wait(28 * SECOND)
    lab.put(node("new", ready="False", created=(born := lab.ts + SECOND)))
    lab.wait(9 * SECOND)
    lab.put(node("new", created=born), pod("web-0", on="new"))
    lab.delete("Pod", "web-0")
    lab.relist()
    lab.wait(11 * MINUTE)
    removed = lab.decision()["id"]
    lab.delete("Node", "new")
    lab.put(node("old", ready="Unknown"))
    assert [(e["node"], e["change"], e["boot_seconds"], e["decision"]) for e in lab.of("node")] == [
        ("new", "registered", None, bought),
        ("new", "ready", 40, bought),
        ("new", "gone", None, removed),
        ("old", "down", None, None),
    ]
    assert lab.of("node", change="gone")[0]["lifetime_seconds"] == 672


def test_a_wait_ends_with_its_requests_pool_and_team():
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": {"team": "retail"}}}
    lab = Lab(namespace, pod("web-0"), pools={"general": live()}, policy={"team_labels": ["team"]})
    lab.restart()
    lab.put(node("n1"), pod("web-0", on="n1"))
    (ended,) = lab.of("diagnosis", ended="bound")
    assert (ended["requests"]["cpu"], ended["pool"], ended["labels"]) == (3000, "general", {"team": "retail"})
