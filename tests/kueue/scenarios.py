"""What teams do when GPUs are scarce, and how each story must end. Each gets a team of its own."""

import time
from typing import NamedTuple

from pipeline.model.names import ATOMIC_SCALE_UP, CHECK_CAPACITY, REQUEST_VERSIONS, ZONE
from pipeline.model.slim_objects import condition_of
from pipeline.model.times import SECOND
from pipeline.sim import manifests
from pipeline.sim.manifests import KUEUE
from pipeline.sizing.grow.purchases import FITTING_OUT
from tests.builders import GPU
from tests.conftest import fleetscale
from tests.kueue.site import RACK, gpu_pool
from tests.kueue.team import holds

BOTH = ("check", "request")
SCENARIOS = {}


class Scenario(NamedTuple):
    play: object
    path: str | None
    pools: dict
    needs_real_kueue: bool


def scenario(paths=BOTH, most=4, pools=None, needs_real_kueue=False):
    """`pools` gives, by the ending of their names, the settings of pools other than the team's own."""

    def register(play):
        for path in paths:
            name = f"{play.__name__.replace('_', '-')}-{path or 'bare'}"
            own = {
                name + ending: gpu_pool(name + ending, most, **rules) for ending, rules in (pools or {"": {}}).items()
            }
            SCENARIOS[name] = Scenario(play, path, own, needs_real_kueue)
        return play

    return register


@scenario((*BOTH, None))
def happy(team):
    team.set_up(16)
    team.submit("job", 2, runs=1, resources={"limits": {"cpu": 4, GPU: 4}})
    team.until_finished("job")
    team.until_size(0)
    assert team.peak() == 2


@scenario()
def deleted(team):
    team.set_up(16)
    team.submit("job", 2)
    team.until_size(2)
    team.api.call("DELETE", f"/apis/batch/v1/namespaces/{team.name}/jobs/job", {"propagationPolicy": "Background"})
    team.until_size(0)


@scenario()
def deactivated(team):
    team.set_up(16)
    team.submit("job", 2)
    team.until_size(2)
    path = f"/apis/{KUEUE}/namespaces/{team.name}/workloads/{team.workload('job')['metadata']['name']}"
    team.api.call("PATCH", path, {"spec": {"active": False}})
    team.until_size(0)


@scenario()
def oversized(team):
    team.set_up(24)
    team.submit("big", 6)
    team.until(lambda: "at most 4 nodes" in str(team.workload("big")), "the cause in its status")
    team.submit("small", 1, runs=1)
    team.until_finished("small")
    assert team.peak() == 1


@scenario(["request"], needs_real_kueue=True)
def retried(team):
    team.set_up(24)
    team.submit("big", 6)
    team.until(lambda: team.check("big").get("retryCount") == 2, "its second failure")
    assert not holds(team.workload("big"), "Admitted")


@scenario(["check"])
def urgent_oversized(team):
    team.set_up(24, queueingStrategy="StrictFIFO")
    team.submit("big", 6, is_urgent=True)
    assert "raise the pool's max" in team.until_explained("big", "at most 4 nodes")
    team.submit("small", 1, runs=15)
    team.until_finished("small")
    assert not condition_of(team.workload("small"), "Preempted")
    assert (
        "gangs_held"
        in fleetscale("status", "--server", f"http://{team.site.dashboard}", "-o", "json", status=None).stdout
    )


def preempt(team, stops=8):
    team.set_up(8)
    team.submit("low", 2, stops=stops)
    team.until_running("low", 2)
    team.submit("high", 2, is_urgent=True)
    team.until_running("high", 2)
    assert team.peak() == 2


@scenario(most=2)
def preemption_at_max(team):
    preempt(team)


@scenario((*BOTH, None))
def preemption(team):
    preempt(team)


@scenario(most=8)
def reclaim(team):
    team.set_up(8, cohortName=team.name)
    team.queue(8, f"{team.name}-lender", cohortName=team.name)
    team.submit("borrower", 4, stops=8)
    team.until_running("borrower", 4)
    team.submit("owner", 2, queue=f"{team.name}-lender")
    team.until_running("owner", 2)
    assert team.peak() == 4
    team.until_explained("borrower", f"held by job/{team.name}/owner (8 in {team.name}-lender)")


