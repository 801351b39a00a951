import pytest

from pipeline.engine.gang_news import RETRY_AFTER_SECONDS
from pipeline.model.names import KUEUE_POD_SET, KUEUE_WORKLOAD, ZONE
from pipeline.model.times import DAY, MINUTE, SECOND, format_time
from pipeline.sim import manifests
from tests.builders import GPU, TEMPLATE, Lab, live, node, owned_by, pod, pods, taint, workload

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
    "capped": ({"general": live(max=2)}, "3", ("Retry", "max")),
    "too large for a declared template": ({"general": live()}, "64", ("Retry", "no_pool_fits")),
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
    assert [(e["state"], e["retry_after_seconds"]) for e in lab.of("admission")] == [("Retry", RETRY_AFTER_SECONDS)]


def test_no_queue_is_blocked_for_longer_than_the_provision_timeout():
    lab = Lab(workload("train", 1), policy=POLICY, pools={"general": live(priority=1), "second": live()})
    lab.result("general")
    lab.wait(15 * MINUTE + 5 * SECOND)
    assert answers(lab) == [("Retry", "provision_timeout")]


def test_of_two_gangs_under_one_cap_the_older_gets_all_of_its_nodes():
    lab = Lab(workload("a", 3), workload("b", 3), policy=POLICY, pools={"general": live(max=4)})
    assert ([e["subject"] for e in lab.of("admission", state="Retry")], lab.targets()) == (["workload/shop/b"], [3])


def news(lab):
    return [(event["state"], event["code"]) for event in lab.of("gang")]


def asking_for(requests, number=1, **spec):
    made = workload("train", number)
    made["spec"]["podSets"][0]["template"]["spec"] = manifests.pod_spec(requests, **spec)
    return made


def parked(name, number):
    made = workload(name, number, check="Retry")
    made["status"]["conditions"][0]["status"] = "False"
    del made["status"]["admission"]
    return made


GPUS = {"cpu": "3", GPU: "4"}
EVIDENCE = {
    "a real node is too small": (asking_for({"cpu": "64"}), {}, "Rejected"),
    "a real node lacks the label": (asking_for({"cpu": "1"}, nodeSelector={"disk": "ssd"}), {}, "Rejected"),
    "a device may come through DRA": (asking_for(GPUS), {}, "Retry"),
    "a taint may pass": (asking_for({"cpu": "1"}), {"taints": taint("team")}, None),
    "a plugin tolerates a device's taint": (asking_for(GPUS), {"taints": taint(GPU), "devices": {GPU: "4"}}, "Ready"),
}


@pytest.mark.parametrize(("job", "machine", "state"), EVIDENCE.values(), ids=list(EVIDENCE))
def test_rejected_takes_proof(job, machine, state):
    lab = Lab(job, node("n1", **machine), pod("x", "1m", on="n1"), policy=POLICY, pools={"general": live()})
    assert next((own for own, _ in answers(lab)), None) == state


