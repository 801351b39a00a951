"""The phase that takes gangs in turn: it picks each one's topology domain, and gives it its room on Ready nodes.

What is bought here is undone again. It shows which gangs can be completed, so that no other takes Ready nodes.
"""

import numpy as np

from pipeline.sizing.cluster.inventory import Mask
from pipeline.sizing.demand.groups import Gang, Group, Verdict
from pipeline.sizing.grow.supply import Reach
from pipeline.sizing.phases.draft import Draft
from pipeline.sizing.simulate.seating import seat
from pipeline.sizing.simulate.simulation import Placement

_NO_ROOM = Verdict("limited", "no_room", "Ready nodes have no room for all of its pods, and its class buys none")


def seat_gangs(draft: Draft) -> None:
    sim, supply = draft.sim, draft.supply
    for name, since in draft.history.freeing_since.items():
        if name in sim.tables.loads and any(name in shape.leaving for shape in sim.tables.loads[name].shapes):
            draft.notes.freeing_since[name] = since
    if not (gangs := [gang for gang in draft.demand.gangs if gang.groups]):
        return
    lifted = _lift_leaving_pods(draft)
    being_freed = np.zeros_like(sim.inventory.ready)
    being_freed[sorted(supply.freeing)] = True
    rooms = [sim.inventory.ready & ~being_freed, *[being_freed] * bool(supply.freeing)]

    start, seats, reached = supply.mark(), list[Placement](), set(draft.groups)
    for gang in sorted(gangs, key=_turn):
        real = [group for group in gang.groups if group.pods and group in reached]
        variants = [real + variant for variant in gang.variants or [[]]]
        groups = variants[0] if len(variants) == 1 else min(variants, key=lambda own: _cost(draft, gang, own, rooms))
        mark = supply.mark()
        on_ready_nodes = _try(draft, gang, groups, rooms)
        gang.could_start = bool(groups) and not gang.has_unfixable and _pods_left(draft, groups) <= gang.optional_pods
        if not gang.could_start:
            supply.undo(mark)
        elif not gang.parked_checks:
            seats += on_ready_nodes
        _keep_only(draft, gang, [] if gang.parked_checks else groups)
    supply.undo(start)
    for placement in seats:
        sim.place(*placement)
    _put_back_where_not_needed(draft, lifted)
    draft.groups = [group for group in draft.groups if group in draft.verdicts and not _only_asks(draft, group)]
    draft.on_ready_nodes = len(sim.placements)


def _turn(gang: Gang) -> tuple[bool, bool, int, int, str]:
    first = gang.groups[0]
    return bool(gang.parked_checks), not gang.is_promised, -first.priority, first.created, gang.subject


def _lift_leaving_pods(draft: Draft) -> dict[int, dict[Group, int]]:
    """Room that preempted pods are about to free is room, unless they seem to be stuck."""
    sim, clock, lifted = draft.sim, draft.clock, dict[int, dict[Group, int]]()
    for group, nodes in draft.demand.leaving.items():
        for name, count in sorted(nodes.items()):
            row = sim.inventory.rows.get(name)
            since = draft.notes.freeing_since[name] = draft.history.freeing_since.get(name, clock.now)
            if row is not None and sim.inventory.ready[row] and not clock.passed(since, draft.policy.provision_timeout):
                sim.evict(group, row, count)
                lifted.setdefault(row, {})[group] = count
    draft.supply.freeing.update(lifted)
    return lifted


def _put_back_where_not_needed(draft: Draft, lifted: dict[int, dict[Group, int]]) -> None:
    """A gang that fits beside the ending pods need not wait for them."""
    sim = draft.sim
    for (row, groups), free in zip(lifted.items(), sim.resources.free_on(list(lifted)), strict=True):
        theirs = sum(np.multiply(sim.resources.sizes[group], count) for group, count in groups.items())
        if np.all(theirs <= np.array(free)):
            draft.supply.freeing.remove(row)
            for group, count in groups.items():
                sim.place(group, [row], [count])


def _pods_left(draft: Draft, groups: list[Group]) -> int:
    return sum(draft.sim.left[group] for group in groups)


def _try(draft: Draft, gang: Gang, groups: list[Group], rooms: list[Mask]) -> list[Placement]:
    """Returns the placements on Ready nodes."""
    sim = draft.sim
    first = len(sim.placements)
    for room in rooms:
        rows = np.pad(room, (0, len(sim.hosts) - len(room)))
        for group in sorted(groups, key=sim.sizes.__getitem__, reverse=True):
            if not sim.budget.is_spent:
                seat(sim, group, rows)
    on_ready_nodes = sim.placements[first:]
    if gang.may_buy:
        with draft.supply.over_several_rounds():
            draft.buyer.buy(groups, Reach.ALLOWED)
    return on_ready_nodes


def _cost(draft: Draft, gang: Gang, groups: list[Group], rooms: list[Mask]) -> tuple[int, bool, int, int]:
    """Lower is better. Of variants that cannot be completed, one that a pool could take gives the truer reason."""
    supply = draft.supply
    mark = supply.mark()
    _try(draft, gang, groups, rooms)
    left = _pods_left(draft, groups)
    cost = bool(left), bool(left) and not all(map(draft.buyer.has_options, groups)), supply.bought, len(supply.openings)
    supply.undo(mark)
    return cost


def _keep_only(draft: Draft, gang: Gang, groups: list[Group]) -> None:
    for group in gang.groups:
        if not group.pods and group not in groups:
            del draft.verdicts[group]
    gang.groups = [group for group in gang.groups if group in draft.verdicts]


def _only_asks(draft: Draft, group: Group) -> bool:
    """Settles a group of the class check-capacity that has no room."""
    gang = group.gang
    if gang is None or gang.may_buy or gang.could_start or group.pods:
        return False
    draft.verdicts[group].append((_NO_ROOM, group.count))
    return True
