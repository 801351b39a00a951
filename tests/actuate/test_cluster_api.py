"""The same scenarios against our stand-in for Cluster API and, where they are at hand, its real controllers."""

import time
from itertools import count

import pytest

from pipeline.actuate import actuator, machines, pool_worker
from pipeline.actuate.machines import name_of, node_name_of
from pipeline.model.slim_objects import condition_of
from pipeline.sim import manifests
from pipeline.sim.manifests import CAPI_CLUSTER, CAPI_PATH
from tests.actuate.harness import Harness
from tests.conftest import events_of, fleetscale, write_json
from tests.stack import cluster_api
from tests.stack.kubernetes import Kubernetes
from tests.stack.outside import locations
from tests.stack.processes import wait_for
from tests.world import World, pool_config

_serial = count()
MARK = "cluster.x-k8s.io/delete-machine"


@pytest.fixture(scope="module")
def real_controllers(tmp_path_factory):
    if not locations("CAPI"):
        pytest.skip("set FLEETSCALE_STACK_CAPI_SOURCE and FLEETSCALE_STACK_CAPI_MANAGER")
    with Kubernetes(tmp_path_factory.mktemp("cluster-api")) as cluster:
        cluster_api.start_controllers(cluster)
        yield cluster


@pytest.fixture(params=["stand-in", "real"])
def pool(request, short_taint_wait):
    is_real = request.param == "real"
    cluster = request.getfixturevalue("real_controllers" if is_real else "k8s")
    with World(cluster, cluster_api.RealCloud if is_real else None) as world:
        yield (own := Pool(world))
        if is_real:
            own.delete()


class Pool:
    def __init__(self, world):
        self.world, self.api, self.name = world, world.api, f"pool{next(_serial)}"

    def create(self, replicas, kind="MachineDeployment"):
        self.kind, self.path = kind, f"{CAPI_PATH}/{kind.lower()}s/{self.name}"
        self.world.add_pool(self.name, replicas, kind)
        self.type = self.world.cloud.types[self.name]
        wait_for(lambda: sum(bool(node_name_of(m)) for m in self.machines()) == replicas, "linked Machines")
        self.settle()

    def delete(self):
        self.pause(False)
        for kind in ("poddisruptionbudgets", "deployments", "pods"):
            self.world.cluster.kubectl("delete", kind, "--all", "--wait=false")
        self.api.call("DELETE", self.path)
        wait_for(lambda: not self.machines() and not self.nodes(), "the pool to go", 120)

    def settle(self):
        def is_seen():
            pool = self.api.call("GET", self.path)
            generation = pool["metadata"]["generation"]
            is_rolling = condition_of(pool, "RollingOut").get("status") == "True"
            return pool.get("status", {}).get("observedGeneration", generation) == generation and not is_rolling

        wait_for(is_seen, "the controller")

    def config(self, **rules):
        return pool_config(self.name, actuator=manifests.scale_actuator(self.name) | {"kind": self.kind}, **rules)

    def harness(self, **rules):
        return Harness(self.api, {self.name: self.config(**rules)})

    def machines(self):
        return [m for m in self.api.items(f"{CAPI_PATH}/machines") if name_of(m).startswith(f"{self.name}-")]

    def wait_for_machines(self, number):
        wait_for(lambda: len(self.machines()) == number, f"{number} Machines")
        self.settle()

    def is_deleting(self):
        return any("deletionTimestamp" in machine["metadata"] for machine in self.machines())

    def marks(self):
        return [name_of(machine) for machine in self.machines() if MARK in machine["metadata"].get("annotations", {})]

    def nodes(self):
        return self.world.ready_nodes(self.name)

    def replicas(self):
        return self.api.call("GET", self.path)["spec"]["replicas"]

    def pause(self, paused):
        self.api.call("PATCH", f"{CAPI_PATH}/clusters/{CAPI_CLUSTER}", {"spec": {"paused": paused}})

    def block_draining(self, node):
        """With a pod that does not keep its node, behind a budget that lets none go."""
        cluster = self.world.cluster
        if not self.api.find("/apis/scheduling.k8s.io/v1/priorityclasses/spare"):
            cluster.kubectl("create", "priorityclass", "spare", "--value=-100")
        spec = manifests.pod_spec({}, nodeName=node, priorityClassName="spare")
        cluster.create(manifests.pod("default", f"on-{node}", spec, labels={"guarded": "yes"}))
        running = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
        self.api.call("PATCH", f"/api/v1/namespaces/default/pods/on-{node}/status", running)
        if not self.api.items("/apis/policy/v1/poddisruptionbudgets"):
            cluster.kubectl("create", "poddisruptionbudget", "guard", "--selector=guarded=yes", "--min-available=9")
        wait_for(lambda: self.api.items("/apis/policy/v1/poddisruptionbudgets")[0]["status"].get("observedGeneration"))


