"""Which pools could take a group, and which of them is preferred."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from operator import le
from typing import NamedTuple

from pipeline.model.names import INSTANCE_TYPE
from pipeline.model.objects import NodeRule
from pipeline.model.quantity import is_accelerator
from pipeline.sizing.checks.resources import Vector, as_array
from pipeline.sizing.cluster.pools import Pool, owner_labels
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.supply import Stock, Supply
from pipeline.sizing.simulate.simulation import Simulation

# The zones, by pool, in which an empty new node would take one of the group's pods.
Options = dict[Stock, list[str]]

# Machines of one type report slightly different memory.
_TWIN_TOLERANCE = 0.015
_MANY_GROUPS = 30


class Favourites(NamedTuple):
    """Pools that take every pod of these groups that another pool of their tier would."""

    stocks: frozenset[Stock] = frozenset()
    groups: frozenset[Group] = frozenset()


class _Kinds(NamedTuple):
    """The templates that one node rule admits. Those with the same room and DaemonSets are of one kind."""

    samples: list[Host]  # one of each kind
    templates: list[tuple[Stock, str, int]]  # each with its zone and kind
    options: dict[tuple[bool, ...], Options]  # by which kinds take a group

    def options_where(self, takes: tuple[bool, ...]) -> Options:
        if (options := self.options.get(takes)) is None:
            options = self.options[takes] = {}
            for stock, zone, number in self.templates:
                if takes[number]:
                    options.setdefault(stock, []).append(zone)
        return options


def tier(stock: Stock) -> tuple[bool, int]:
    return not stock.pool.live, -stock.pool.rules.priority


def preferred(stocks: list[Stock], rank: Callable[[Stock], tuple[int, ...]]) -> list[Stock]:
    best = min(map(rank, stocks), default=None)
    return [stock for stock in stocks if rank(stock) == best]


def all_priced(stocks: Iterable[Stock]) -> bool:
    return all(stock.pool.rules.price is not None for stock in stocks)


def _likeness(pool: Pool) -> object:
    host = pool.templates[0]
    labels = owner_labels(host.labels) | pool.rules.template.labels
    kinds = pool.blueprint.label_kinds if pool.blueprint else None
    zonal = {key for key in labels if kinds and (kinds.follows_zone(key) or key in kinds.alike_in_zone)}
    named = sorted((k, v) for k, v in labels.items() if v not in (pool.name, host.zone) and k not in zonal)
    return (
        pool.rules.price,
        pool.rules.priority,
        pool.live,
        host.taints,
        len(host.hardware.devices),
        host.labels.get(INSTANCE_TYPE),
        tuple(named),
    )


def _is_as_large(one: Host, other: Host) -> bool:
    sizes = [
        (one.allocatable.get(name, 0), other.allocatable.get(name, 0))
        for name in {*one.allocatable, *other.allocatable}
    ]
    return all(abs(a - b) <= _TWIN_TOLERANCE * a for a, b in sizes)


class PoolChoice:
    """Knows which pools' templates take a group, and ranks and prices those pools."""

    def __init__(self, sim: Simulation, supply: Supply) -> None:
        self._sim = sim
        self._stocks = [s for s in supply.stocks.values() if s.pool.templates and not s.pool.is_control_plane]
        self.rooms = {host: sim.room(host) for stock in self._stocks for host in stock.pool.templates}
        self._admitting: dict[NodeRule, _Kinds] = {}
        self._options: dict[Group, Options] = {}
        self._has_devices = any(stock.pool.devices for stock in self._stocks)
        self.favourites = Favourites()
        # Pools that differ only in name and zone map to the first of them.
        self.twin: dict[Stock, Stock] = {}
        firsts: dict[object, list[Stock]] = {}
        for stock in self._stocks:
            alike = firsts.setdefault(_likeness(stock.pool), [])
            first = next((s for s in alike if _is_as_large(s.pool.templates[0], stock.pool.templates[0])), stock)
            self.twin[stock] = first
            if first is stock:
                alike.append(stock)

    def rank(self, group: Group, stock: Stock) -> tuple[bool, int, bool]:
        return *tier(stock), group in self.favourites.groups and stock not in self.favourites.stocks

    def _kinds_admitting(self, rule: NodeRule) -> _Kinds:
        if rule not in self._admitting:
            kinds = self._admitting[rule] = _Kinds([], [], {})
            numbers: dict[str, int] = {}
            for stock in self._stocks:
                for host in stock.pool.templates:
                    self._sim.budget.spent += 2
                    if rule.admits(host.labels, host.taints):
                        number = numbers.setdefault(host.kind, len(numbers))
                        if number == len(kinds.samples):
                            kinds.samples.append(host)
                        kinds.templates.append((stock, host.zone, number))
        return self._admitting[rule]

    def options(self, group: Group) -> Options:
        """Groups that the same templates take share one answer."""
        if (options := self._options.get(group)) is None:
            sim, kinds = self._sim, self._kinds_admitting(group.rule)
            sim.budget.spent += 2 + len(kinds.samples)
            takes = tuple(
                [
                    all(map(le, sim.sizes[group], self.rooms[host])) and sim.further_checks_pass(group, host)
                    for host in kinds.samples
                ]
            )
            options = self._options[group] = kinds.options_where(takes)
        return options

    def look_up(self, groups: list[Group]) -> None:
        """Finds the options of many groups with array operations, where only their rule and size matter."""
        sim, by_rule = self._sim, defaultdict(list)
        for group in groups:
            if group.shape.rules.node is group.rule and not sim.has_further_checks(group):
                by_rule[group.shape.rules].append(group)
        for rules, own in by_rule.items():
            if len(own) >= _MANY_GROUPS and (kinds := self._kinds_admitting(rules.node)).samples:
                sizes = as_array(list(map(sim.sizes.__getitem__, own)))
                takes = [(sizes <= self.rooms[host]).all(axis=1).tolist() for host in kinds.samples]
                sim.budget.spent += len(own) * (1 + len(kinds.samples) // 10)
                self._options.update(zip(own, map(kinds.options_where, zip(*takes, strict=True)), strict=True))

    def outlook(self, group: Group) -> Hashable:
        """Equal for groups that have the same pools to choose from, and rank them alike."""
        needs_device = self._has_devices and any(is_accelerator(name) for name, _ in group.shape.requests)
        return id(self._options.get(group) or self.options(group)), needs_device, group in self.favourites.groups

    def worth_buying(self, group: Group) -> list[Stock]:
        """A pod that needs no accelerator gets no node with one while a pool without it fits."""
        stocks = list(self.options(group))
        if not self._has_devices or any(is_accelerator(name) for name, _ in group.shape.requests):
            return stocks
        kinds = {stock.pool.devices for stock in stocks}
        return [stock for stock in stocks if not any(other < stock.pool.devices for other in kinds)]

    def alternatives(self, groups: list[Group], single_pools: bool) -> list[Favourites]:
        """Each kind of pool, or else each pool, that one of the groups could have in place of another."""
        kinds: dict[Stock, set[Stock]] = {}
        for stocks in dict.fromkeys(tuple(preferred(self.worth_buying(group), tier)) for group in groups):
            firsts = {stock: stock if single_pools else self.twin[stock] for stock in stocks}
            for stock, first in firsts.items() if len(set(firsts.values())) > 1 else ():
                kinds.setdefault(first, set()).add(stock)
        return [Favourites(frozenset(kind), frozenset(groups)) for kind in kinds.values()]

    def _bought(self, nodes: Mapping[Stock, int], resource: str) -> int:
        return sum(self.twin[s].pool.templates[0].allocatable.get(resource, 0) * count for s, count in nodes.items())

    def cost(self, nodes: Mapping[Stock, int], by_price: bool) -> float:
        """The price of the nodes, or else their CPU."""
        if by_price:
            return round(sum((stock.pool.rules.price or 0) * count for stock, count in nodes.items()), 9)
        return self._bought(nodes, "cpu")

    def score(self, nodes: Mapping[Stock, int], totals: Vector, by_price: bool) -> float:
        """Lower is better: the price of the nodes, or else the share of their CPU and memory left unused."""
        used = {} if by_price else dict(zip(self._sim.resources.names, totals, strict=False))
        shares = [
            1 - used[name] / bought
            for name in ("cpu", "memory")
            if used.get(name) and (bought := self._bought(nodes, name))
        ]
        # Pods that request neither waste the least on the smallest node.
        return round(sum(shares), 9) if shares else self.cost(nodes, by_price)
