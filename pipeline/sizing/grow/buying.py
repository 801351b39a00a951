"""Finds nodes for the groups that Ready nodes have no room for."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from enum import Enum
from functools import partial
from itertools import groupby
from typing import NamedTuple

from pipeline.model.base import make
from pipeline.sizing.checks.resources import Vector, pods_that_fit
from pipeline.sizing.checks.tallies import PER_NODE
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.choice import PoolChoice, all_priced, preferred
from pipeline.sizing.grow.supply import Limit, Reach, Stock, Supply
from pipeline.sizing.simulate.patterns import Item, Pattern, lower_bound, node_count, pack, packing_work, total_size
from pipeline.sizing.simulate.seating import Seating, seat
from pipeline.sizing.simulate.simulation import Placement, Simulation

_ITEMS_TO_COMPARE = 10


class Order(Enum):
    """Which groups go first, and so leave room that the others can use."""

    LEAST_CHOICE = "those that fewest pools fit"
    MOST_NODES = "those that need the most nodes"
    LARGEST_PODS = "those of which a node holds the fewest"


class Batch(NamedTuple):
    """Groups that get their nodes in one step."""

    together: bool  # packed in bulk; otherwise it is one group, placed node by node
    stocks: tuple[Stock, ...]  # the preferred pools that fit
    groups: list[Group]


def _rivals_for_zones(sim: Simulation, groups: list[Group]) -> list[Group]:
    """Groups that bar each other from whole zones, and those that they wait for."""
    linked = {group: sim.links[group] for group in groups if group in sim.links}
    feeders = Counter(tally for links in linked.values() for tally in links.feeds if tally.key not in PER_NODE)
    rivals = {g for g, links in linked.items() if any(feeders[t] > (t in links.feeds) for t in links.avoids)}
    wanted = {tally for group in rivals for tally in linked[group].wants}
    return [group for group, links in linked.items() if group in rivals or not wanted.isdisjoint(links.feeds)]


def as_item(sim: Simulation, group: Group) -> Item:
    if group not in sim.links:
        return make(Item, (sim.sizes[group], sim.left[group], 0, 0))
    links = sim.links[group]
    feeds, avoids = (sum({t.bit for t in tallies if t.key in PER_NODE}) for tallies in (links.feeds, links.avoids))
    return Item(sim.sizes[group], sim.left[group], feeds, avoids)


class Buyer:
    """Groups that any node of a pool suits are packed together; the others get their nodes one by one."""

    def __init__(
        self,
        sim: Simulation,
        supply: Supply,
        choice: PoolChoice,
        groups: list[Group],
        refused: Mapping[Group, Mapping[Stock, Limit]],
    ) -> None:
        """`groups` are in the order of the scheduler's queue."""
        self._sim, self._supply, self._choice = sim, supply, choice
        self._refused, self._budget, self._left = refused, sim.budget, sim.left
        # The queue settles who gets a zone, whatever order would place more pods.
        self.turns = {group: turn for turn, group in enumerate(_rivals_for_zones(sim, groups))}
        self.had_order_to_choose = False
        self._least_rooms: dict[tuple[Stock, ...], Vector] = {}
        self.tried: set[Group] = set()  # those that were looked at one by one, to the end

    def has_options(self, group: Group) -> bool:
        return bool(self._choice.options(group))

    def buy(self, groups: list[Group], reach: Reach, order: Order = Order.LEAST_CHOICE) -> None:
        """Repeats while there is progress: a full pool overflows, and one group's pods can attract another's."""
        placements, has_rules = -1, bool(self._sim.unpackable or self._sim.links)
        while len(self._sim.placements) > placements and (groups := [group for group in groups if self._left[group]]):
            placements = len(self._sim.placements)
            able = {stock for stock in self._supply.stocks.values() if self._supply.available(stock, reach)}
            batches: dict[tuple[bool, tuple[Stock, ...]], list[Group]] = defaultdict(list)
            choices: dict[Hashable, tuple[tuple[Stock, ...], bool]] = {}
            for group in groups:
                outlook = group if group in self._refused else self._choice.outlook(group)
                if (chosen := choices.get(outlook)) is None:
                    chosen = choices[outlook] = self._preferred_stocks(group, able, reach)
                stocks, in_every_zone = chosen
                together = in_every_zone and not (has_rules and self._goes_node_by_node(group))
                batches[together, stocks].append(group)
            for batch in self._in_order(batches, order):
                if batch.together:
                    self._buy_together(batch.groups, list(batch.stocks), reach)
                else:
                    self._buy_singly(batch.groups[0], able, reach)

    def _goes_node_by_node(self, group: Group) -> bool:
        sim = self._sim
        return (
            group in sim.unpackable or group in self.turns or (group in sim.links and sim.links[group].depends_on_place)
        )

    def _pods_per_node(self, group: Group, stock: Stock) -> int:
        if group in self._sim.unpackable:
            return max(self._sim.holds(group, host) for host in stock.pool.templates)
        return pods_that_fit(self._sim.sizes[group], self._least_room([stock]))

    def _preferred_stocks(self, group: Group, able: set[Stock], reach: Reach) -> tuple[tuple[Stock, ...], bool]:
        """With whether the group fits each of them in all of its zones."""
        stocks, options = self._stocks_for(group, able, reach), self._choice.options(group)
        self._sim.budget.spent += len(options)
        if len(stocks) > 1:
            stocks = preferred(stocks, partial(self._choice.rank, group))
        return tuple(stocks), all(len(options[stock]) == len(stock.pool.zones) for stock in stocks)

    def _in_order(self, found: dict[tuple[bool, tuple[Stock, ...]], list[Group]], order: Order) -> list[Batch]:
        batches = [
            Batch(together, stocks, own)
            for (together, stocks), groups in found.items()
            for own in ([groups] if together else [[group] for group in sorted(groups, key=self._hardest_first)])
        ]
        self.had_order_to_choose |= sum(bool(batch.stocks) for batch in batches) > 1

        def rank(batch: Batch) -> tuple[bool, bool, int, list[int], bool]:
            if not batch.stocks:
                return True, True, 0, [], batch.together
            first = batch.stocks[0]
            if order is Order.MOST_NODES:
                turn = [-max(self._nodes_needed(group, first, self._left[group]) for group in batch.groups)]
            elif order is Order.LARGEST_PODS:
                turn = [min(self._pods_per_node(group, first) for group in batch.groups)]
            else:
                # Only pods that need a device get its pool, and those in a pool of low priority fit no better one.
                turn = [not first.pool.devices, first.pool.rules.priority, len(batch.stocks)]
            in_queue = self.turns.get(batch.groups[0], len(self.turns))
            return False, not first.pool.live, in_queue, turn, batch.together

        return sorted(batches, key=rank)

    def _stocks_for(self, group: Group, able: set[Stock], reach: Reach, any_device: bool = False) -> list[Stock]:
        choice = self._choice
        stocks = choice.options(group) if any_device or reach is Reach.UPCOMING else choice.worth_buying(group)
        refused = self._refused.get(group, ()) if reach is Reach.ALLOWED else ()
        return [stock for stock in stocks if stock in able and stock not in refused]

    def _hardest_first(self, group: Group) -> tuple[int, int]:
        options = self._choice.options(group)
        return sum(map(len, options.values())), self._pods_per_node(group, next(iter(options))) if options else 0

    def _use_spare_room(self, groups: list[Group]) -> list[Group]:
        sim = self._sim
        if sim.spare:
            groups = sorted(groups, key=self._hardest_first)
        # Real pods have been offered the Ready nodes already.
        for group in groups if sim.spare else [group for group in groups if not group.pods]:
            if not self._budget.is_spent:
                seat(sim, group, sim.open)
        return [group for group in groups if self._left[group]]

    def _buy_together(self, groups: list[Group], stocks: list[Stock], reach: Reach) -> None:
        groups = self._use_spare_room(groups)
        stocks = [stock for stock in stocks if self._supply.available(stock, reach)]
        if not groups or not stocks or self._budget.is_spent:
            return
        twins, patterns = self._best_packing([as_item(self._sim, group) for group in groups], stocks)
        rows = self._supply.open_evenly(twins, node_count(patterns), reach)
        placements, start = list[Placement](), 0
        for nodes, contents in patterns:
            if own := rows[start : start + nodes]:
                each = {count: [count] * len(own) for count in set(contents.values())}
                placements += [make(Placement, (groups[item], own, each[count])) for item, count in contents.items()]
            start += nodes
        self._sim.place_all(placements)

    def _least_room(self, stocks: list[Stock]) -> Vector:
        """What a node has in whichever of these pools and zones it lands."""
        if (room := self._least_rooms.get(key := tuple(stocks))) is None:
            rooms = (self._choice.rooms[host] for stock in stocks for host in stock.pool.templates)
            room = self._least_rooms[key] = tuple(map(min, zip(*rooms, strict=True)))
        return room

    def _best_packing(self, items: list[Item], stocks: list[Stock]) -> tuple[list[Stock], list[Pattern]]:
        alike: dict[object, list[Stock]] = {}
        for stock in stocks:
            # A DaemonSet or a few millicores can let one twin hold a pod less than the other.
            fits = [pods_that_fit(item.size, self._least_room([stock])) for item in items[:_ITEMS_TO_COMPARE]]
            alike.setdefault((self._choice.twin[stock], *fits), []).append(stock)
        families = {twins[0]: twins for twins in alike.values()}
        rooms = {first: self._least_room(twins) for first, twins in families.items()}
        totals = total_size(items)
        score = partial(self._choice.score, totals=totals, by_price=all_priced(stocks))
        packings: list[tuple[float, str, Stock, list[Pattern]]] = []
        for bound, name, first in sorted(
            (score({s: lower_bound(totals, room)}), s.pool.name, s) for s, room in rooms.items()
        ):
            if packings and ((bound, name) > min(packings)[:2] or self._budget.is_spent):
                break
            patterns = pack(items, rooms[first], totals)
            self._sim.budget.spent += packing_work(len(items), patterns)
            packings.append((score({first: node_count(patterns)}), name, first, patterns))
        _, _, first, patterns = min(packings)
        return families[first], patterns

    def _buy_singly(self, group: Group, able: set[Stock], reach: Reach) -> None:
        if self._budget.is_spent:
            return
        seating = Seating(self._sim, group, self._sim.open)
        seating.fill()
        self._sim.budget.spent += 5 * len(self._choice.options(group))
        tiers, with_devices = (self._tiers(group, self._stocks_for(group, able, reach, own)) for own in (False, True))
        needed = {stock: self._nodes_needed(group, stock, seating.left) for stock in self._choice.options(group)}
        totals = tuple(amount * max(seating.left, 1) for amount in self._sim.sizes[group])
        plain = self._choice.worth_buying(group)
        was_cut_short = False
        while seating.left and not (was_cut_short := self._budget.is_spent):
            # A pool that the pod's affinity or spread rules out does not fit, so a device pool may have to do.
            plain_fits = tiers == with_devices or any(self._useful_zones(seating, group, stock) for stock in plain)
            routes = (
                self._best_route(seating, group, t, needed, totals, reach)
                for t in (tiers if plain_fits else with_devices)
            )
            found = next(filter(None, routes), None)
            if found is None:
                break
            left, mark = seating.left, self._supply.mark()
            for row in self._supply.open_route(*found):
                seating.opened(row)
            seating.fill()
            if seating.left == left:
                # A node that lands in a zone where the pod cannot go lowered the floor of its spread.
                self._supply.undo(mark)
                break
        seating.commit()
        if not was_cut_short:
            self.tried.add(group)

    def _tiers(self, group: Group, stocks: list[Stock]) -> list[list[Stock]]:
        links = self._sim.links[group]
        if stocks and any(tally.key in PER_NODE and tally in links.feeds for tally in links.wants):
            # Pods that must share a node get no second one, so it had better hold them all.
            holds = {stock: min(self._left[group], self._pods_per_node(group, stock)) for stock in stocks}
            stocks = [stock for stock in stocks if holds[stock] == max(holds.values())]
        rank = partial(self._choice.rank, group)
        return [list(equal) for _, equal in groupby(sorted(stocks, key=rank), key=rank)]

    def _useful_zones(self, seating: Seating, group: Group, stock: Stock) -> set[str]:
        zones = self._choice.options(group)[stock]
        return {host.zone for host in stock.pool.templates if host.zone in zones and seating.quotas.allow(host)}

    def _nodes_needed(self, group: Group, stock: Stock, pods: int) -> int:
        links = self._sim.links[group]
        per_node = [1 if links.needs_own_node else max(1, self._pods_per_node(group, stock))]
        per_node += [rule.max_skew for rule, tally in links.spreads if tally.key in PER_NODE]
        return max(1, -(-pods // min(per_node)))

    def _best_route(
        self,
        seating: Seating,
        group: Group,
        stocks: list[Stock],
        needed: dict[Stock, int],
        totals: tuple[int, ...],
        reach: Reach,
    ) -> tuple[Stock, list[str]] | None:
        sim, by_price = self._sim, all_priced(stocks)
        routes = []
        for stock in stocks:
            sim.budget.spent += 25
            useful = self._useful_zones(seating, group, stock)
            if route := self._supply.route(stock, useful.__contains__, reach):
                score = self._choice.score({stock: needed[stock] + len(route) - 1}, totals, by_price)
                on_its_way = bool(stock.booting[route[-1]]) or stock.extra < stock.asked
                routes.append(((score, self._choice.twin[stock].pool.name, not on_its_way, stock.size), stock, route))
        return min(routes, key=lambda found: found[0])[1:] if routes else None