@pytest.mark.parametrize("kind", ["MachineDeployment", "MachineSet"])
def test_it_grows_and_removes_exactly_the_named_node(pool, kind):
    pool.create(2, kind)
    with pool.harness() as harness:
        assert harness.apply(3)["after"] == 3
        wait_for(lambda: sum(bool(node_name_of(machine)) for machine in pool.machines()) == len(pool.nodes()) == 3)
        pool.settle()
        first, named, last = pool.nodes()
        result = harness.apply(remove=[named])
    assert (result["removed"], result["after"]) == ([named], 2), result["reason"]
    pool.wait_for_machines(2)
    assert (pool.nodes(), pool.marks()) == ([first, last], [])


def test_a_withdrawal_spares_a_node_whose_machine_has_no_provider_id_yet(pool):
    pool.create(0)
    pool.type.reports_id = False
    with pool.harness() as harness:
        harness.apply(1)
        (node,) = wait_for(pool.nodes)
        pool.settle()
        result = harness.apply(0, withdraw=1)
    assert (result["code"], node in result["reason"]) == ("cannot_withdraw", True)
    assert (pool.replicas(), pool.nodes(), pool.marks()) == (1, [node], [])
    pool.type.reports_id = True


def test_nothing_changes_while_the_cluster_is_paused(pool):
    pool.create(1)
    pool.type.joins = False
    with pool.harness() as harness:
        harness.apply(2)
        pool.wait_for_machines(2)
        pool.pause(True)
        results = [harness.apply(remove=pool.nodes()), harness.apply(1, withdraw=1), harness.apply(5)]
    assert all(result["outcome"] != "applied" and "is paused" in result["reason"] for result in results)
    assert (pool.replicas(), len(pool.machines()), pool.marks()) == (2, 2, [])


def test_a_withdrawal_takes_machines_that_an_earlier_one_left_marked_and_leaves_no_mark(pool):
    pool.create(1)
    pool.type.joins, nodes = False, pool.nodes()
    with pool.harness() as harness:
        harness.apply(4)
        pool.wait_for_machines(4)
        for machine in pool.machines():
            stale = {"metadata": {"annotations": {MARK: "fleetscale refused-midway"}}}
            pool.api.call("PATCH", f"{CAPI_PATH}/machines/{name_of(machine)}", stale)
        assert harness.apply(1, withdraw=3)["after"] == 1
    pool.wait_for_machines(1)
    assert (pool.nodes(), pool.marks()) == (nodes, [])


def test_machines_that_were_asked_for_a_second_apart_and_never_join_are_all_withdrawn(pool, spawn, tmp_path):
    pool.create(0)
    pool.type.joins = False
    config = {"pool_label": "pool", "policy": {"provision_timeout": "10s"}, "pools": {pool.name: pool.config()}}
    flags = ("--kubeconfig", pool.world.cluster.kubeconfig, "--listen", "0", "-o", "json")
    run = spawn("run", "--config", write_json(tmp_path / "config.yaml", config), *flags)
    wait_for(lambda: events_of(run, "config"))
    for number in range(1, 5):
        pool.world.cluster.create(manifests.pod("default", f"job-{number}", manifests.pod_spec({"cpu": "3"})))
        wait_for(lambda number=number: max(pool.world.sizes[pool.name]) == number)
        time.sleep(1)
    pool.wait_for_machines(0)
    assert pool.replicas() == 0


