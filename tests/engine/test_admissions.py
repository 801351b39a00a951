import pytest

from pipeline.model.names import KUEUE_WORKLOAD
from pipeline.model.times import MINUTE, SECOND
from tests.builders import TEMPLATE, Lab, live, node, pods, workload

POLICY = {"admission_checks": ["capacity"]}


def answers(lab):
    return [(event["state"], event["code"]) for event in lab.of("admission")]


def test_ready_only_when_the_whole_gangs_nodes_are_ready_and_nothing_counts_twice():
    lab = Lab(workload("train", 2), policy=POLICY, pools={"general": live()})
    lab.result("general")
    lab.put(node("n1", created=lab.ts), node("n2", ready="False", created=lab.ts))
    assert answers(lab) == []
    lab.put(node("n2", created=lab.ts))
    assert answers(lab) == [("Ready", "capacity_ready")]
    own = {"annotations": {KUEUE_WORKLOAD: "train"}}
    lab.put(*pods("train", 2, message=None, metadata=own))
    lab.put(workload("train", 2, check="Ready", admitted=True))
    lab.put(*pods("train", 2, metadata=own))
    assert lab.targets() == [2]


def test_an_admitted_gangs_room_stays_reserved_until_its_pods_appear():
    lab = Lab(
        node("n1"),
        workload("first", 1, check="Ready", admitted=True),
        workload("second", 1),
        policy=POLICY,
        pools={"general": live()},
    )
    assert (answers(lab), lab.decision()["target"]) == ([], 2)


CASES = {
    "capped": ({"general": live(max=2)}, "3", ("Retry", "gang_incomplete")),
    "too large for any pool": ({"general": live()}, "64", ("Rejected", "no_pool_fits")),
    "dry run": ({"general": {"max": 1, "template": TEMPLATE}}, "64", ("Ready", "no_live_pool")),
    "only a dry-run pool fits": (
        {"general": live(), "big": {"template": {"allocatable": {"cpu": "64"}}}},
        "64",
        ("Ready", "no_live_pool"),
    ),
}


@pytest.mark.parametrize(("pools", "cpu", "expected"), CASES.values(), ids=list(CASES))
def test_answers_at_once(pools, cpu, expected):
    lab = Lab(workload("train", 3, cpu), policy=POLICY, pools=pools)
    assert (answers(lab), lab.targets()) == ([expected], [0])


def test_a_gang_that_a_busy_node_outside_the_pools_could_hold_is_not_rejected():
    lab = Lab(
        node("big", pool="", cpu="64"),
        *pods("busy", 1, cpu="60", on="big"),
        workload("train", 1, "32"),
        policy=POLICY,
        pools={"general": live()},
    )
    assert answers(lab) == [("Retry", "no_pool_fits")]


def test_retry_when_capacity_fails():
    lab = Lab(workload("train", 2), policy=POLICY, pools={"general": live()})
    lab.result("general", "failed", "provider_error")
    assert [(e["state"], e["retry_after_seconds"]) for e in lab.of("admission")] == [("Retry", 120)]


def test_no_queue_is_blocked_for_longer_than_the_provision_timeout():
    lab = Lab(workload("train", 1), policy=POLICY, pools={"general": live(priority=1), "second": live()})
    lab.result("general")
    lab.wait(15 * MINUTE + 5 * SECOND)
    assert answers(lab) == [("Retry", "provision_timeout")]


def test_of_two_gangs_under_one_cap_the_older_gets_all_of_its_nodes():
    lab = Lab(workload("a", 3), workload("b", 3), policy=POLICY, pools={"general": live(max=4)})
    assert ([e["subject"] for e in lab.of("admission", state="Retry")], lab.targets()) == (["workload/shop/b"], [3])