def test_a_parked_job_returns_when_its_nodes_can_be_had_and_an_impossible_one_does_not():
    busy = [node("n1"), node("n2"), pod("a", on="n1"), pod("b", on="n2")]
    lab = Lab(*busy, workload("fits", 2), workload("never", 3), policy=POLICY, pools={"general": live(max=2)})
    lab.put(parked("fits", 2), parked("never", 3))
    lab.restart()
    lab.wait(MINUTE)
    assert news(lab) == []
    lab.delete("Pod", "a", "b")
    lab.wait(DAY // 24)
    assert {event["subject"] for event in lab.of("gang", state="requeue")} == {"workload/shop/fits"}


def test_a_job_that_was_parked_by_a_forgotten_engine_returns():
    assert news(Lab(parked("train", 1), policy=POLICY, pools={"general": live()})) == [("requeue", "requeued")]


def test_kueues_count_of_defaults_and_overhead_is_used():
    job = asking_for({}, 6)
    job["status"]["admission"]["podSetAssignments"][0]["resourceUsage"] = {"cpu": "18"}
    lab = Lab(job, node("n1"), policy=POLICY, pools={"general": live()})
    assert (answers(lab), lab.targets()) == ([], [6])


def test_a_gang_above_the_limit_of_one_round_gets_its_nodes_over_several():
    lab = Lab(workload("train", 5), policy=POLICY | {"max_nodes_per_scale_up": 2}, pools={"general": live()})
    lab.wait(10 * SECOND)
    assert (answers(lab), lab.targets()) == ([], [2, 4, 5])


def test_an_elastic_job_gets_nodes_only_for_what_it_grows_by():
    old, new = workload("job-1", 6, check="Ready", admitted=True), workload("job-2", 8)
    for made in (old, new):
        made["metadata"] |= owned_by("Job", "job")
    own = owned_by("Job", "job") | {"annotations": {KUEUE_WORKLOAD: "job-1"}, "labels": {KUEUE_POD_SET: "main"}}
    running = [made for n in range(6) for made in (node(f"n{n}"), pod(f"job-{n}", on=f"n{n}", metadata=own))]
    assert Lab(old, new, *running, policy=POLICY, pools={"general": live(max=30)}).targets() == [8]


def test_room_of_victims_that_never_end_is_given_up_on():
    waiting = pod("high-0", metadata={"annotations": {KUEUE_WORKLOAD: "high"}})
    high = workload("high", 1, check="Ready", admitted=True)
    lab = Lab(node("n1"), ending("low-0", "n1"), high, waiting, pools={"general": live()})
    assert (lab.code("high-0"), lab.targets()) == ("room_being_freed", [1])
    lab.wait(16 * MINUTE)
    assert lab.targets() == [1, 2]


def test_pods_of_a_deactivated_workload_are_no_demand():
    job = workload("train", 1, admitted=True)
    job["spec"]["active"] = False
    lab = Lab(job, pod("train-0", metadata={"annotations": {KUEUE_WORKLOAD: "train"}}), pools={"general": live()})
    assert (lab.code("train-0"), lab.targets()) == ("workload_stopped", [0])


def test_a_wait_ends_with_its_last_real_cause():
    lab = Lab(workload("train", 1), pools={"general": live()})
    lab.put(workload("train", 1, check="Ready"))
    lab.put(workload("train", 1, check="Ready", admitted=True))
    assert [event["code"] for event in lab.of("diagnosis", ended="admitted")] == ["admission_check"]


def test_a_missing_actuator_is_named_in_the_check():
    lab = Lab(workload("train", 1), policy=POLICY, pools={"general": live()})
    lab.wait(3 * MINUTE)
    assert news(lab) == [("waiting", "nodes_booting"), ("waiting", "actuator_missing")]


def pod_group(**policy):
    metadata = {"name": "ring", "namespace": "shop"}
    return {
        "apiVersion": "scheduling.k8s.io/v1alpha2",
        "kind": "PodGroup",
        "metadata": metadata,
        "spec": {"schedulingPolicy": policy},
    }


POD_GROUPS = [
    ([], 0),
    ([pod_group(gang={"minCount": 8})], 0),
    ([pod_group(gang={"minCount": 4})], 5),
    ([pod_group(basic={})], 5),
]


@pytest.mark.parametrize(("known", "target"), POD_GROUPS)
def test_a_native_pod_group_gets_at_least_its_min_count_or_nothing(known, target):
    lab = Lab(*known, *pods("ring", 8, schedulingGroup={"podGroupName": "ring"}), pools={"general": live(max=5)})
    assert lab.targets() == [target]


def ending(name, on, cpu="3"):
    return pod(
        name, cpu, on=on, metadata={"annotations": {KUEUE_WORKLOAD: "low"}, "deletionTimestamp": "2027-01-04T12:00:00Z"}
    )


def test_a_job_that_fits_beside_an_ending_pod_does_not_wait_for_it():
    lab = Lab(node("n1"), ending("low-0", "n1", "100m"), workload("train", 1), policy=POLICY, pools={"general": live()})
    assert answers(lab) == [("Ready", "capacity_ready")]


def test_an_ending_pod_without_an_owner_upsets_no_later_gang():
    lab = Lab(
        node("n1"), pod("low-0", on="n1"), workload("a", 2), workload("b", 2), policy=POLICY, pools={"general": live()}
    )
    lab.result("general")
    lab.put(ending("low-0", "n1"), workload("c", 3))
    assert (answers(lab), lab.targets()) == ([], [5, 7])


UNPROVEN = {
    "a zone that was not seen": (asking_for({"cpu": "1"}, nodeSelector={ZONE: "b"}), live()),
    "a size that the config contradicts": (asking_for({"cpu": "8"}), live(template={"allocatable": {"cpu": "16"}})),
}


@pytest.mark.parametrize(("job", "pool"), UNPROVEN.values(), ids=list(UNPROVEN))
def test_what_nodes_have_not_shown_is_no_proof(job, pool):
    assert answers(Lab(job, node("n1", zone="a"), policy=POLICY, pools={"general": pool})) == [
        ("Retry", "no_pool_fits")
    ]


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    def job(name, cpu):
        made = workload(name, 1, cpu)
        made["metadata"]["creationTimestamp"] = format_time(lab.ts)
        return made

    lab = Lab(*(node(f"n{n}") for n in range(5)), policy=POLICY, pools={"general": live()})
    lab.put(job("small-0", "100m"))
    lab.put(job("large", "3"))
    for number in range(1, 6):
        lab.wait(5 * SECOND)
        lab.put(job(f"small-{number}", "100m"))
    assert lab.of("admission", subject="workload/shop/large", state="Ready")
