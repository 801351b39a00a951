"""Finds idle nodes, those of them that may go, and why each of the others stays."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from pipeline.model.base import plural
from pipeline.model.config import Policy
from pipeline.model.tables import Tables
from pipeline.model.times import format_duration
from pipeline.sizing.cluster.history import LONG_DOWN, Clock, History
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.cluster.pools import Pool
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.shrink.anchors import Anchors, Label, Stay
from pipeline.sizing.simulate.simulation import Simulation

MOST_REMOVALS = 10


def empty_hosts(inventory: Inventory, tables: Tables) -> dict[str, list[Host]]:
    """By pool, the Ready or down nodes that run nothing which a removal would harm."""

    def is_empty(host: Host) -> bool:
        """Without a kubelet, pods that are being deleted never end."""
        shapes = tables.loads[host.name].shapes if host.name in tables.loads else {}
        return all(count == shape.leaving.get(host.name) for shape, count in shapes.items() if shape.busy)

    unoccupied = (inventory.hosts[inventory.rows[name]] for name in tables.unoccupied)
    empty = {host for host in unoccupied if host.state in ("ready", "down")}
    empty.update(filter(is_empty, inventory.down_hosts))
    found: dict[str, list[Host]] = {}
    for host in sorted(empty, key=lambda host: (host.pool or "", host.seniority)):
        if host.pool:
            found.setdefault(host.pool, []).append(host)
    return found


def at_floor(pool: Pool, floor: int) -> Stay:
    if floor > pool.rules.min and pool.packs:
        return Stay("spare", f"{pool.name} keeps room free (spare: {pool.rules.spare})")
    return Stay("min", f"{pool.name} must keep {plural(floor, 'node')}")


class ScaleIn:
    """Goes through one round's pools in turn, as a node that goes from one may be needed in another's place."""

    def __init__(self, sim: Simulation, stranded: list[Group], policy: Policy, history: History, clock: Clock) -> None:
        """`stranded`: pending groups that no template takes."""
        self._sim, self._tables, self._inventory, self._stranded = sim, sim.tables, sim.inventory, stranded
        self._policy, self._history, self._clock = policy, history, clock

    @cached_property
    def _anchors(self) -> Anchors:
        pools = self._inventory.pools.values()
        # A pool without a template may give a node like any that it has.
        offered: set[Label] = {label for pool in pools for host in pool.templates for label in host.labels.items()}
        offered |= {(pool.key, pool.name) for pool in pools if pool.key}
        anchors = Anchors(self._tables, offered.__contains__)
        anchors.leaving = {host.name for pool in pools for host in pool.hosts if host.state == "removed"}
        return anchors

    def choose(
        self, pool: Pool, empty: list[Host], wanted: dict[str, Stay], stop: Stay | None, floor: int
    ) -> tuple[list[str], dict[str, Stay]]:
        """The nodes that go, and why each other empty one stays.

        `wanted`: nodes that this round has a use for. `stop`: why the round removes nothing from the pool.
        """
        kept: dict[str, Stay] = {}
        spare = len(pool.hosts) - pool.states["removed"] - floor
        at_min = at_floor(pool, floor)
        stop = self._never(pool) or self._blind_spot(pool) or (at_min if spare <= 0 else stop)
        due = []
        for host in empty:
            if stay := self._objection(pool, host) or wanted.get(host.name) or stop or self._too_early(pool, host):
                kept[host.name] = stay
            else:
                due.append(host)
        sizes = Counter(host.zone for host in pool.hosts if host.state != "removed") if due else Counter()
        chosen: list[str] = []
        while due and len(chosen) < min(spare, MOST_REMOVALS):
            # Dead nodes first, then from the largest zone, since cloud groups rebalance by killing nodes.
            host = min(due, key=lambda host: (host.state != "down", -sizes[host.zone]))
            due.remove(host)
            # Those chosen so far may have left it the last place for a volume.
            if stay := self._objection(pool, host):
                kept[host.name] = stay
                continue
            sizes[host.zone] -= 1
            chosen.append(host.name)
            self._anchors.leaving.add(host.name)
        later = Stay("next_round", f"one round removes at most {MOST_REMOVALS} nodes")
        kept |= dict.fromkeys((host.name for host in due), at_min if len(chosen) == spare else later)
        return sorted(chosen), kept

    def why_kept(self, pool: Pool, host: Host) -> Stay | None:
        """What would keep the node even if it were empty, apart from its pool's size."""
        return self._never(pool) or self._blind_spot(pool) or self._objection(pool, host)

    @staticmethod
    def _never(pool: Pool) -> Stay | None:
        if pool.external:
            return Stay("external", "another provisioner sizes its pool")
        return None if pool.rules.scale_in else Stay("scale_in_off", f"{pool.name} has scale_in: false")

    def _blind_spot(self, pool: Pool) -> Stay | None:
        needed = ["PersistentVolumeClaim", *["PersistentVolume"] * (pool.rules.local_volumes == "keep")]
        needed += ["Workload", "ResourceFlavor"] * self._policy.answers_gangs
        needed += ["ProvisioningRequest", "PodTemplate"] * bool(self._policy.provisioning_classes)
        kind = next((kind for kind in needed if kind in self._history.unwatched), None)
        return Stay("kind_unwatched", f"a {kind} may need it, and they cannot be watched") if kind else None

    def _objection(self, pool: Pool, host: Host) -> Stay | None:
        """What keeps a node however long it is idle."""
        node, load = host.node, self._tables.loads.get(host.name)
        if node is None:
            return None
        if stay := self._anchors.why_it_stays(node, keep_volumes=pool.rules.local_volumes == "keep"):
            return stay
        if group := self._stranded_group(pool, host):
            return Stay("pinned_pod", f"no other node would take the pending pods of {group.owner}")
        guarded = [shape for shape in (load.shapes if load else ()) if shape.protected]
        if node.protected or any(
            host.state == "ready" or shape.nodes[host.name] > shape.leaving.get(host.name, 0) for shape in guarded
        ):
            return Stay("protected", "an annotation on it, or on one of its pods, protects it")
        if node.cordoned:
            return Stay("cordoned", "someone else has cordoned it")
        if host.mislabelled:
            return Stay("mislabelled", f"it counts towards {pool.name}, but lacks the label {pool.key}={pool.name}")
        return None

    def _stranded_group(self, pool: Pool, host: Host) -> Group | None:
        """One that no new node would take, and this one will once a passing taint is off."""
        usual = pool.templates[0].taints if pool.templates else host.taints
        lasting = tuple(taint for taint in host.taints if taint in usual)
        if not self._stranded or host.state != "ready" or lasting == host.taints:
            return None
        mended = replace(self._sim.as_if_empty(host), taints=lasting)
        return next((group for group in self._stranded if self._sim.holds(group, mended)), None)

    def _too_early(self, pool: Pool, host: Host) -> Stay | None:
        history, clock, idle_after = self._history, self._clock, self._policy.idle_after
        node, past = history.nodes[host.name], history.pool(pool.name)
        wait = idle_after if host.state == "ready" else LONG_DOWN
        since = max(history.empty_since.get(host.name, clock.now), node.changed)
        is_drained = history.consolidation.run is not None and host.name in history.consolidation.run.go
        if not is_drained and (history.is_snapshot or not clock.passed(since, wait)):
            state = "idle" if host.state == "ready" else "down and empty"
            return Stay("not_due", f"it goes once it has been seen {state} for {format_duration(wait)}")
        if (
            host.state == "ready"
            and not is_drained
            and not (
                clock.passed(history.nodes[pool.hosts[-1].name].born, idle_after)
                and clock.passed(past.grew_at, idle_after)
            )
        ):
            return Stay("pool_grew", f"{pool.name} has grown within the last {format_duration(idle_after)}")
        for until, why in ((node.kept_until, node.kept_why), (past.no_removal_until, past.no_removal_why)):
            if not clock.passed(until):
                return Stay("removal_refused", f"the last try failed: {why}")
        return None
