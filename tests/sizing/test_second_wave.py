"""Pods that fit several pools may take the nodes meant for pickier ones."""

import pytest

from pipeline.model.names import ZONE
from pipeline.model.times import MINUTE, SECOND
from tests.builders import (
    GPU,
    START,
    TEMPLATE,
    Lab,
    added,
    live,
    node,
    pod,
    pods,
    repelling,
    snapshot,
    verdict_counts,
    workload,
)

PINNED = pods("pinned", 4, nodeSelector={"pool": "a"})
FREE = pods("free", 4)
POOLS = {"a": live(zones=["a"]), "b": live(zones=["b"])}


def test_half_of_the_nodes_in_doubt_wait_and_the_decision_says_why():
    plan = snapshot(PINNED + FREE, pools=POOLS).plan()
    entry = plan.pools["b"].entry()
    assert (added(plan), verdict_counts(plan)) == ({"a": 4, "b": 2}, {"needs_node": 6, "limited": 2})
    assert (entry["wanted"], entry["hold"]["code"], entry["hold"]["pods"]) == (4, "second_wave", 2)
    assert "a new node of a " in entry["hold"]["reason"]


GANG = [workload("train", 4, "3", "Ready", True)]
GANG += pods("free", 4, metadata={"annotations": {"kueue.x-k8s.io/workload": "train"}})
WITH_GPU = {"allocatable": TEMPLATE["allocatable"] | {GPU: "1"}}
LATECOMERS = pods("late", 2, nodeSelector={"pool": "b"}, priority=-1)
BOUGHT_AT_ONCE = {
    "pods that have waited long": (pods("free", 4, created=START - 2 * MINUTE), {}, {}, {}),
    "the policy is off": (FREE, {}, {}, {"second_wave": "0s"}),
    "their pool has the higher priority": (FREE, {}, {"priority": 1}, {}),
    "their pool is cheaper": (FREE, {"price": 2}, {"price": 1}, {}),
    "the other pool has devices": (FREE, {"template": WITH_GPU}, {}, {}),
    "the other pool is a dry run": (FREE, {"actuator": None}, {}, {}),
    "their pool must have the nodes anyway": (FREE, {}, {"min": 4}, {}),
    "they do not fit the other pool": (pods("free", 4, nodeSelector={"pool": "b"}), {}, {}, {}),
    "they are a gang": (GANG, {"max": 4}, {}, {}),
}


@pytest.mark.parametrize(("free", "a", "b", "policy"), BOUGHT_AT_ONCE.values(), ids=list(BOUGHT_AT_ONCE))
def test_nothing_waits_if(free, a, b, policy):
    older = pods("pinned", 4, nodeSelector={"pool": "a"}, priority=1)
    plan = snapshot(older + free, pools={"a": POOLS["a"] | a, "b": POOLS["b"] | b}, policy=policy).plan()
    assert (added(plan), verdict_counts(plan)) == ({"a": 4, "b": 4}, {"needs_node": 8})


def test_nothing_waits_if_another_pod_must_join_one_of_them():
    follower = pod("follower", "100m", affinity=repelling("free", ZONE, "podAffinity"))
    plan = snapshot([*PINNED, *FREE, follower], pools=POOLS).plan()
    assert (added(plan), verdict_counts(plan)) == ({"a": 4, "b": 4}, {"needs_node": 9})


def test_nothing_waits_if_a_limit_stops_other_pods_that_could_take_their_room():
    plan = snapshot(PINNED + FREE + LATECOMERS, pools=POOLS, policy={"max_nodes_total": 8}).plan()
    assert (added(plan), verdict_counts(plan)) == ({"a": 4, "b": 4}, {"needs_node": 8, "limited": 2})


def test_pods_that_wait_do_not_overflow_into_a_counting_pool():
    assert added(snapshot(PINNED + FREE, pools=POOLS | {"market": {"strategy": "count"}}).plan()) == {"a": 4, "b": 2}


