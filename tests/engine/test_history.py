"""Rules that need the past."""

import pytest

from pipeline.model.names import REMOVAL, ZONE
from pipeline.model.times import DAY, HOUR, MINUTE, SECOND, format_time
from tests.builders import GPU, START, TEMPLATE, Lab, live, node, pod, pods, repelling, spread, verdict_counts
from tests.judge.scenario import Scenario

NOT_READY = [{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]
ZONED = ["zone-a", "zone-b", "zone-c"]

DEMANDS = {
    "plain": pods("web", 7, cpu="1300m"),
    "anti-affine": pods("web", 4, cpu="100m", affinity=repelling("web")),
    "spread": pods("web", 7, cpu="900m", topologySpreadConstraints=spread("web")),
    "mixed": [
        *pods("big", 3, cpu="2500m"),
        *pods("fat", 5, cpu="300m", requests={"memory": "9Gi"}),
        *pods("web", 3, cpu="1", affinity=repelling("web")),
    ],
}


@pytest.mark.parametrize("demand", DEMANDS.values(), ids=list(DEMANDS))
def test_evaluating_again_before_nodes_join_asks_for_nothing_more(demand):
    lab = Lab(pools={"general": live(priority=5, zones=ZONED), "fallback": live(zones=ZONED)})
    lab.put(*demand)
    asked = lab.decision()["target"]
    lab.wait(10 * SECOND)
    lab.result("general")
    for index in range(asked):
        lab.put(node(f"n{index}", ready="False", created=lab.ts, zone=ZONED[index % 3], taints=NOT_READY))
    lab.wait(2 * MINUTE)
    assert (lab.targets(), lab.targets("fallback")) == ([0, asked], [0])
    assert verdict_counts(lab.plan()) == {"waiting_for_node": len(demand)}


@pytest.mark.parametrize("seed", [30, 32, 41, 56, 62, 74, 75, 78, 86, 88, 94, 101, 282, 632, 644])
def test_a_tight_packing_of_many_rules_is_not_bought_for_again(seed):
    scenario = Scenario(seed, with_hardware=False)
    lab = Lab(*scenario.daemon_sets, pools={pool.name: live(**pool.config(), max=500) for pool in scenario.pools})
    demand = [own for own in scenario.running + scenario.pending if "volumes" not in own["spec"]]
    young = {"creationTimestamp": format_time(START)}
    lab.put(*(own | {"metadata": own["metadata"] | young, "status": pod("refused")["status"]} for own in demand))
    asked = {pool.name: lab.decision(pool.name)["target"] for pool in scenario.pools}
    for pool in scenario.pools:
        if asked[pool.name]:
            lab.result(pool.name)
        for index in range(asked[pool.name]):
            booting = pool.node(f"{pool.name}-{index}", pool.zones[index % len(pool.zones)])
            lab.put(booting | {"status": booting["status"] | {"conditions": [{"type": "Ready", "status": "False"}]}})
        lab.restart()
    lab.wait(MINUTE)
    assert {name: max(lab.targets(name)) for name in asked} == asked


@pytest.mark.parametrize(("fallback_max", "others_wait"), [(5, "waiting_for_node"), (0, "limited")])
def test_urgent_pods_get_the_upcoming_nodes_of_a_full_pool(fallback_max, others_wait):
    pools = {"general": live(max=2, priority=1), "fallback": live(max=fallback_max)}
    lab = Lab(pod("web"), pod("job", "2500m"), pools=pools)
    lab.result("general")
    lab.put(*pods("urgent", 2, priority=100, nodeSelector={"pool": "general"}))
    lab.wait(5 * SECOND)
    verdicts = {pod.key: verdict.name for verdict, own in lab.plan().verdicts() for pod in own}
    assert (verdicts["shop/urgent-1"], verdicts["shop/web"]) == ("waiting_for_node", others_wait)


def test_an_urgent_pod_gets_the_zone_that_an_upcoming_node_held_for_its_rival():
    pools = {"a": live(zones=["a"]), "b": live(zones=["b"])}
    lab = Lab(pod("web"), pod("job", nodeSelector={"pool": "b"}), pools=pools)
    lab.result("a")
    lab.result("b")
    lab.put(pod("db", priority=100, nodeSelector={ZONE: "a"}, affinity=repelling("web", ZONE)))
    lab.wait(5 * SECOND)
    assert (lab.targets("a"), lab.targets("b"), lab.verdict("db")) == ([1], [1, 2], "waiting_for_node")


@pytest.mark.parametrize(
    "lack",
    [{"taints": [{"key": "node.cilium.io/agent-not-ready", "effect": "NoSchedule"}], "devices": {GPU: "4"}}, {}],
    ids=["startup taint", "no GPU yet"],
)
def test_a_ready_node_that_is_still_starting_is_not_bought_twice(lack):
    lab = Lab(pools={"general": live(template={"allocatable": TEMPLATE["allocatable"] | {GPU: "4"}})})
    lab.put(pod("train", requests={GPU: "4"}))
    lab.result("general")
    lab.put(node("n1", created=lab.ts, **lack))
    lab.wait(5 * MINUTE)
    assert (lab.targets(), lab.verdict("train")) == ([0, 1], "waiting_for_node")


def test_a_remembered_device_is_awaited_too():
    lab = Lab(node("old", devices={GPU: "4"}), pools={"general": live(template={})})
    lab.delete("Node", "old")
    lab.put(pod("train", requests={GPU: "4"}))
    lab.result("general")
    lab.put(node("n1", created=lab.ts))
    assert (lab.decision()["target"], lab.verdict("train")) == (1, "waiting_for_node")


def test_nodes_that_never_come_time_out_back_off_and_fall_to_the_next_pool():
    lab = Lab(pools={"general": live(priority=5), "fallback": live()})
    lab.put(*pods("web", 2))
    lab.result("general")
    lab.wait(14 * MINUTE)
    assert lab.targets("fallback") == [0]
    lab.wait(MINUTE + 5 * SECOND)
    assert lab.targets("fallback") == [0, 2]
    assert (lab.decision()["target"], lab.decision()["withdraw"], lab.decision()["apply"]) == (0, 2, True)


def test_backoff_doubles_to_thirty_minutes():
    lab = Lab(pod("web"), pools={"general": live()})
    pauses = []
    for _ in range(5):
        lab.result("general", "failed", "provider_error")
        failed_at = lab.ts
        assert (lab.decision()["code"], lab.verdict("web")) == ("backoff", "limited")
        while lab.decision()["action"] != "scale_up":
            lab.wait(5 * SECOND)
        pauses.append(round((lab.ts - failed_at) / MINUTE))
    assert pauses == [5, 10, 20, 30, 30]


def test_a_booting_node_backs_off_only_if_it_times_out():
    for deleted, code in ((True, "pending_pods"), (False, "backoff")):
        lab = Lab(pod("web"), pools={"general": live()})
        lab.result("general")
        lab.put(node("n1", ready="False", created=lab.ts))
        lab.delete("Node", "n1") if deleted else lab.wait(15 * MINUTE + 5 * SECOND)
        assert lab.decision()["code"] == code


def test_a_label_that_real_nodes_lack_costs_one_node_in_twelve_hours():
    lab = Lab(pools={"general": live(template=TEMPLATE | {"labels": {"disk": "ssd"}})})
    lab.put(pod("db", nodeSelector={"disk": "ssd"}))
    lab.result("general")
    lab.put(node("n1", created=lab.ts))
    lab.wait(11 * MINUTE)
    assert lab.decision()["remove"] == ["n1"]
    lab.result("general", code="removed", action="scale_down", removed=["n1"])
    lab.delete("Node", "n1")
    lab.restart()
    lab.wait(12 * HOUR)
    assert (lab.targets(), lab.decision()["code"]) == ([0, 1, 0], "purchase_failed")
    lab.reconfigure(pools={"general": live(max=9, template=TEMPLATE | {"labels": {"disk": "ssd"}})})
    assert lab.decision()["target"] == 1


def test_a_node_that_others_filled_is_no_failed_purchase():
    lab = Lab(pod("web"), pools={"general": live()})
    lab.result("general")
    lab.put(node("n1", created=lab.ts), pod("other", on="n1"))
    lab.wait(MINUTE)
    assert lab.targets() == [1, 2]


def test_nodes_that_keep_landing_in_the_wrong_zone_stop_the_buying():
    lab = Lab(
        node("n0", zone="zone-a"),
        pod("db", nodeSelector={"topology.kubernetes.io/zone": "zone-b"}),
        pools={"general": live(zones=ZONED[:2])},
    )
    lab.result("general")
    lab.put(node("n1", created=lab.ts, zone="zone-a"))
    lab.wait(5 * MINUTE)
    assert (lab.targets(), lab.decision()["code"]) == ([2], "purchase_failed")


def test_freed_room_that_the_scheduler_has_not_retried_buys_nothing():
    lab = Lab(node("n1"), pod("old", on="n1"), pod("small", cpu="1", on="n1"), pools={"general": live()})
    lab.objects["Pod", "web"] = pod("web")
    lab.send(lab.slimmer.put("Pod", pod("web")) + lab.slimmer.delete("Pod", pod("old")))
    lab.wait(25 * SECOND)
    assert (lab.targets(), lab.verdict("web")) == ([1], "fits_existing")


GUARDS = {
    "all pass": ([], "0/1 nodes are available: 1 node(s) exceed max volume count.", 2, None),
    "stale message": ([], "0/7 nodes are available: 7 Insufficient cpu.", 1, "stale_message"),
    "upcoming": (
        [node("n2", ready="False", created=START)],
        "0/2 nodes are available: 2 Insufficient cpu.",
        2,
        "nodes_upcoming",
    ),
    "recently down": (
        [node("n2", ready="Unknown", created=START - MINUTE)],
        "0/2 nodes are available: 2 Insufficient cpu.",
        2,
        "nodes_unsettled",
    ),
    "fresh node": ([node("n2")], "0/2 nodes are available: 2 Insufficient cpu.", 2, "fresh_node_refused"),
    "no node would cure it": ([], "0/1 nodes are available: 1 pod group is not ready.", 1, None),
}


@pytest.mark.parametrize(("others", "message", "target", "hold"), GUARDS.values(), ids=list(GUARDS))
def test_a_pod_that_fits_and_stays_refused_earns_one_node_if_the_guards_pass(others, message, target, hold):
    lab = Lab(
        node("n1"),
        pod("busy", cpu="1", on="n1"),
        *others,
        *pods("web", 2, cpu="1", message=message),
        pools={"general": live()},
    )
    lab.wait(40 * SECOND)
    assert (lab.decision()["target"], (lab.decision()["hold"] or {}).get("code")) == (target, hold)


def test_a_pool_grows_from_zero_by_its_remembered_template_after_a_restart_and_a_relisting():
    daemon = {"ownerReferences": [{"kind": "DaemonSet", "name": "logs", "uid": "ds", "controller": True}]}
    lab = Lab(node("n1", cpu="8"), pod("logs", cpu="1", on="n1", metadata=daemon), pools={"general": live(template={})})
    leaving = node("n1", cpu="8")
    leaving["spec"]["unschedulable"] = True
    lab.put(leaving)
    lab.delete("Pod", "logs")
    lab.delete("Node", "n1")
    lab.restart()
    lab.relist()
    lab.put(*pods("web", 4, cpu="4"), *pods("api", 2, cpu="3"))
    assert lab.decision()["target"] == 4


@pytest.mark.parametrize("trouble", ["silence", "watch down"])
def test_an_hour_without_a_healthy_watcher_causes_no_removal_and_no_timeout(trouble):
    lab = Lab(
        node("idle", pool="other"),
        pod("web", nodeSelector={"pool": "general"}),
        pools={"general": live(), "other": live()},
    )
    lab.result("general")
    seen = len(lab.events)
    if trouble == "silence":
        lab.ts += HOUR
        lab.relist()
    else:
        lab.wait(HOUR, down=["Pod"])
    lab.wait(MINUTE)
    assert [(event["kind"], event["missing_seconds"] >= 3600) for event in lab.events[seen:]] == [("usage", True)]
    lab.wait(10 * MINUTE)
    assert lab.decision("other")["remove"] == ["idle"]


def test_a_live_pool_gets_the_demand_beside_a_preferred_dry_run_pool():
    lab = Lab(pools={"advice": {"priority": 9, "template": TEMPLATE}, "general": live(), "second": live()})
    lab.put(*pods("web", 2))
    lab.put(pod("other", cpu="100m"))
    lab.wait(2 * MINUTE)
    assert (lab.targets("advice"), max(lab.targets("general")) + max(lab.targets("second"))) == ([0], 2)


def test_an_unanswered_decision_is_issued_again_while_it_is_wanted():
    lab = Lab(pod("web"), pools={"general": live()})
    lab.wait(65 * SECOND)
    assert len({event["id"] for event in lab.of("decision", apply=True, target=1)}) == 3
    lab.delete("Pod", "web")
    lab.wait(2 * MINUTE)
    assert (len(lab.of("decision", apply=True)), lab.decision()["target"]) == (3, 0)


def test_nodes_that_the_provider_already_wants_count_as_upcoming():
    lab = Lab(pod("web"), pools={"general": live()})
    lab.result("general", after=3)
    lab.put(*pods("api", 2))
    assert (lab.decision()["target"], lab.decision()["apply"], lab.verdict("api-1")) == (3, False, "waiting_for_node")


def test_a_removed_node_that_lingers_is_not_counted_in_the_providers_size():
    lab = Lab(node("n1"), node("n2"), pod("busy", on="n2"), pools={"general": live()})
    lab.wait(11 * MINUTE)
    lab.put(node("n1", taints=[{"key": REMOVAL, "effect": "NoSchedule"}]))
    lab.result("general", code="removed", action="scale_down", removed=["n1"])
    lab.put(pod("web"))
    assert (lab.decision()["target"], lab.decision()["provider_size"]) == (3, 2)


PROTECTIONS = {
    "nothing": ({}, [], {}, ["n1"]),
    "scale_in off": ({}, [], {"scale_in": False}, []),
    "min": ({}, [], {"min": 1}, []),
    "node annotation": ({"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}}, [], {}, []),
    "expendable pod": ({}, [pod("low", on="n1", priority=-20)], {}, ["n1"]),
    "pod annotation": (
        {},
        [pod("low", on="n1", priority=-20, metadata={"annotations": {"karpenter.sh/do-not-disrupt": "true"}})],
        {},
        [],
    ),
    "pod being deleted": (
        {},
        [pod("low", on="n1", priority=-20, metadata={"deletionTimestamp": "2027-01-04T12:00:00Z"})],
        {},
        [],
    ),
    "a pod fits it": ({}, [pod("web", message="pod group is not ready")], {}, []),
}


@pytest.mark.parametrize(("fields", "others", "rules", "removed"), PROTECTIONS.values(), ids=list(PROTECTIONS))
def test_an_idle_node_goes_unless_something_keeps_it(fields, others, rules, removed):
    lab = Lab(node("n1", **fields), *others, pools={"general": live(**rules)})
    lab.wait(9 * MINUTE)
    assert lab.decision()["remove"] == []
    lab.wait(2 * MINUTE)
    assert lab.decision()["remove"] == removed


def test_a_pod_that_comes_and_goes_between_rounds_restarts_the_idle_timer():
    lab = Lab(node("n1"), pools={"general": live()})
    lab.wait(9 * MINUTE)
    lab.send(lab.slimmer.put("Pod", pod("job", on="n1")) + lab.slimmer.delete("Pod", pod("job")))
    lab.wait(9 * MINUTE)
    assert lab.targets() == [1]


def test_at_most_ten_nodes_go_at_once_from_the_largest_zones():
    lab = Lab(
        *(node(f"a{n}", zone="a") for n in range(12)),
        *(node(f"b{n}", zone="b") for n in range(2)),
        pools={"general": live(max=20)},
    )
    lab.wait(11 * MINUTE)
    assert [name[0] for name in lab.decision()["remove"]] == ["a"] * 10


def test_a_dead_empty_node_goes_after_twenty_minutes():
    lab = Lab(node("n1"), pools={"general": live()})
    lab.put(node("n1", ready="Unknown"))
    lab.wait(19 * MINUTE)
    assert lab.decision()["remove"] == []
    lab.wait(2 * MINUTE)
    assert lab.decision()["remove"] == ["n1"]


def test_a_counting_pool_does_not_buy_again_for_a_pod_that_its_new_node_refused():
    market = live(strategy="count", template={})
    lab = Lab(node("m1"), pod("busy", on="m1"), pod("huge", cpu="9"), pools={"general": market})
    lab.result("general")
    lab.put(node("m2", created=lab.ts), pod("huge", cpu="9", message="0/2 nodes are available: 2 Insufficient cpu."))
    lab.wait(11 * MINUTE)
    lab.delete("Node", "m2")
    lab.put(pod("huge", cpu="9"))
    lab.wait(DAY // 2)
    assert lab.targets() == [2, 1]


def test_only_the_machines_that_will_not_come_are_withdrawn_and_a_failed_withdrawal_is_tried_again():
    lab = Lab(*pods("web", 5), pools={"general": live()})
    lab.result("general")
    lab.result("general", "failed", "no_capacity", lost=1)
    assert (lab.decision()["withdraw"], lab.decision()["provider_size"]) == (1, 4)
    lab.result("general", "failed", "provider_error", action="withdraw")
    lab.delete("Pod", "web-4")
    assert not lab.decision()["apply"]
    lab.wait(5 * MINUTE)
    assert (lab.decision()["withdraw"], lab.decision()["apply"]) == (1, True)


def test_a_node_that_is_stuck_with_our_taint_stops_counting_as_room():
    lab = Lab(node("n1", taints=[{"key": REMOVAL, "effect": "NoSchedule"}]), pod("web"), pools={"general": live()})
    assert lab.verdict("web") == "fits_existing"
    lab.wait(25 * SECOND)
    assert lab.decision()["target"] == 2


def test_a_withdrawal_does_not_go_on_to_a_machine_that_someone_else_asked_for():
    lab = Lab(pod("web"), pools={"general": live()})
    lab.result("general")
    lab.wait(15 * MINUTE)
    assert lab.decision()["withdraw"] == 1
    lab.result("general", code="withdrawn", action="withdraw", before=2, after=1)
    assert lab.decision()["withdraw"] == 0


def test_the_result_of_an_older_withdrawal_leaves_a_newer_count():
    lab = Lab(pod("web"), pools={"general": live()})
    lab.result("general")
    lab.wait(10 * SECOND)
    lab.put(pod("api"))
    lab.result("general")
    lab.wait(15 * MINUTE)
    older, newer = [event for event in lab.of("decision") if event["withdraw"]][:2]
    assert (older["withdraw"], newer["withdraw"]) == (1, 2)
    lab.result("general", code="withdrawn", action="withdraw", before=2, after=1, decision=older["id"], id="older")
    assert lab.decision()["withdraw"] == 1


def test_the_result_of_an_earlier_removal_does_not_repeat_a_later_one():
    lab = Lab(node("a"), node("b"), pod("web", on="b"), pools={"general": live()}, policy={"idle_after": "5s"})
    lab.wait(10 * SECOND)
    first = lab.decision()
    lab.delete("Pod", "web")
    lab.wait(10 * SECOND)
    second = lab.decision()
    assert (first["remove"], second["remove"]) == (["a"], ["a", "b"])
    lab.result("general", code="removed", action="scale_down", removed=["a"], decision=first["id"])
    assert lab.decision() == second