@scenario()
def two(team):
    team.set_up(24)
    for job in "ab":
        team.submit(job, 3, runs=4)
    for job in "ab":
        team.until_finished(job)
    assert team.peak() <= 4


@scenario(most=2)
def fragments(team):
    team.set_up(8)
    team.submit("small", 2, gpus=2)
    team.submit("big", 1)
    team.until_running("small", 2)
    team.until_running("big", 1)


AT_LEAST_TWO = {"kueue.x-k8s.io/job-min-parallelism": "2"}


@scenario()
def partial(team):
    team.set_up(12)
    team.submit("job", 6, runs=1, annotations=AT_LEAST_TWO)
    team.until_finished("job")
    assert team.peak() == 3


@scenario(["check"])
def partial_above_max(team):
    team.set_up(32)
    team.submit("job", 6, annotations=AT_LEAST_TWO)
    team.until_explained("job", "admits it with fewer pods only if the quota")
    team.until(lambda: not holds(team.workload("job"), "QuotaReserved"), "its quota to be free")
    group = team.api.call("GET", path := f"/apis/{KUEUE}/clusterqueues/{team.name}")["spec"]["resourceGroups"][0]
    group["flavors"][0]["resources"][-1]["nominalQuota"] = 16
    team.api.call("PATCH", path, {"spec": {"resourceGroups": [group]}})
    team.until_running("job", 4)


@scenario(needs_real_kueue=True)
def limit_range(team):
    defaults = {"type": "Container", "defaultRequest": {"cpu": 20, "memory": "8Gi"}}
    team.site.make("LimitRange", "defaults", team.name, "v1", spec={"limits": [defaults]})
    team.set_up(16)
    time.sleep(2)
    team.submit("job", 3, resources={})
    team.until(lambda: holds(team.workload("job"), "Admitted"), "its admission")
    assert team.size() == 3
    team.until_running("job", 3)


@scenario((*BOTH, None))
def topology(team):
    team.set_up(16, {"topologyName": "zones"})
    team.submit("first", 2, within=ZONE)
    team.until_running("first", 2)
    team.submit("second", 1)
    team.until_running("second", 1)
    assert team.peak() == 3


