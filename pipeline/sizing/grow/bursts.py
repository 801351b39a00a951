"""Chooses the machine type for a burst whose pods are still being made.

A controller makes about 20 pods a second. Each round sees only a few, for which the smallest node is the cheapest; so
a burst would end on many small nodes, each with its own daemons and scraps. But a ReplicaSet says how many pods it
wants. That only chooses the type: nodes are still bought for refused pods alone, so a wrong hint costs at most one.
"""

import math
from collections import Counter

import numpy as np

from pipeline.model.objects import Shape
from pipeline.model.tables import OWNER
from pipeline.model.times import SECOND
from pipeline.sizing.cluster.history import Clock
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.choice import Favourites, PoolChoice, all_priced, preferred, tier
from pipeline.sizing.grow.supply import Reach, Stock, Supply
from pipeline.sizing.simulate.simulation import Simulation

TRUSTED_FOR = 15 * SECOND  # after the last pod arrived
_MOST_OWNERS = 500


def _coming(sim: Simulation, groups: list[Group], clock: Clock) -> list[Group]:
    """Pods that their owners want, and that the scheduler has not refused yet."""
    tables, coming = sim.tables, []
    if all(clock.wall - group.pods[-1].created > TRUSTED_FOR for group in groups if group.pods):
        return []
    untried: Counter[Shape] = Counter()
    arrived: dict[Shape, int] = {}
    for (shape, _, message, _), pods in tables.cohorts.items():
        untried[shape] += len(pods) if message is None else 0
        arrived[shape] = max(arrived.get(shape, 0), pods[-1].created)
    for _, owner in sorted(tables.objects["ReplicaSet"].items())[:_MOST_OWNERS]:
        shapes = tables.shape_index.having(OWNER, owner["uid"])
        missing = owner["replicas"] - sum(shape.pods - shape.ended - untried[shape] for shape in shapes)
        newest = max((arrived[shape] for shape in shapes if shape in arrived), default=clock.wall)
        if missing > 0 and clock.wall - newest <= TRUSTED_FOR:
            coming.append(Group.of(Shape(owner["shape"]), (), missing))
    sim.budget.spent += 20 * len(coming)
    return coming


def favourites_for_burst(
    sim: Simulation, supply: Supply, choice: PoolChoice, groups: list[Group], clock: Clock
) -> Favourites:
    """The pools that hold the waiting and the coming pods for the lowest price, if any are coming."""
    if not sim.tables.objects["ReplicaSet"] or not (waiting := [group for group in groups if sim.left[group]]):
        return Favourites()
    largest = max(waiting, key=lambda group: (len(choice.options(group)) > 1, sim.left[group]))
    able = [stock for stock in choice.worth_buying(largest) if supply.available(stock, Reach.ALLOWED)]
    stocks = preferred(able, tier)
    if len(stocks) < 2 or not all_priced(stocks):
        return Favourites()
    waiting = [group for group in waiting if not choice.options(group).keys().isdisjoint(stocks)]
    holders = {
        group: {stock for stock in stocks if sim.holds(group, stock.pool.templates[0])}
        for group in _coming(sim, waiting, clock)
    }
    if not (coming := [group for group, own in holders.items() if own]):
        return Favourites()
    names = sorted({name for group in (*waiting, *coming) for name, _ in group.requests})

    def vector(amounts: dict[str, int]) -> np.ndarray:
        return np.array([amounts.get(name, 0) for name in names], dtype=np.float64)

    def room(stock: Stock) -> np.ndarray:
        return vector(stock.pool.templates[0].room)

    now = sum((vector(dict(group.requests)) * sim.left[group] for group in waiting), vector({}))
    later = sum((vector(dict(group.requests)) * group.count for group in coming), vector({}))
    scraps = (now + later) / (sum(map(sim.left.__getitem__, waiting)) + sum(group.count for group in coming)) / 2

    def nodes_for(demand: np.ndarray, stock: Stock) -> float:
        """The scheduler fills each node as it turns Ready, with whatever pods come first. So every node gets the
        average mix, and one that is rich in memory does not make up for one that is rich in CPU."""
        return float((demand / np.maximum(room(stock) - scraps, 1)).max())

    def still_needed(demand: np.ndarray, stock: Stock) -> float:
        covered = sum(supply.available(own, Reach.UPCOMING) / max(nodes_for(demand, own), 1e-9) for own in stocks)
        return nodes_for(demand, stock) * (1 - covered)

    def price(stock: Stock) -> float:
        nodes = max(1, math.ceil(still_needed(now, stock)), still_needed(now + later, stock))
        return round((stock.pool.rules.price or 0) * nodes, 9)

    takes_all = [
        s for s in stocks if all(s in choice.options(g) for g in waiting) and all(s in holders[g] for g in coming)
    ]
    if not takes_all:
        return Favourites()
    best = min(takes_all, key=price)
    if still_needed(now + later, best) <= 0:
        return Favourites()  # By the sums, what is on its way would do. Only real packing can say what is missing.
    return Favourites(
        frozenset(stock for stock in takes_all if choice.twin[stock] is choice.twin[best]), frozenset(waiting)
    )
