"""Plays a drain through, with each pod going where the default scheduler would send it.

That a pod fits somewhere is not enough. The scheduler spreads: it takes the emptiest node, and avoids those with
replicas of the same workload. It does not sort pods by shape, so one node runs out of CPU with memory to spare, and
the next the other way round. Against that, a pod can be *steered*: the few nodes that the scheduler likes best are
marked while it moves, except for the one whose free room has the pod's shape.
"""

import math
from bisect import insort
from collections.abc import Callable, Container, Iterable
from operator import add, le, sub
from typing import NamedTuple

import numpy as np

from pipeline.model.base import bump
from pipeline.model.objects import NodeRule
from pipeline.sizing.checks.tallies import PER_NODE
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.consolidate.tenants import Tenant, Tenants, pod_of
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.shrink.anchors import Stay

# What a replica on a node costs in the scheduler's score, where an empty node has 1 more than a full one.
_FIRST_REPLICA, _FURTHER_REPLICA = 1.2, 0.25
_NEAR_TIE = 0.02  # The scheduler rounds its scores, and draws lots among the best.
MOST_CLOSED = 3  # nodes that stay, and are marked to steer a pod
# How much it counts against a node that it is empty, beside its shape. Where CPU and memory both run short, shape is
# all that matters. Where only one does, the roomiest nodes are better kept for large pods. Both ways are tried.
THRIFTS = 0.0, 0.5


class Pod(NamedTuple):
    tenant: Tenant
    row: int

    def has_no_room(self) -> Stay:
        shape = self.tenant.shape
        proviso = " that keeps its preferred affinity and spread" if "preferences" in shape.moving else ""
        return Stay("no_room", f"no node that stays has a place for {pod_of(shape)}{proviso}")


class Landing(NamedTuple):
    pod: Pod
    target: int


def hardest_first(pods: Iterable[Pod]) -> list[Pod]:
    return sorted(pods, key=lambda pod: (pod.tenant.hardness, pod.tenant.shape.id, pod.row), reverse=True)


def _cpu_part(cpu: float, memory: float) -> float:
    """From 0 for nothing but memory, to 1 for nothing but CPU."""
    return cpu / (cpu + memory) if cpu + memory > 0 else 0.5


