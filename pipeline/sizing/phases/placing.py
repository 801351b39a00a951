"""The phases that find pods a place: on Ready nodes first, and then on upcoming and new ones."""

from bisect import bisect_right
from itertools import groupby
from operator import le

from pipeline.model.times import SECOND
from pipeline.sizing.cluster.history import NEVER
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.attempts import Placer
from pipeline.sizing.grow.bursts import favourites_for_burst
from pipeline.sizing.grow.layout import Layout
from pipeline.sizing.grow.search import best_order, use_fillers
from pipeline.sizing.grow.second_wave import SecondWave
from pipeline.sizing.grow.shared_pools import choose_pools_together
from pipeline.sizing.grow.supply import Limit
from pipeline.sizing.phases.draft import Draft
from pipeline.sizing.report import verdicts
from pipeline.sizing.simulate.seating import seat
from pipeline.sizing.simulate.simulation import Simulation

# Beyond this many pods, a group takes its turn on Ready nodes all at once, at the age of its oldest pod.
_MOST_PODS_IN_EXACT_ORDER = 500
_MOST_GROUPS_TO_REMEMBER = 1000

_BEING_FILLED = Limit(
    "nodes_filling", "the scheduler is filling the nodes that have just started, and may find it room"
)


def _seat_in_queue_order(sim: Simulation, groups: list[Group]) -> set[Group]:
    """Returns the groups that the budget did not reach."""
    if not sim.registered:
        return set()
    real = [group for group in groups if group.pods]
    turns = [(group, group.count) for group in real]
    if sum(group.count for group in real) <= _MOST_PODS_IN_EXACT_ORDER:
        queue = sorted((-g.priority, not g.nominated, pod.created, pod.key, g) for g in real for pod in g.pods)
        turns = [(group, len(list(run))) for group, run in groupby(queue, key=lambda entry: entry[-1])]
    most_free, unreached = sim.resources.most_free(), set()
    for group, count in turns:
        if group.nominated:
            sim.place(group, [sim.inventory.rows[group.nominated]], [count])
        elif all(map(le, sim.sizes[group], most_free)):
            if sim.budget.is_spent:
                unreached.add(group)
            else:
                seat(sim, group, sim.inventory.ready, count)
    return unreached


def seat_on_ready_nodes(draft: Draft) -> None:
    """Groups that the round has no time for wait whole: nothing is bought for a pod that may fit a Ready node."""
    sim, history = draft.sim, draft.history
    sim.budget.start_pass()
    fruitless = set() if draft.clock.passed(history.fruitless_until) else set(history.fruitless)
    resting = {group for group in draft.groups if group.name in fruitless} if fruitless else set()
    unreached = _seat_in_queue_order(sim, [group for group in draft.demand.groups if group not in resting])
    draft.unfinished, draft.on_ready_nodes = bool(unreached), len(sim.placements)
    if resting or unreached:
        gangs = {group.gang for group in unreached} - {None}
        waiting = {g: None for g in draft.groups if g in resting or g in unreached or g.gang in gangs}
        placed = verdicts.tally_placements(sim, draft.supply, sim.placements, NEVER)
        for group in waiting:
            draft.verdicts[group] += verdicts.placed_verdicts(sim, group, placed.get(group, {}))
            if sim.left[group]:
                draft.run_out_on(group)
        draft.groups = [group for group in draft.groups if group not in waiting]


def let_the_scheduler_finish(draft: Draft) -> None:
    """While it fills the nodes that were bought for some pods, it is not known which of them will be left over."""
    history, sim = draft.history, draft.sim
    untried = (verdict.name == "not_tried" for verdict in draft.demand.settled.values())
    if not any(past.purchases for past in history.pools.values()):
        return
    more_to_come = sim.inventory.upcoming_rows or any(stock.asked for stock in draft.supply.stocks.values())
    if not (sim.placements or more_to_come or any(untried)):
        return
    starts, clock, settle = sim.inventory.start_times, draft.clock, draft.policy.settle

    def has_just_started(since: int, within: int) -> bool:
        first = bisect_right(starts, since)
        return first < len(starts) and not clock.passed(starts[first], within)

    for group in (group for group in draft.groups if sim.left[group] and not group.gang):
        purchases = (past.purchases.get(group.identity) for past in history.pools.values())
        bought = [own.last for own in purchases if own and not own.is_trial]
        # A burst's nodes start over some time, and each leaves other pods over. A pod that has just come never waits.
        newest = clock.moment_of(group.pods[-1].created + SECOND)
        is_in_wave = more_to_come and has_just_started(newest, 4 * settle)
        if is_in_wave or (bought and has_just_started(max(bought), 2 * settle)):
            refused = draft.purchases.refused.setdefault(group, {})
            refused |= {stock: _BEING_FILLED for stock in draft.choice.options(group) if stock not in refused}


def buy_nodes(draft: Draft) -> None:
    sim = draft.sim
    sim.budget.start_pass()
    draft.choice.look_up([group for group in draft.groups if sim.left[group]])
    unpacked = (group for group in draft.groups if group.gang and not draft.buyer.has_options(group))
    elsewhere = {group for group in unpacked if draft.counting_pool(group) or verdicts.beyond_packing(sim, group)}
    placer = Placer(sim, draft.supply, draft.choice, draft.buyer, draft.groups, elsewhere)
    for_burst = favourites_for_burst(sim, draft.supply, draft.choice, draft.groups, draft.clock)
    best = best_order(placer, draft.history, for_burst)
    if not for_burst.stocks:
        best = choose_pools_together(placer, best)
    placer.keep(use_fillers(placer, best))
    draft.blocked = placer.blocked
    for group in filter(sim.left.get, draft.groups):
        if pool := draft.counting_pool(group):
            draft.to_count[group] = pool
        else:
            draft.leftovers.append(group)


def put_off_doubtful_nodes(draft: Draft) -> None:
    # Where a limit binds, other pods could take the room of nodes that wait.
    if draft.sim.budget.is_spent or any(pool.held for pool in draft.pools.values()):
        return
    wave = SecondWave(draft.sim, draft.supply, draft.groups, draft.policy, draft.history, draft.clock)
    wave.put_off(draft.choice, draft.on_ready_nodes)
    draft.notes.put_off.update(wave.remember())
    for group, by_pool in wave.waiting.items():
        for pool, count in by_pool.items():
            draft.limit(group, count, wave.limit(group), pool)


def note_placements(draft: Draft) -> None:
    """Gives placed pods their verdicts, and remembers their seats so that the next round buys nothing again."""
    sim, supply, groups = draft.sim, draft.supply, draft.groups
    if supply.openings and not draft.history.is_snapshot and 1 < len(groups) <= _MOST_GROUPS_TO_REMEMBER:
        draft.notes.seats.update(Layout(sim, supply, (draft.on_ready_nodes, 0)).remember())
        draft.notes.unseated.extend(group.name for group in groups if sim.left[group])
    verdicts.note_placed(sim, supply, draft.on_ready_nodes, {group: draft.verdicts[group] for group in groups})
