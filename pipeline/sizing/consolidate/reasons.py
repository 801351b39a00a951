"""Why one node is still in the cluster."""

from typing import Literal, NamedTuple

from pipeline.model.base import plural
from pipeline.model.times import format_duration
from pipeline.sizing.cluster.drain_history import Saving
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.consolidate.rehearsal import Rehearsal
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.consolidate.tenants import staying_pods
from pipeline.sizing.shrink.anchors import Stay
from pipeline.sizing.shrink.scale_in import at_floor


class Fate(NamedTuple):
    verdict: Literal["stays", "can_go", "going"]
    why: Stay


def fate_of(scene: Scene, saving: Saving, host: Host, rehearse: bool = True) -> Fate:
    own, run = scene.plan.pools.get(host.pool or ""), scene.state.run
    pods = plural(sum(staying_pods(scene.tables, host.name).values()), "pod")
    if host.state == "removed":
        return Fate("going", Stay("removed", "its provider is taking it away"))
    if own and host.name in own.remove and own.pool.live:
        return Fate("going", Stay("idle", "it is empty, and its removal is decided"))
    if own and not own.pool.live and (host.name in own.remove or own.kept.get(host.name, ("",))[0] == "not_due"):
        return Fate("can_go", Stay("not_live", f"it is empty, but {host.pool} is in dry run or paused"))
    if own and host.name in own.kept:
        return Fate("can_go" if own.kept[host.name].code == "not_due" else "stays", own.kept[host.name])
    if run and host.name in run.go:
        return Fate("going", Stay("consolidating", f"it is being emptied, with {pods} to go"))
    if host.name in saving.go and host.pool in scene.acting:
        wait = format_duration(scene.policy.idle_after)
        return Fate("can_go", Stay("not_due", f"its {pods} will move once that has been possible for {wait}"))
    if host.name in saving.go:
        reason = f"there is room for its {pods} elsewhere, but {host.pool} is not live with consolidate on"
        return Fate("can_go", Stay("not_consolidating", reason))
    if stay := scene.obstacle(host):
        is_brief = stay.code in ("just_filled", "given_back")  # A pod that pins the node will outlast that.
        return Fate("stays", next(iter(scene.pins_on(host)), stay) if is_brief else stay)
    if own and len(own.pool.hosts) - own.pool.states["removed"] <= own.floor:
        return Fate("stays", at_floor(own.pool, own.floor))
    if host.name in saving.blocked:
        return Fate("stays", Stay(*saving.blocked[host.name]))
    if not rehearse:
        return Fate("stays", Stay("needed", "the search for savings found no better place for its pods"))
    return Fate("stays", _why_needed(scene, saving, host))


def _why_needed(scene: Scene, saving: Saving, host: Host) -> Stay:
    inventory, row = scene.inventory, scene.inventory.rows[host.name]
    others = [other for other in inventory.ready.nonzero()[0].tolist() if other != row]
    with Rehearsal(scene.tenants([host]), others, [row]) as rehearsal:
        if stuck := rehearsal.drain(row):
            return stuck.has_no_room()
    if saving.go:
        return Stay("others_first", "its pods would fit elsewhere, but that room saves more when other nodes go")
    return Stay("not_worth_it", "its pods would only just fit elsewhere, or moving them would save too little")
