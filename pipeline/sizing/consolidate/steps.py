"""Chooses the next pods to evict, from the cluster as it is now and not as it was planned."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from pipeline.model.objects import NodeRule
from pipeline.sizing.checks.tallies import Tally
from pipeline.sizing.cluster.drain_history import Run
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.consolidate.pins import PASSING
from pipeline.sizing.consolidate.rehearsal import THRIFTS, Pod, Rehearsal, hardest_first
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.shrink.anchors import Stay

MOST_DRAINING = 20  # in a whole cluster, so that a step stays cheap
MOST_EVICTIONS = 100  # in one step
_RECEIVERS_FOR_A_RULE = 60
_MOST_RECEIVERS = 300
_PODS_AHEAD = 200  # how far a step looks into the rest of the run
_WORK_OF_A_CHOICE = 20_000  # after which a step settles for the best option so far


class Step(NamedTuple):
    begin: list[str]  # nodes whose turn has come
    no_room: dict[str, Stay]  # nodes that cannot be emptied after all
    evict: list[tuple[Pod, int]]  # each with a row that has room for it
    closed: list[str]  # the nodes that stay, and must be marked before those pods go


class Option(NamedTuple):
    evict: list[tuple[Pod, int]]
    closed: frozenset[int]  # rows


class LeftOver(NamedTuple):
    """The summed sizes of the pods that would fit nowhere. Nodes that have begun count first."""

    begun: float
    later: float


_NOTHING = LeftOver(0, 0)


def next_in_line(scene: Scene, draining: list[Host], waiting: list[Host]) -> list[Host]:
    """As many as `max_draining` allows, in the plan's order, but from a pool's largest zones first."""
    pools, chosen = scene.inventory.pools, list[Host]()
    busy = Counter(host.pool for host in draining)
    gone = Counter((host.pool, host.zone) for host in draining)
    for _ in range(MOST_DRAINING - len(draining)):
        able = [
            host
            for host in islice((own for own in waiting if own not in chosen), 10 * MOST_DRAINING)
            if busy[host.pool] < scene.policy.most_draining(len(pools[host.pool or ""].hosts))
        ]
        if not able:
            break
        pool = pools[able[0].pool or ""]
        host = max(
            (own for own in able if own.pool == pool.name),
            key=lambda h: pool.zone_sizes.get(h.zone, 0) - gone[h.pool, h.zone],
        )
        chosen.append(host)
        busy[host.pool] += 1
        gone[host.pool, host.zone] += 1
    return chosen


class Stepper:
    def __init__(
        self, scene: Scene, run: Run, draining: list[Host], following: list[Host], waiting: list[Host]
    ) -> None:
        """`waiting`: the nodes that have not begun, in the plan's order. Of these, `following` may begin now."""
        self._scene, self._rows = scene, scene.inventory.rows
        self._draining, self._following = draining, following
        self._steers_in = scene.acting if run.wants_reserve else set()
        self._ahead, pods = list[Host](), 0
        for host in waiting if self._steers_in else ():
            if (pods := pods + run.go[host.name]) <= _PODS_AHEAD:
                self._ahead.append(host)
        self._tenants = scene.tenants([*draining, *following, *self._ahead])
        self._closed = frozenset(self._rows[name] for name in run.reserve)
        self._leaving = [self._rows[name] for name in sorted(scene.inventory.marked.difference(run.reserve))]
        self._receivers, self._thrift = self._emptiest_nodes(), THRIFTS[0]

    def _emptiest_nodes(self) -> list[int]:
        """Where the scheduler would look first. Pending pods come before savings, so their nodes are left out."""
        inventory, promised = self._scene.inventory, self._scene.plan.simulation.placements
        able = inventory.ready.copy()
        removed = [
            self._rows[name] for pool in self._scene.plan.pools.values() if pool.pool.live for name in pool.remove
        ]
        able[self._leaving + removed + [row for placement in promised for row in placement.rows if row < len(able)]] = (
            False
        )
        shares = inventory.free(self._scene.tables, ["cpu", "memory"]) / np.maximum(
            [inventory.allocatable("cpu"), inventory.allocatable("memory")], 1
        )
        order = np.argsort(-shares.min(axis=0), kind="stable")
        groups = (tenant.group for own in self._tenants.on.values() for tenant in own if tenant.group)
        rules: dict[NodeRule, None] = dict.fromkeys(group.rule for group in groups)
        each = max(3, min(_RECEIVERS_FOR_A_RULE, _MOST_RECEIVERS // max(1, len(rules))))
        self._scene.budget.spent += (1 + len(rules)) * (20 + len(able) // 20)
        return sorted(
            {row for rule in rules for row in order[(able & inventory.admitting(rule))[order]][:each].tolist()}
        )

    def _rehearsal(self, spreads: bool = True) -> Rehearsal:
        return Rehearsal(self._tenants, self._receivers, self._leaving, (), spreads, self._steers_in, self._thrift)

    def _stuck(self, pods: list[Pod], spreads: bool = True) -> Pod | None:
        with self._rehearsal(spreads) as rehearsal:
            return rehearsal.move(pods)

    def _pods_on(self, hosts: list[Host]) -> list[Pod]:
        """A steered run keeps to the order in which its plan was rehearsed: node by node."""
        pods: list[Pod] = []
        for row in (self._rows[host.name] for host in hosts):
            pods += hardest_first(Pod(own, row) for own, count in self._tenants.on[row].items() for _ in range(count))
        return pods if self._steers_in else hardest_first(pods)

    def _no_room(self, pod: Pod) -> Step:
        return Step([], {self._scene.inventory.hosts[pod.row].name: pod.has_no_room()}, [], [])

    def _left_over(
        self, begun: list[Host], first: list[Pod], closed: frozenset[int] = frozenset(), is_unlucky: bool = False
    ) -> LeftOver:
        """What would fit nowhere by the end of the run, if `first` went now while `closed` are marked."""
        rest = self._pods_on(begun)
        for pod in first:
            rest.remove(pod)
        later = self._pods_on([host for host in self._ahead if host not in begun])
        with self._rehearsal() as rehearsal:
            if rehearsal.move_past(closed, first, is_unlucky):
                return LeftOver(math.inf, math.inf)
            sizes = ([pod.tenant.hardness[1] or 1 for pod in pods if rehearsal.move([pod])] for pods in (rest, later))
            return LeftOver(*map(math.fsum, sizes))

    def _choose_thrift(self) -> None:
        """The first under which the rest of the run works out, or else the one that comes closest."""
        left = {}
        for thrift in THRIFTS:
            self._thrift = thrift
            left[thrift] = self._left_over(self._draining, [])
            if left[thrift] == _NOTHING:
                return
        self._thrift = min(left, key=left.__getitem__)

    def step(self) -> Step:
        if self._steers_in:
            self._choose_thrift()
        draining, pods = self._draining, self._pods_on(self._draining)
        # A drain that has begun goes on while there is a fair chance.
        if (stuck := self._stuck(pods)) and self._stuck(pods, spreads=False):
            return self._no_room(stuck)
        begin: list[Host] = []
        with self._rehearsal() as rehearsal:
            for host in self._following if not rehearsal.move(pods) else ():
                if stuck := rehearsal.move(self._pods_on([host])):
                    if not (pods or begin):
                        return self._no_room(stuck)
                    break  # It is judged by itself once the others are done.
                begin.append(host)
        if not self._steers_in:
            pods = self._pods_on(draining + begin)
            evict = self._harmless(self._safe_to_evict(self._within_allowances(pods), frozenset()), pods)
            return Step([host.name for host in begin], {}, evict, [])
        # Further nodes may begin beside the first, unless they would take the room of those that they overtake.
        fewest = begin[: 0 if draining else 1]
        if begin != fewest and self._left_over(draining + begin, []) > self._left_over(draining + fewest, []):
            begin = fewest
        evict, closed = self._best_option(draining + begin)
        names = sorted(self._scene.inventory.hosts[row].name for row in closed)
        return Step([host.name for host in begin], {}, evict, names)

    def _best_option(self, begun: list[Host]) -> Option:
        """The first that leaves every later pod a place even with bad luck, or else the one that comes closest.

        None is taken that makes things worse. Steering the pod whose turn it is never does, so a run waits only while
        that pod must.
        """
        budget, as_it_is = self._scene.budget, self._left_over(begun, [])
        deadline, risks = budget.spent + _WORK_OF_A_CHOICE, list[tuple[tuple[LeftOver, LeftOver], Option]]()
        for option in self._options(self._within_allowances(self._pods_on(begun))):
            first = [pod for pod, _ in option.evict]
            if (expected := self._left_over(begun, first, option.closed)) <= as_it_is:
                at_worst = self._left_over(begun, first, option.closed, is_unlucky=True)
                if expected == at_worst == _NOTHING:
                    return option
                risks.append(((expected, at_worst), option))
            if risks and budget.spent > deadline:
                break
        return min(risks, key=itemgetter(0))[1] if risks else Option([], self._closed)

    def _options(self, pods: list[Pod]) -> Iterator[Option]:
        """For the first of these, and some that follow it.

        The present marks come first, so they change only for something better, and never back and forth.
        """
        if not pods:
            return
        with self._rehearsal() as rehearsal:
            ways = rehearsal.ways_to_steer(pods[0])
        for closed in dict.fromkeys([self._closed, *ways]):
            evict = self._safe_to_evict(pods, closed)
            for count in sorted({len(evict), (len(evict) + 1) // 2, 1}, reverse=True) if evict else ():
                yield Option(evict[:count], closed)

    def _within_allowances(self, pods: list[Pod]) -> list[Pod]:
        pins, down, ready = self._scene.pins, Counter[str](), []
        for pod in pods:
            name, allowed = pins.allowance(pod.tenant.shape)
            is_waiting = (pin := pins.of(pod.tenant.shape)) is not None and pin.code in PASSING
            if not is_waiting and down[name] < max(allowed, "safe_to_evict" in pod.tenant.shape.moving):
                down[name] += 1
                ready.append(pod)
        return ready

    def _safe_to_evict(self, pods: list[Pod], closed: frozenset[int]) -> list[tuple[Pod, int]]:
        """Each has a place, whichever nodes the scheduler gives the others."""
        chosen: list[tuple[Pod, int]] = []
        tallies: set[Tally] = set()
        fewest = MOST_EVICTIONS
        with self._rehearsal() as rehearsal:
            for pod in pods:
                places, links = [row for row in rehearsal.places_for(pod) if row not in closed], self._tenants.sim.links
                own = links[pod.tenant.group] if pod.tenant.group else None
                watched = {*own.feeds, *own.avoids, *own.wants, *(tally for _, tally in own.spreads)} if own else set()
                if min(fewest, len(places)) <= len(chosen) or not watched.isdisjoint(tallies):
                    break
                chosen.append((pod, places[0]))
                tallies |= watched
                fewest = min(fewest, len(places))
        return chosen

    def _harmless(self, chosen: list[tuple[Pod, int]], pods: list[Pod]) -> list[tuple[Pod, int]]:
        """A pod may go ahead of a harder one that must wait, unless it would take that one's room."""
        first, rest = [pod for pod, _ in chosen], pods.copy()
        if first == pods[: len(first)]:
            return chosen
        for pod in first:
            rest.remove(pod)
        if not self._stuck(first + rest):
            return chosen
        in_turn = next(number for number, (one, other) in enumerate(zip(first, pods, strict=False)) if one != other)
        return chosen[:in_turn]
