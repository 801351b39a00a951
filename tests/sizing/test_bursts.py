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


@pytest.mark.parametrize(
    ("replicas", "memory", "pool"), [(1, "4Gi", "tiny"), (200, "3Gi", "balanced"), (200, "8Gi", "memory")]
)
def test_the_first_node_suits_all_the_pods_that_are_coming(replicas, memory, pool):
    waiting = pod("web-0", cpu="1", requests={"memory": memory}, metadata=owned_by("ReplicaSet", "web"))
    assert added(snapshot([replica_set("web", replicas, memory), waiting], pools=POOLS).plan()) == {pool: 1}