class Rehearsal:
    """Use it in a `with` block, which leaves the simulation as it was."""

    def __init__(
        self,
        tenants: Tenants,
        receivers: list[int],
        leaving: Iterable[int],
        new: Iterable[Host] = (),
        spreads: bool = True,
        steers_in: Container[str | None] = (),
        thrift: float = 0,
    ) -> None:
        """`new` are templates. Without `spreads`, replicas do not avoid each other.

        `steers_in` are the pools whose nodes may be marked to steer a pod, and `thrift` is one of `THRIFTS`.
        """
        self._tenants, self._sim, self._spreads = tenants, tenants.sim, spreads
        self._steers_in, self._thrift = steers_in, thrift
        sim, names = self._sim, self._sim.resources.names
        self._mark, self._rows_before = len(sim.placements), len(sim.hosts)
        sim.rows.leaving = set(leaving)
        if new := list(new):
            sim.add_nodes(new)
        self._scored = [names.index(name if name in names else "pods") if names else 0 for name in ("cpu", "memory")]
        self._free: dict[int, list[int]] = {}
        self._scales: dict[int, list[float]] = {}
        self._admitted: dict[NodeRule, list[int]] = {}
        self._arrived: dict[int, dict[Tenant, int]] = {}
        self.landings: list[Landing] = []
        self.open([*receivers, *range(self._rows_before, len(sim.hosts))])

    def __enter__(self) -> Rehearsal:
        return self

    def __exit__(self, *_: object) -> None:
        self._sim.undo_to(self._mark)
        while len(self._sim.hosts) > self._rows_before:
            self._sim.remove_last_node()

    def open(self, rows: list[int]) -> None:
        """These nodes stay, and take pods."""
        sim = self._sim
        for row, free in zip(rows, sim.resources.free_on(rows), strict=True):
            allocatable = sim.resources.vector(sim.hosts[row].allocatable)
            self._free[row] = free
            self._scales[row] = [1 / max(1, allocatable[position]) for position in self._scored] if free else []
            sim.rows.leaving.discard(row)
        self._admitted.clear()
        sim.budget.spent += 10 + 2 * len(rows)

    def pods_on(self, row: int) -> list[Pod]:
        own = (*self._tenants.on[row].items(), *self._arrived.get(row, {}).items())
        return [Pod(tenant, row) for tenant, count in own for _ in range(count)]

    def _admitting(self, group: Group) -> Iterable[int]:
        if (admitted := self._admitted.get(group.rule)) is None:
            mask = self._sim.rows.admitting(group.rule)
            admitted = self._admitted[group.rule] = [row for row in self._free if mask[row]]
        return admitted

    def _lift(self, group: Group, source: int) -> Callable[[int], bool]:
        """Evicts a pod that is not plain. Returns whether a row passes its further checks."""
        sim = self._sim
        # Its replacement may be scheduled while it is still there, and so must keep out of its zone.
        is_in_own_way = any(tally.key not in PER_NODE for tally in sim.links[group].avoids)
        before = sim.quotas(group) if is_in_own_way else None
        sim.evict(group, source, 1)
        after = sim.quotas(group)
        sim.budget.spent += 30

        def passes(row: int) -> bool:
            sim.budget.spent += 5
            host = sim.hosts[row]
            is_allowed = after.allow(host, row) and (before is None or before.are_apart(host, row))
            return is_allowed and bool(sim.capacity(group, np.array([row]), but_resources=True)[0] > 0)

        return passes

    def places_for(self, pod: Pod) -> list[int]:
        """Every node that would take it now."""
        if (group := pod.tenant.group) is None:
            return []
        sim, mark = self._sim, len(self._sim.placements)
        rows = [row for row in self._admitting(group) if all(map(le, sim.resources.sizes[group], self._free[row]))]
        if sim.has_further_checks(group):
            rows = list(filter(self._lift(group, pod.row), rows))
        sim.undo_to(mark)
        return rows

    def _favourites(self, pod: Pod, group: Group, count: int, closed: Container[int] = ()) -> list[tuple[float, int]]:
        """Lifts the pod. Returns the rows that the scheduler likes best for it, each after its negated score."""
        size, (cpu, memory), hosts = self._sim.resources.sizes[group], self._scored, self._sim.hosts
        replicas = pod.tenant.shape.nodes if self._spreads else {}
        passes = self._lift(group, pod.row) if self._sim.has_further_checks(group) else None
        best: list[tuple[float, int]] = []
        to_beat, its_cpu, its_memory = -math.inf, size[cpu], size[memory]
        for row in self._admitting(group):
            free, (per_cpu, per_memory) = self._free[row], self._scales[row]
            # The scores for being empty and for being balanced add up to the smaller of the two free shares.
            score, other = (free[cpu] - its_cpu) * per_cpu, (free[memory] - its_memory) * per_memory
            if other < score:
                score = other
            if score <= to_beat or score < 0 or row in closed:
                continue
            if self._spreads:
                arrived = self._arrived[row].get(pod.tenant, 0) if row in self._arrived else 0
                if others := replicas.get(hosts[row].name, 0) + arrived:
                    score -= _FIRST_REPLICA + _FURTHER_REPLICA * (others - 1)
            if score > to_beat and all(map(le, size, free)) and (passes is None or passes(row)):
                insort(best, (-score, row))
                if len(best) >= count:
                    del best[count:]
                    to_beat = -best[-1][0]
        self._sim.budget.spent += 4 * count + len(self._free) // 6
        return best

    def _mismatch(self, group: Group, row: int) -> float:
        """How far a pod's mix of CPU and memory is from the mix that a node has free, plus the thrift for its room."""
        size, free, (cpu, memory) = self._sim.resources.sizes[group], self._free[row], self._scored
        per_cpu, per_memory = self._scales[row]
        wanted = size[cpu] * per_cpu, size[memory] * per_memory
        room = free[cpu] * per_cpu, free[memory] * per_memory
        return abs(_cpu_part(*wanted) - _cpu_part(*room)) + self._thrift * min(room)

    def _within_reach(self, pod: Pod, group: Group) -> list[int]:
        """Lifts the pod. Returns the nodes that it can be steered to, the best match first."""
        rows = [row for _, row in self._favourites(pod, group, 1 + MOST_CLOSED if self._steers_in else 1)]
        for passed, row in enumerate(rows):
            if self._sim.hosts[row].pool not in self._steers_in:
                del rows[passed + 1 :]  # It cannot be marked, so the pod gets no further.
                break
        return sorted(rows, key=lambda row: self._mismatch(group, row)) if len(rows) > 1 else rows

    def ways_to_steer(self, pod: Pod) -> list[frozenset[int]]:
        """For each node that it can be steered to, the best match first, the nodes to mark."""
        mark, hosts = len(self._sim.placements), self._sim.hosts
        rows = self._within_reach(pod, pod.tenant.group) if pod.tenant.group else []
        self._sim.undo_to(mark)
        closable = frozenset(row for row in rows if hosts[row].pool in self._steers_in)
        return [closable - {row} for row in rows]

    def move(self, pods: list[Pod]) -> Pod | None:
        """Moves and steers all of them in this order, or else none. Returns the one that fits nowhere."""
        return self._move(pods, self._within_reach)

    def move_past(self, closed: Container[int], pods: list[Pod], is_unlucky: bool = False) -> Pod | None:
        """Like `move`, while just the `closed` nodes are marked.

        With bad luck, the pods reach the scheduler in the opposite order, and near ties go the other way.
        """

        def targets(pod: Pod, group: Group) -> list[int]:
            best = self._favourites(pod, group, 2 if is_unlucky else 1, closed)
            return [row for cost, row in reversed(best) if cost - best[0][0] < _NEAR_TIE]

        return self._move(pods[::-1] if is_unlucky else pods, targets)

    def _move(self, pods: list[Pod], targets: Callable[[Pod, Group], list[int]]) -> Pod | None:
        sim, mark, landed = self._sim, len(self._sim.placements), len(self.landings)
        for pod in pods:
            group = pod.tenant.group
            if group is None or not (rows := targets(pod, group)):
                sim.undo_to(mark)
                while len(self.landings) > landed:
                    self._count(self.landings.pop(), -1)
                return pod
            if sim.has_further_checks(group):
                sim.place(group, rows[:1], [1])
            self.landings.append(Landing(pod, rows[0]))
            self._count(self.landings[-1], 1)
        return None

    def _count(self, landing: Landing, pods: int) -> None:
        (tenant, _), target = landing
        size = self._sim.resources.sizes[tenant.group] if tenant.group else ()
        self._free[target] = list(map(sub if pods > 0 else add, self._free[target], size))
        bump(self._arrived.setdefault(target, {}), tenant, pods)

    def drain(self, row: int) -> Pod | None:
        """Empties one node, or leaves it as it is. It may be one that has taken pods."""
        free = self._free.pop(row, None)
        if free is not None:
            self._admitted.clear()
            self._sim.rows.leaving.add(row)
        if (stuck := self.move(hardest_first(self.pods_on(row)))) and free is not None:
            self._free[row] = free
            self._admitted.clear()
            self._sim.rows.leaving.discard(row)
        return stuck
