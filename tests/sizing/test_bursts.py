import pytest

from pipeline.sim import manifests
from tests.builders import added, owned_by, pod, snapshot

POOLS = {
    name: {"price": price, "template": {"allocatable": {"cpu": cpus, "memory": memory}}}
    for name, cpus, memory, price in (
        ("tiny", "1500m", "6Gi", 0.072),
        ("balanced", "16", "64Gi", 0.768),
        ("memory", "16", "128Gi", 1.008),
    )
}


def replica_set(name, replicas, memory):
    spec = {"replicas": replicas, "template": {"spec": manifests.pod_spec({"cpu": "1", "memory": memory})}}
    metadata = {"name": name, "namespace": "shop", "uid": name}
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize(("first", "later", "pool"), [("4Gi", "8Gi", "balanced"), ("8Gi", "2Gi", "memory")])
def test_the_first_node_suits_the_pods_that_come_first(first, later, pool):
    waiting = pod("first-0", cpu="1", requests={"memory": first}, metadata=owned_by("ReplicaSet", "first"))
    objects = [replica_set("first", 16, first), replica_set("later", 200, later), waiting]
    assert added(snapshot(objects, pools=POOLS).plan()) == {pool: 1}