@pytest.fixture
def lab():
    lab = Lab(*PINNED, *FREE, pools=POOLS)
    lab.result("a")
    lab.result("b")
    lab.restart()
    lab.wait(30 * SECOND)
    assert (lab.targets("a")[-1], max(lab.targets("b"))) == (4, 2)
    return lab


def arrive(lab, on_a, on_b):
    placed = [(pool, f"{pool}{n}", name) for pool, own in (("a", on_a), ("b", on_b)) for n, name in enumerate(own)]
    nodes = [node(host, pool, zone=pool, created=lab.ts) for pool, host, _ in placed]
    lab.put(*nodes, *(pod(name, on=host) for _, host, name in placed))
    lab.wait(SECOND)
    return lab.decision("a")["target"], lab.decision("b")["target"]


def test_the_rest_is_bought_once_the_pickier_pods_have_their_nodes(lab):
    assert arrive(lab, [f"pinned-{n}" for n in range(4)], ["free-0", "free-1"]) == (4, 4)


def test_no_node_stays_empty_when_pods_took_the_others_nodes(lab):
    assert arrive(lab, ["free-0", "free-1", "pinned-0", "pinned-1"], ["free-2", "free-3"]) == (6, 2)


def test_the_rest_is_bought_after_two_minutes_if_the_nodes_are_late(lab):
    lab.wait(91 * SECOND)
    assert lab.decision("b")["target"] == 4


def test_the_rest_is_bought_when_the_other_pool_fails():
    lab = Lab(*PINNED, *FREE, pools=POOLS)
    lab.result("b")
    lab.result("a", outcome="failed", code="provider_error", after=0)
    assert lab.decision("b")["target"] == 4


def test_more_pods_of_a_waiting_group_get_nodes_at_once(lab):
    lab.put(*pods("free", 10)[4:])
    lab.wait(SECOND)
    assert lab.decision("a")["target"] + lab.decision("b")["target"] >= 12


def test_other_pods_that_arrive_get_nodes_at_once(lab):
    lab.put(*LATECOMERS)
    lab.wait(SECOND)
    assert (lab.decision("b")["target"], lab.verdict("late-0")) in ((4, "needs_node"), (4, "waiting_for_node"))


def test_pods_of_lower_priority_do_not_get_the_room_of_those_that_wait():
    pools = POOLS | {"c": live(zones=["c"], priority=-1)}
    lab = Lab(*PINNED, *FREE, pools=pools, policy={"max_nodes_total": 8})
    assert lab.decision("b")["target"] == 2
    lab.put(*pods("low", 2, nodeSelector={"pool": "c"}, priority=-1))
    lab.wait(SECOND)
    assert [lab.decision(pool)["target"] for pool in pools] == [4, 4, 0]


def test_pods_go_elsewhere_when_their_own_pool_fails():
    lab = Lab(*PINNED, *FREE, pools=POOLS)
    lab.result("a")
    lab.result("b", outcome="failed", code="provider_error", after=0)
    assert lab.decision("a")["target"] >= 6


def test_the_wait_is_no_longer_when_the_api_servers_clock_is_ahead():
    lab = Lab(*PINNED, *pods("free", 4, created=START + 10 * MINUTE), pools=POOLS)
    lab.result("a")
    lab.result("b")
    lab.wait(2 * MINUTE)
    assert lab.targets("b") == [2, 4]


def test_another_pools_min_does_not_get_the_room_of_those_that_wait():
    pools = POOLS | {"c": live(zones=["c"], priority=-1, min=2)}
    assert added(snapshot(PINNED + FREE, pools=pools, policy={"max_nodes_total": 8}).plan()) == {"a": 4, "b": 2}


def test_a_dry_run_advises_each_wave_once():
    lab = Lab(*PINNED, *FREE, pools={name: pool | {"actuator": None} for name, pool in POOLS.items()})
    for index in range(15):
        lab.put(pod(f"huge-{index}", "100"))
        lab.wait(10 * SECOND)
    assert lab.targets("b") == [2, 4]
