"""Chooses the machine type for a burst whose pods are still being made.

A controller makes about 20 pods a second. Each round sees only a few, for which the smallest node is the cheapest; so
a burst would end on many small nodes, each with its own daemons and scraps. But a ReplicaSet says how many pods it
wants. That only chooses the type: nodes are still bought for refused pods alone, so a wrong hint costs at most one.
"""

from collections import Counter
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pipeline.model.objects import Shape
from pipeline.model.tables import OWNER
from pipeline.model.times import SECOND
from pipeline.sizing.cluster.history import Clock
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.choice import Favourites, PoolChoice, all_priced, preferred, tier
from pipeline.sizing.grow.pod_queue import PodQueue
from pipeline.sizing.grow.supply import Reach, Stock, Supply
from pipeline.sizing.simulate.simulation import Simulation

TRUSTED_FOR = 15 * SECOND  # after the last pod arrived
_MOST_OWNERS = 500
_MOST_NODES_AHEAD = 50


def _coming(sim: Simulation, groups: list[Group], clock: Clock) -> list[Group]:
    """Pods that their owners want, and that the scheduler has not refused yet. They are made in this order."""
    tables, coming = sim.tables, []
    if all(clock.wall - group.pods[-1].created > TRUSTED_FOR for group in groups if group.pods):
        return []
    untried: Counter[Shape] = Counter()
    arrived: dict[Shape, int] = {}
    for (shape, _, message, _), pods in tables.cohorts.items():
        untried[shape] += len(pods) if message is None else 0
        arrived[shape] = max(arrived.get(shape, 0), pods[-1].created)
    for owner in islice(tables.objects["ReplicaSet"].values(), _MOST_OWNERS):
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
    takes_all = [
        s for s in stocks if all(s in choice.options(g) for g in waiting) and all(s in holders[g] for g in coming)
    ]
    queue = PodQueue([(group, sim.left[group]) for group in waiting], coming, sim.budget)
    for stock in _on_their_way(sim, stocks) if takes_all else ():
        queue.fill(stock.pool.templates[0])
    if not (takes_all and queue.has_pods):
        return Favourites()  # What is on its way may do. Only real packing can say what is missing.
    unit_prices = _unit_prices(queue.resources, takes_all)
    widest = max(stock.pool.templates[0].room.get("cpu", 0) for stock in takes_all)

    def value_for_money(stock: Stock) -> float:
        """Over the pods that wait, and at least over as many as the largest type would take."""
        own, host, used, nodes = queue.copy(), stock.pool.templates[0], np.zeros(len(unit_prices)), 0
        while (
            own.has_pods
            and nodes < _MOST_NODES_AHEAD
            and (own.has_waiting or (nodes + 0.5) * host.room.get("cpu", 0) < widest)
        ):
            used, nodes = used + own.fill(host), nodes + 1
        return round(float(used @ unit_prices) / max(nodes * (stock.pool.rules.price or 0), 1e-9), 6)

    best = max(takes_all, key=value_for_money)
    return Favourites(
        frozenset(stock for stock in takes_all if choice.twin[stock] is choice.twin[best]), frozenset(waiting)
    )


def _on_their_way(sim: Simulation, stocks: list[Stock]) -> list[Stock]:
    """The pool of each upcoming node, in the order in which they are likely to start."""
    booting = [(sim.hosts[row].node, stock) for stock in stocks for rows in stock.booting.values() for row in rows]
    booting.sort(key=lambda entry: entry[0].created if entry[0] else 0)
    return [stock for _, stock in booting] + [stock for stock in stocks for _ in range(stock.asked)]


def _unit_prices(resources: list[str], stocks: list[Stock]) -> NDArray[np.float64]:
    """What one unit of each resource is worth, as best fits these pools' prices. A node's count of pods is free."""
    sizes = np.array(
        [[s.pool.templates[0].allocatable.get(name, 0) * (name != "pods") for name in resources] for s in stocks]
    )
    scale = np.maximum(sizes.max(axis=0), 1)
    fitted = np.linalg.lstsq(sizes / scale, np.array([stock.pool.rules.price or 0 for stock in stocks]), rcond=0.01)[0]
    prices: NDArray[np.float64] = np.maximum(fitted, 0) / scale
    return prices