@scenario(pools={f"-{zone}": {"zones": [f"zone-{zone}"]} for zone in "ab"}, most=3)
def one_zone(team):
    for zone in "ab":
        team.site.add_pool(f"{team.name}-{zone}", zones=(f"zone-{zone}",))
    pools = [f"{team.name}-{zone}" for zone in "ab"]
    team.flavor(labels={"kubernetes.io/os": "linux"}, topologyName="zones")
    team.queue(24)
    term = {"matchExpressions": [{"key": "pool", "operator": "In", "values": pools}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    for job, sizes in (("first", [0, 2]), ("second", [2, 2])):
        team.submit(job, 2, within=ZONE, affinity=affinity)
        team.until_running(job, 2)
        assert sorted(map(team.peak, pools)) == sizes


@scenario(needs_real_kueue=True)
def no_rack(team):
    team.set_up(16, {"topologyName": "racks"})
    team.submit("job", 3, within=RACK)
    time.sleep(FITTING_OUT / SECOND)
    team.until_explained("job", f"no pool gives it nodes within one {RACK}")
    assert team.peak() == 1
    assert team.workload("job")["spec"]["active"]


@scenario()
def other_check(team):
    team.set_up(16, other_checks=["budget"])
    team.submit("job", 2)
    team.until_explained("job", "once the admission check budget is Ready")
    workload = team.workload("job")
    checks = {check["name"]: check for check in workload["status"]["admissionChecks"]}
    assert (team.peak(), checks["budget"]["state"]) == (0, "Pending")
    checks["budget"]["state"] = "Ready"
    path = f"/apis/{KUEUE}/namespaces/{team.name}/workloads/{workload['metadata']['name']}/status"
    team.api.call("PATCH", path, {"status": {"admissionChecks": list(checks.values())}})
    team.until_running("job", 2)


@scenario(["check"])
def pod_too_large(team):
    team.set_up(16)
    team.submit("job", 1, gpus=8)
    assert "spec.active" not in team.until_explained("job", "add a pool that offers it")
    assert team.workload("job")["spec"]["active"]
    team.submit("fits", 1)
    team.until_running("fits", 1)
    team.submit("proven", 1, gpus=8)
    team.until(lambda: not team.workload("proven").get("spec", {}).get("active", True), "its deactivation")
    team.until_explained("proven", "mend what the admission check names")


def _two_flavors(team, **spec):
    team.site.add_pool(team.name, sold_out=True)
    team.site.add_pool(fallback := f"{team.name}-next")
    for name in (team.name, fallback):
        team.flavor(name)
    team.queue(16, flavors=[team.name, fallback], **spec)
    team.submit("job", 2)


@scenario(pools={"": {}, "-next": {}})
def sold_out(team):
    _two_flavors(team)
    assert "no capacity" in team.until_explained("job", f"To use {team.name}-next, list it first")
    assert team.workload("job")["spec"]["active"]


@scenario(pools={"": {}, "-next": {}}, needs_real_kueue=True)
def next_flavor(team):
    _two_flavors(team, concurrentAdmissionPolicy={"migration": {"mode": "RetainFirstAdmission"}})
    team.until_running("job", 2)
    assert team.peak(f"{team.name}-next") == 2


@scenario()
def paused(team):
    team.set_up(16)
    which = (*team.site.bus.flags, "--cluster", "lab", "--pool", team.name)
    fleetscale("pause", *which)
    team.until(
        lambda: any(team.name in str(event.get("changed")) for event in team.site.bus.events("decisions")), "the pause"
    )
    team.submit("job", 2)
    assert "run fleetscale resume" in team.until_explained("job", "which is paused")
    team.until(lambda: "which is paused" in team.check("job")["message"], "the same words in the check")
    fleetscale("resume", *which)
    team.until_running("job", 2)


@scenario()
def unstated_label(team):
    team.set_up(16, {"labels": {"pool": team.name, ZONE: "zone-a"}})
    team.submit("job", 2)
    team.until_running("job", 2)
    assert team.peak() == 2


@scenario(["check"], most=10, needs_real_kueue=True)
def elastic(team):
    team.set_up(40)
    team.submit("job", 3, completions=100, annotations={"kueue.x-k8s.io/elastic-job": "true"})
    team.until_running("job", 3)
    team.api.call("PATCH", f"/apis/batch/v1/namespaces/{team.name}/jobs/job", {"spec": {"parallelism": 4}})
    team.until_running("job", 4)
    assert team.peak() == 4


@scenario([None])
def own_requests(team):
    team.site.add_pool(team.name)
    spec = manifests.pod_spec({GPU: "4"}, nodeSelector={"pool": team.name})
    team.site.make("PodTemplate", "worker", team.name, "v1", template={"spec": spec})

    def ask(name, request_class, pods, answer, **parameters):
        pod_sets = [{"podTemplateRef": {"name": "worker"}, "count": pods}]
        spec = {"provisioningClassName": request_class, "podSets": pod_sets, "parameters": parameters}
        team.site.make("ProvisioningRequest", name, team.name, REQUEST_VERSIONS[0], spec=spec)
        path = f"/apis/{REQUEST_VERSIONS[0]}/namespaces/{team.name}/provisioningrequests/{name}"
        team.until(lambda: holds(team.api.call("GET", path), answer), f"{name} to be {answer}")
        return path

    ask("none", CHECK_CAPACITY, 1, "Failed", noRetry="true")
    booked = ask("two", ATOMIC_SCALE_UP, 2, "Provisioned")
    waiting = ask("one", CHECK_CAPACITY, 1, "Accepted")
    assert (team.peak(), holds(team.api.call("GET", waiting), "Provisioned")) == (2, False)
    team.api.call("DELETE", booked)
    team.until(lambda: holds(team.api.call("GET", waiting), "Provisioned"), "the room that was booked")