def test_a_failed_machine_is_reported_in_its_providers_words(pool, monkeypatch):
    monkeypatch.setattr(pool_worker, "CHECK_EVERY", 200)
    pool.create(0)
    pool.type.sold_out = True
    with pool.harness() as harness:
        harness.apply(1)
        wait_for(lambda: len(harness.results) == 2)
        assert (harness.results[1]["code"], "no capacity" in harness.results[1]["reason"]) == ("no_capacity", True)
        assert pool.machines()[0]["status"].get("phase") != "Failed"
        assert harness.apply(0, withdraw=1)["after"] == 0
    pool.wait_for_machines(0)


@pytest.mark.parametrize("asked", ["once it is stuck", "before it is stuck"])
def test_a_machine_stuck_in_deletion_is_reported_and_holds_back_no_scale_up(pool, monkeypatch, asked):
    monkeypatch.setattr(machines, "DRAIN_STUCK_AFTER", 4000)
    monkeypatch.setattr(pool_worker, "CHECK_EVERY", 200)
    monkeypatch.setattr(pool_worker, "ABANDONED_AFTER", 0)
    monkeypatch.setattr(actuator, "SWEEP_EVERY", 200)
    pool.create(2)
    pool.block_draining(blocked := pool.nodes()[0])
    with pool.harness() as harness:

        def reports():
            return [result for result in harness.results if result["code"] == "stuck_deleting"]

        harness.apply(remove=[blocked])
        wait_for(reports if asked == "once it is stuck" else pool.is_deleting)
        assert [harness.apply(2)[field] for field in ("before", "after")] == [1, 2]
        wait_for(lambda: len(pool.nodes()) == 2, "a second usable node")
        assert harness.apply(2)["before"] == 2
        wait_for(reports)
    (report,) = reports()
    assert (f"on-{blocked}" in report["reason"], len(pool.machines())) == (True, 3)


def test_during_a_rollout_one_more_node_is_one_more_replica(pool):
    pool.create(2)
    for node in pool.nodes():
        pool.block_draining(node)
    pool.api.call("PATCH", pool.path, {"spec": {"template": {"spec": {"infrastructureRef": {"name": "new"}}}}})
    wait_for(pool.is_deleting, "a drain")
    assert len(pool.world.cluster.node_names()) == 3
    with pool.harness() as harness:
        assert [harness.apply(4)[field] for field in ("before", "after")] == [3, 4]
        assert harness.apply(4)["before"] == 4
        assert "rolling out" in harness.apply(remove=pool.nodes()[:1])["reason"]
    assert (pool.replicas(), len(pool.machines())) == (3, 4)


def doctor(pool, tmp_path, status, pool_label="pool", name=None):
    config = write_json(
        tmp_path / "config.yaml", {"pool_label": pool_label, "pools": {name or pool.name: pool.config()}}
    )
    said = fleetscale("doctor", "--config", config, "--kubeconfig", pool.world.cluster.kubeconfig, status=status)
    return " ".join(said.stdout.split())


def test_doctor_finds_the_wrong_pool_an_unsynced_label_and_a_size_that_is_no_number(pool, tmp_path):
    pool.create(1)
    assert "FAIL" not in doctor(pool, tmp_path, 0)
    assert f"has nodes of {pool.name}" in doctor(pool, tmp_path, 1, name="gpu")
    pool.api.call("PATCH", pool.path, {"spec": {"template": {"metadata": {"labels": {"team/pool": pool.name}}}}})
    assert "does not copy the pool label" in doctor(pool, tmp_path, 1, pool_label="team/pool")
    size = {"cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size": "ten"}
    pool.api.call("PATCH", pool.path, {"metadata": {"annotations": size}})
    assert "is 'ten', not a number" in doctor(pool, tmp_path, 1)


def test_doctor_finds_a_topology_that_sets_replicas(world, tmp_path):
    (pool := Pool(world)).create(0)
    pool.api.call("PATCH", pool.path, {"metadata": {"labels": {"topology.cluster.x-k8s.io/deployment-name": "md"}}})
    for entry, status in (({}, 0), ({"replicas": 0}, 1)):
        topology = {"workers": {"machineDeployments": [{"name": "md", **entry}]}}
        pool.api.call("PATCH", f"{CAPI_PATH}/clusters/{CAPI_CLUSTER}", {"spec": {"topology": topology}})
        assert ("sets replicas for md" in doctor(pool, tmp_path, status)) == bool(status)
