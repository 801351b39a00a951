"""One cluster full of extreme objects, on the real API server and scheduler and on Apache Kafka."""

import os
import random
from collections import Counter

import orjson
import pytest
from jsonschema import Draft202012Validator

from pipeline.audit.schemas import topic_schemas
from pipeline.model.events import MOST_EVENT_BYTES
from pipeline.model.names import HOSTNAME, OUR_CONTROLLER
from pipeline.sim import manifests
from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import SimCluster
from pipeline.sim.manifests import KUEUE
from pipeline.sim.server import serve_stores
from pipeline.watch.api import ApiError
from tests.builders import REQUIRED, taint
from tests.conftest import Bus, fleetscale, needing_stack, write_json
from tests.odd_objects import odd_object, word
from tests.stack.kubernetes import Kubernetes
from tests.stack.processes import free_port, wait_for
from tests.world import SMALL, World, pool_config

SEED, OBJECTS = int(os.environ.get("SEED", 1)), int(os.environ.get("EXAMPLES", 60))


@pytest.fixture
def own_world(tmp_path):
    """Its server is left in no state that another test could use."""
    (folder := tmp_path / "kubernetes").mkdir()
    with needing_stack(), Kubernetes(folder) as cluster:
        cluster.define_machines()
        cluster.define_kueue()
        with World(cluster, ends_pods=False) as world:
            yield world


def known_troublemakers(cluster, rng):
    for team in range(25):
        cluster.add_node(manifests.node(f"n{team}", {"pool": f"team{team}"}, SMALL, taint("team", str(team))))
    names = {"key": HOSTNAME, "operator": "In", "values": [word(rng, 45) for _ in range(1000)]}
    picky = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [names]}]}}}
    cluster.create(manifests.pod("default", "picky", manifests.pod_spec({"cpu": "1"}, affinity=picky)))
    vast = manifests.pod("default", "vast", manifests.pod_spec({"memory": "1Mi"}, nodeName="n0"))
    vast["spec"]["containers"][0]["resources"]["limits"] = {"memory": "1e102"}
    cluster.create(vast)
    labels = {word(rng): word(rng) for _ in range(10_000)}
    cluster.create(manifests.pod("default", "wordy", manifests.pod_spec({}, nodeName="n1"), labels=labels))


def create_odd_objects(cluster, rng):
    accepted = Counter()
    for obj in (odd_object(rng) for _ in range(OBJECTS)):
        try:
            cluster.create(obj)
            if obj["kind"] == "Workload":
                path = f"/apis/{KUEUE}/namespaces/default/workloads/{obj['metadata']['name']}/status"
                cluster.api.call("PATCH", path, {"status": obj["status"]})
        except ApiError:
            continue
        accepted[obj["kind"]] += 1
    return accepted


def test_its_ordinary_pods_and_other_clusters_are_served_and_no_role_exits(own_world, kafka, spawn, tmp_path):
    rng, lab, bus, port = random.Random(SEED), own_world.cluster, Bus(kafka, partitions=1), free_port()
    own_world.add_pool("general", 0)
    other = SimCluster(boot_seconds=0)
    other.cloud.add_pool("general", MachineType(SMALL), 0)
    lab.create(
        {
            "apiVersion": KUEUE,
            "kind": "AdmissionCheck",
            "metadata": {"name": "capacity"},
            "spec": {"controllerName": OUR_CONTROLLER},
        }
    )
    pools = {"general": pool_config("general"), "odd": {"template": {"allocatable": SMALL}}}
    document = {"pool_label": "pool", "pools": pools}
    config = write_json(tmp_path / "config.yaml", document | {"policy": {"admission_checks": ["capacity"]}})
    others = (
        write_json(tmp_path / "other", serve_stores({"other": other.store})),
        write_json(tmp_path / "other.yaml", document),
    )
    roles = [spawn("agents", *bus.flags), spawn("audit", *bus.flags, "--data", "audit", "--listen", port)]
    for kubeconfig, own in ((lab.kubeconfig, config), others):
        flags = (*bus.flags, "--kubeconfig", kubeconfig, "--config", own)
        roles += [spawn("watch", *flags), spawn("actuate", *flags)]
    wait_for(lambda: len({event["cluster"] for event in bus.events("decisions")}) == 2, "both clusters")

    known_troublemakers(lab, rng)
    assert create_odd_objects(lab, rng).total() > OBJECTS / 2
    own_world.deploy("web", 3, nodeSelector={"pool": "general"})
    other.add_pods("Deployment", "shop", "web", 2, manifests.pod_spec({"cpu": "3"}))

    def ordinary_pods_are_bound():
        other.step()
        web = lab.api.items("/api/v1/pods", labelSelector="app=web")
        return sum("nodeName" in pod["spec"] for pod in web) == 3 and not other.unbound()

    wait_for(ordinary_pods_are_bound, "the ordinary pods", 120)
    assert all(role.alive for role in roles)
    assert own_world.replicas() == 3
    rejected = bus.events("rejected")
    assert {event["code"] for event in rejected} == {"object_set_aside"}, rejected
    assert "pod/default/wordy" in {event["subject"] for event in rejected}
    for topic in ("decisions", "diagnoses", "rejected"):
        schema = Draft202012Validator(topic_schemas()[topic])
        for record in bus.records(topic):
            assert len(record.value) <= MOST_EVENT_BYTES
            schema.validate(orjson.loads(record.value))
    assert "set aside" in fleetscale("status", "--server", f"127.0.0.1:{port}").stdout
    live = ("--kubeconfig", lab.kubeconfig, "--config", config)
    assert "set aside" in fleetscale("doctor", *live).stdout
    assert all("set aside" in fleetscale(command, *live).stdout for command in ("plan", "explain"))
    assert [role.terminate() for role in roles] == [0] * len(roles)
    fleetscale("replay", tmp_path / "audit", "--verify")
