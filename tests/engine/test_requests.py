from pipeline.model.names import ATOMIC_SCALE_UP, REQUEST_VERSIONS
from pipeline.model.times import HOUR, MINUTE, format_time
from pipeline.sim import manifests
from tests.builders import START, TEMPLATE, Lab, kueue_object, live, node, pod, taint, workload

POLICY = {"provisioning_classes": ["best-effort-atomic-scale-up"]}
WORKER = {
    "apiVersion": "v1",
    "kind": "PodTemplate",
    "metadata": {"name": "worker", "namespace": "shop"},
    "template": {"spec": manifests.pod_spec({"cpu": "3"})},
}


def request(pods, *true_conditions, request_class=ATOMIC_SCALE_UP, **parameters):
    pod_sets = [{"podTemplateRef": {"name": "worker"}, "count": pods}]
    conditions = [
        {"type": kind, "status": "True", "lastTransitionTime": format_time(START)} for kind in true_conditions
    ]
    return {
        "apiVersion": REQUEST_VERSIONS[0],
        "kind": "ProvisioningRequest",
        "metadata": {"name": "train", "namespace": "shop", "uid": "uid", "creationTimestamp": format_time(START)},
        "spec": {"provisioningClassName": request_class, "podSets": pod_sets, "parameters": parameters},
        "status": {"conditions": conditions},
    }


def states(lab):
    return list(dict.fromkeys(event["state"] for event in lab.of("gang")))


def test_a_dry_run_sees_the_demand_and_answers_nothing():
    lab = Lab(WORKER, request(2), policy=POLICY, pools={"general": {"template": TEMPLATE}})
    assert (lab.targets(), states(lab)) == ([2], [])


def test_another_class_is_left_alone():
    lab = Lab(WORKER, request(2, request_class="queued-provisioning.gke.io"), policy=POLICY, pools={"general": live()})
    assert (lab.targets(), states(lab)) == ([0], [])


def test_booked_room_stays_for_ten_minutes():
    lab = Lab(
        WORKER, request(1, "Provisioned"), node("n1"), policy=POLICY | {"idle_after": "1m"}, pools={"general": live()}
    )
    lab.wait(9 * MINUTE)
    assert (states(lab), lab.removed()) == ([], set())
    lab.wait(2 * MINUTE)
    lab.put(request(1, "Provisioned", "BookingExpired"))
    lab.wait(2 * MINUTE)
    assert (states(lab), lab.removed()) == (["booking_expired"], {"n1"})


def test_a_pod_that_consumes_a_booking_is_not_counted_twice():
    consumes = {"annotations": {"autoscaling.x-k8s.io/consume-provisioning-request": "train"}}
    running = pod("train-0", on="n1", metadata=consumes)
    lab = Lab(WORKER, request(1, "Provisioned"), node("n1"), running, policy=POLICY, pools={"general": live()})
    assert lab.targets() == [1]


def test_a_request_at_a_full_pool_stays_open_until_it_expires():
    full = node("n1"), pod("other", on="n1")
    lab = Lab(WORKER, request(1, ValidUntilSeconds="600"), *full, policy=POLICY, pools={"general": live(max=1)})
    lab.wait(9 * MINUTE)
    assert states(lab) == ["waiting"]
    lab.wait(2 * MINUTE)
    assert (states(lab), lab.of("gang")[-1]["code"]) == (["waiting", "failed"], "expired")


def awaiting_a_domain(name, pods=2):
    made = workload(name, pods)
    message = "couldn't assign flavors to pod set main: no topology domains at level: rack"
    made["status"] = {"conditions": [{"type": "QuotaReserved", "status": "False", "message": message}]}
    return made


def topology_aware_queue(cpus):
    quota = {"name": "aware", "resources": [{"name": "cpu", "nominalQuota": cpus}]}
    return [
        kueue_object("ResourceFlavor", "aware", topologyName="racks"),
        kueue_object("ClusterQueue", "all", resourceGroups=[{"flavors": [quota]}]),
        kueue_object("LocalQueue", "main", clusterQueue="all"),
    ]


def test_topology_aware_jobs_get_nodes_only_within_their_quota():
    lab = Lab(*topology_aware_queue(12), *map(awaiting_a_domain, "abc"), pools={"general": live()})
    assert lab.targets() == [4]


def test_nodes_that_kueue_will_not_use_go_and_are_not_bought_again():
    lab = Lab(*topology_aware_queue(6), awaiting_a_domain("a"), pools={"general": live()})
    lab.result("general")
    lab.put(node("n1", created=lab.ts), node("n2", created=lab.ts))
    lab.wait(20 * MINUTE)
    assert lab.removed() == {"n1", "n2"}
    lab.delete("Node", "n1", "n2")
    lab.wait(2 * HOUR)
    assert (lab.targets(), lab.shard.clusters["lab"].memory.held_gangs["workload/shop/a"].code) == ([2, 0], "no_domain")


def test_a_topology_aware_job_that_is_too_large_keeps_no_other_from_its_nodes():
    lab = Lab(
        *topology_aware_queue(30), awaiting_a_domain("a", 10), awaiting_a_domain("b"), pools={"general": live(max=4)}
    )
    lab.wait(MINUTE)
    assert lab.targets() == [0, 2]


def test_room_that_others_take_first_says_nothing_against_a_domain():
    lab = Lab(*topology_aware_queue(6), awaiting_a_domain("a", 1), node("n1"), pools={"general": live(max=1)})
    lab.put(pod("other", on="n1"))
    lab.wait(10 * MINUTE)
    assert lab.shard.clusters["lab"].memory.held_gangs["workload/shop/a"].code == "max"


def test_a_passing_taint_fails_no_request():
    outside = node("static-1", pool=""), node("static-2", pool="", taints=taint("maintenance"))
    assert states(Lab(WORKER, request(4), *outside, policy=POLICY, pools={"general": live(max=2)})) == ["waiting"]


def test_each_request_of_a_workload_is_answered():
    job, requests = workload("train", 1), [request(1), request(1)]
    for name, made in zip("ab", requests, strict=True):
        made["metadata"] |= {"name": name, "uid": name, "ownerReferences": manifests.owned_by(job)}
    lab = Lab(job, *requests, node("n1"), policy=POLICY, pools={"general": live()})
    assert [event["uid"] for event in lab.of("gang", state="provisioned")] == ["a", "b"]


def test_a_request_without_its_template_shows_as_held():
    lab = Lab(request(1), policy=POLICY, pools={"general": live()})
    assert lab.shard.clusters["lab"].memory.held_gangs["provisioningrequest/shop/train"].code == "template_missing"
