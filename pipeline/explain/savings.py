"""What a cluster could save, what blocks more, and why one node is still there."""

from functools import reduce

from pipeline.engine.cluster import Cluster
from pipeline.explain.guess import guess_note, with_guessed_pools
from pipeline.explain.items import Item
from pipeline.model import summary
from pipeline.model.base import Json
from pipeline.model.times import format_time
from pipeline.sizing.cluster.drain_history import Saving
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.consolidate.reasons import fate_of
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.consolidate.search import search_at_once
from pipeline.sizing.consolidate.tenants import staying_pods
from pipeline.sizing.consolidate.worth import Worth, worth_by_pool, worth_of

_MOST_BLOCKERS = 100
_MOST_NODE_NAMES = 20
_HELP = {
    "not_consolidating": "give its pool an actuator, and set consolidate: true",
    "not_live": "give its pool an actuator, or resume it",
    "budget": "let the budget allow a disruption, or add a replica",
    "two_budgets": "let only one budget cover those pods",
    "only_replica": "add a replica or a budget, or annotate the pod safe-to-evict",
    "kube_system": "give those pods a PodDisruptionBudget",
    "local_storage": "annotate the pod safe-to-evict, if it can lose what the volume holds",
    "no_controller": "run the pod under a Deployment, or annotate it safe-to-evict",
    "protected": "take the annotation off, if it is no longer needed",
    "cordoned": "uncordon it, or remove it yourself",
    "min": "lower its pool's min",
    "spare": "lower its pool's spare",
    "no_pool": "set pool_label, if it belongs to a pool",
}


def saving_of(scene: Scene) -> Saving:
    """A running pipeline has searched already, and is told as it sees things."""
    return (scene.state.found or search_at_once(scene)).both


def figures(worth: Worth) -> summary.Worth:
    return {"nodes": worth.nodes, "cpus": worth.millicores / 1000, "monthly": worth.monthly}


def _blockers(inventory: Inventory, saving: Saving) -> list[Json]:
    by_cause: dict[tuple[str, str], list[str]] = {}
    for node, (code, reason) in sorted(saving.blocked.items()):
        by_cause.setdefault((code, reason), []).append(node)
    blockers: list[Json] = [
        {"code": code, "reason": reason, "help": _HELP.get(code), "names": nodes[:_MOST_NODE_NAMES]}
        | dict(figures(worth_of(inventory, Saving(nodes))))
        for (code, reason), nodes in by_cause.items()
    ]
    return sorted(blockers, key=lambda own: (-(own["monthly"] or 0), -own["cpus"], own["reason"]))[:_MOST_BLOCKERS]


def savings_document(cluster: Cluster) -> Json:
    cluster, guessed = with_guessed_pools(cluster)
    scene = cluster.scene(cluster.plan())
    inventory, saving = scene.inventory, saving_of(scene)
    paid, saved = worth_by_pool(inventory, inventory.rows), worth_by_pool(inventory, saving.go, saving.buy)
    going = [host for name in saving.go if (host := inventory.host(name))]
    pools: list[Json] = [
        {
            "pool": name,
            "consolidates": name in scene.acting,
            "now": figures(paid.get(name, Worth())),
            "saving": figures(saved.get(name, Worth())),
            "go": sorted(host.name for host in going if host.pool == name),
            "buy": saving.buy.get(name, 0),
            "moves": sum(sum(staying_pods(scene.tables, h.name).values()) for h in going if h.pool == name),
        }
        for name in paid | saved
    ]
    notes = [guess_note(guessed)] if guessed else []
    if not pools:
        notes.append("No node is in a pool: set pool_label in a config, or let fleetscale init write one.")
    if scene.history.is_snapshot and saving.moves and not scene.tables.objects["PodDisruptionBudget"]:
        notes.append("No PodDisruptionBudget was seen. If the cluster has any, they may block some of this.")
    return {
        "cluster": cluster.name,
        "as_of": format_time(cluster.link.ts),
        "now": figures(reduce(Worth.plus, paid.values(), Worth())),
        "saving": figures(worth_of(inventory, saving)),
        "moves": sum(pool["moves"] for pool in pools),
        "pools": sorted(pools, key=lambda own: (-(own["saving"]["monthly"] or 0), -own["saving"]["cpus"])),
        "blockers": _blockers(inventory, saving),
        "notes": notes,
    }


def node_items(cluster: Cluster, name: str) -> list[Item]:
    if name not in cluster.tables.nodes:
        return []
    scene = cluster.scene(cluster.plan())
    if (host := scene.inventory.host(name)) is None:
        return []
    verdict, why = fate_of(scene, saving_of(scene), host)
    advice = _HELP.get(why.code, "nothing, while that holds" if verdict == "stays" else "nothing: it goes by itself")
    pods, details = sum(staying_pods(scene.tables, name).values()), [pin.reason for pin in scene.pins_on(host)]
    return [Item(f"node/{name}", verdict, why.code, why.reason, advice, pods, pool=host.pool, details=details)]
