"""How full each node is, and why it is still there."""

from pipeline.engine.cluster import Cluster
from pipeline.explain.savings import saving_of
from pipeline.model.base import Json
from pipeline.sizing.consolidate.reasons import fate_of
from pipeline.sizing.consolidate.tenants import staying_pods

# Trying a node's pods on all the others is the costly part, so only the emptiest get it.
_MOST_REHEARSED = 100
_RESOURCES = ["cpu", "memory"]


def node_rows(cluster: Cluster) -> list[Json]:
    """The emptiest first."""
    scene = cluster.scene(cluster.plan())
    inventory, saving = scene.inventory, saving_of(scene)
    requested = cluster.tables.usage.requested(_RESOURCES, inventory.slots)
    cpu, memory = (
        (requested[row] / inventory.allocatable(name).clip(1)).tolist() for row, name in enumerate(_RESOURCES)
    )
    rows = []
    for position, row in enumerate(sorted(range(len(inventory.hosts)), key=lambda row: max(cpu[row], memory[row]))):
        host = inventory.hosts[row]
        verdict, why = fate_of(scene, saving, host, rehearse=position < _MOST_REHEARSED)
        pods = sum(staying_pods(cluster.tables, host.name).values())
        rows.append(
            {"node": host.name, "pool": host.pool, "cpu": cpu[row], "memory": memory[row], "pods": pods}
            | {"verdict": verdict, "code": why.code, "reason": why.reason}
        )
    return rows
