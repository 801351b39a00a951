"""Where further nodes can come from: those on their way, then new ones, within the limits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from itertools import chain, cycle, islice, repeat
from typing import NamedTuple

from pipeline.model.base import make, plural
from pipeline.model.config import MAX_NODES, Policy
from pipeline.sizing.cluster.history import Clock, History
from pipeline.sizing.cluster.pools import Pool
from pipeline.sizing.simulate.simulation import Simulation

_MOST_IMAGINED = 50_000


class Reach(Enum):
    """Which nodes a pass may use."""

    UPCOMING = "only nodes that are on their way"
    ALLOWED = "also new nodes, within the limits"
    UNLIMITED = "as if no limit, backoff or hold applied"


class Limit(NamedTuple):
    """Why a pool may not grow."""

    code: str
    reason: str


class Stock:
    """One pool's nodes beyond the Ready ones."""

    def __init__(self, pool: Pool, asked: int, stop: Limit | None) -> None:
        self.pool, self.asked, self.stop = pool, asked, stop
        self.zone_sizes = dict(pool.zone_sizes)
        self.booting: dict[str, list[int]] = {zone: [] for zone in pool.zones}  # rows that are still unused
        self.templates = {host.zone: host for host in pool.templates}
        self.extra = 0  # unregistered nodes in use, of which the first `asked` are on their way

    @property
    def new(self) -> int:
        return max(0, self.extra - self.asked)

    @property
    def size(self) -> int:
        return len(self.pool.hosts) + max(self.extra, self.asked)

    def landing_zones(self, count: int) -> list[str]:
        """Where its next nodes go: each to the zone with the fewest."""
        sizes, zones = dict(self.zone_sizes), list[str]()
        while len(zones) < count and len(fewest := self.next_zones(sizes)) < len(sizes):
            zones += fewest
            sizes |= {zone: sizes[zone] + 1 for zone in fewest}
        return list(islice(chain(zones, cycle(sizes)), count))

    def next_zones(self, sizes: dict[str, int] | None = None) -> list[str]:
        sizes = sizes or self.zone_sizes
        fewest = min(sizes.values())
        return [zone for zone, size in sizes.items() if size == fewest]


class Opening(NamedTuple):
    """A node that is not Ready, and that the round counts on."""

    stock: Stock
    zone: str
    row: int


class Supply:
    """Opens nodes in the simulation, counts them against the limits, and takes them back."""

    def __init__(self, sim: Simulation, nominated: set[str], policy: Policy, history: History, clock: Clock) -> None:
        """`nominated`: nodes on which the scheduler is preempting."""
        self._sim, self._policy = sim, policy
        inventory = sim.inventory
        self.outage = None
        down = inventory.down_together
        nodes = len(inventory.hosts) - len(inventory.down_hosts) + down
        if down > policy.outage_nodes and down * 100 > policy.outage_percent * nodes:
            self.outage = Limit("outage", f"{down} of {nodes} nodes are down, so every pool keeps its size")
        self.stocks: dict[str, Stock] = {}
        for name, pool in inventory.pools.items():
            past = history.pool(name)
            backoff = (
                None
                if clock.passed(past.backoff_until)
                else Limit("backoff", f"{name} is backing off: {past.backoff_reason}")
            )
            self.stocks[name] = Stock(pool, past.asked, self.outage or backoff)
        self._nodes = len(inventory.hosts) + sum(stock.asked for stock in self.stocks.values())
        self.bought = self._bought_live = 0
        self.openings: list[Opening] = []
        self.new_rows: set[int] = set()
        self.fillers: set[int] = set()
        self.freeing: set[int] = set()  # Ready nodes whose room counts on pods that are about to end
        self._most_at_once = policy.max_nodes_per_scale_up
        for row in inventory.upcoming_rows:
            host, load = sim.hosts[row], sim.tables.loads.get(sim.hosts[row].name)
            if not host.offers_room:
                continue
            booting = self.stocks[host.pool].booting.get(host.zone) if host.pool and host.room else None
            # One that is just like its template is packed like a new node, so that rounds agree with each other.
            if booting is None or host.name in nominated or (load and not all(shape.role for shape in load.shapes)):
                sim.set_open(row, True)
            else:
                booting.insert(0, row)

    def _limits(self, stock: Stock) -> dict[str, int]:
        """How many more nodes each limit allows."""
        most, total = stock.pool.rules.limit, self._policy.max_nodes_total
        bought = self._bought_live if stock.pool.live else self.bought  # Advice must not use up a live pool's room.
        return {
            "max": MAX_NODES if most is None else most - stock.size,
            "max_nodes_total": MAX_NODES if total is None else total - self._nodes - bought,
            "max_nodes_per_scale_up": self._most_at_once - bought,
        }

    @contextmanager
    def over_several_rounds(self) -> Iterator[None]:
        """For trying whether a gang can be completed. The caller undoes what it buys."""
        self._most_at_once += _MOST_IMAGINED
        yield
        self._most_at_once = self._policy.max_nodes_per_scale_up

    def can_buy(self, stock: Stock) -> int:
        return 0 if stock.stop else max(0, min(self._limits(stock).values()))

    def is_tight(self, stock: Stock) -> bool:
        """Whether a limit keeps the pool from one more node in some zone."""
        sizes = stock.zone_sizes.values()
        return self.available(stock, Reach.ALLOWED) < (max(sizes) + 1) * len(sizes) - sum(sizes)

    def binding_limit(self, stock: Stock) -> Limit:
        limits = self._limits(stock)
        code = min(limits, key=lambda name: max(limits[name], 0))
        in_all, at_once = self._policy.max_nodes_total or 0, self._policy.max_nodes_per_scale_up
        return stock.stop or Limit(
            code,
            {
                "max": f"{stock.pool.name} may have at most {plural(stock.pool.rules.limit or 0, 'node')} (max)",
                "max_nodes_total": f"the cluster may have at most {plural(in_all, 'node')} (max_nodes_total)",
                "max_nodes_per_scale_up": f"one round adds at most {plural(at_once, 'node')} (max_nodes_per_scale_up)",
            }[code],
        )

    @property
    def imaginable(self) -> int:
        """How many more nodes a round may work out beyond the limits, only to say what is wanted."""
        return max(0, self._policy.max_nodes_per_scale_up + _MOST_IMAGINED - len(self.openings))

    def unregistered(self, stock: Stock, reach: Reach) -> int:
        """How many more nodes the pool can give, apart from booting ones."""
        if reach is Reach.UNLIMITED:
            return self.imaginable
        return max(0, stock.asked - stock.extra) + (self.can_buy(stock) if reach is Reach.ALLOWED else 0)

    def available(self, stock: Stock, reach: Reach) -> int:
        return sum(map(len, stock.booting.values())) + self.unregistered(stock, reach)

    def route(self, stock: Stock, is_useful: Callable[[str], bool], reach: Reach, wins_ties: bool = False) -> list[str]:
        """The zones in which nodes will land, up to the first useful one; none if it is out of reach."""
        useful = list(filter(is_useful, stock.pool.zones))
        if booting := [zone for zone in useful if stock.booting[zone]]:
            return booting[:1]
        sizes, route = dict(stock.zone_sizes), []
        for _ in range(self.unregistered(stock, reach) if useful else 0):
            # A tie goes against the pod, unless an earlier round has allowed for it.
            zone = (max if wins_ties else min)(stock.next_zones(sizes), key=useful.__contains__)
            route.append(zone)
            sizes[zone] += 1
            if zone in useful:
                return route
        return []

    def open_route(self, stock: Stock, route: list[str]) -> list[int]:
        if stock.booting[route[-1]]:
            return [self._open_booting(stock, route[-1])]
        start = len(self._sim.hosts)
        rows = list(self._order(stock, route, start))
        self._add_to_simulation(len(rows))
        self.fillers.update(rows[:-1])
        return rows

    def open_evenly(self, twins: list[Stock], count: int, reach: Reach) -> list[int]:
        """Open up to `count` nodes wherever they land, each in the smallest of these pools."""
        rows = [
            self._open_booting(stock, zone)
            for stock, zone in [(s, zone) for s in twins for zone, booting in s.booting.items() for _ in booting][
                :count
            ]
        ]
        start = row = len(self._sim.hosts)
        while len(rows) < count and (able := [s for s in twins if self.unregistered(s, reach)]):
            stock = min(able, key=lambda s: (s.extra >= s.asked, s.size))
            more = 1 if len(able) > 1 else min(count - len(rows), self.unregistered(stock, reach))
            rows += self._order(stock, stock.landing_zones(more), row)
            row += more
        self._add_to_simulation(row - start)
        return rows

    def grant(self, stock: Stock, count: int) -> int:
        """Buy up to `count` nodes that no placement stands behind. This cannot be undone."""
        if count := max(0, min(count, self.can_buy(stock))):
            stock.extra = max(stock.extra, stock.asked) + count
            self._note_bought(stock, count)
        return count

    def cancel(self, node: Opening) -> None:
        """Buy one node less, and close this empty row. This cannot be undone."""
        stock = node.stock
        # A pool's nodes are alike, so if this one is on its way already, it stands in for a new one.
        new = [row for other, _, row in self.openings if other is stock and row in self.new_rows]
        self.new_rows.remove(node.row if node.row in new else new[-1])
        self.openings.remove(node)
        self._sim.set_open(node.row, False)
        stock.zone_sizes[node.zone] -= 1
        stock.extra -= 1
        self._note_bought(stock, -1)
        self._nodes += stock.pool.live  # It keeps its room under max_nodes_total.

    def _note_bought(self, stock: Stock, count: int) -> None:
        self.bought += count
        self._bought_live += count * stock.pool.live

    def _open_booting(self, stock: Stock, zone: str) -> int:
        row = stock.booting[zone].pop()
        self._sim.set_open(row, True)
        self.openings.append(Opening(stock, zone, row))
        return row

    def _order(self, stock: Stock, zones: list[str], first_row: int) -> range:
        rows, new_before = range(first_row, first_row + len(zones)), stock.new
        for zone in set(zones):
            stock.zone_sizes[zone] += zones.count(zone)
        stock.extra += len(zones)
        if new := stock.new - new_before:
            self._note_bought(stock, new)
            self.new_rows.update(rows[-new:])
        self.openings += map(make, repeat(Opening), zip(repeat(stock), zones, rows))
        return rows

    def _add_to_simulation(self, count: int) -> None:
        if count:
            self._sim.budget.spent += 2 * count
            self._sim.add_nodes([stock.templates[zone] for stock, zone, _ in self.openings[-count:]])

    def empty_fillers(self) -> set[int]:
        """New nodes that only lead their pool to a zone."""
        fillers = self.fillers & self.new_rows
        return fillers.difference(*(placement.rows for placement in self._sim.placements)) if fillers else fillers

    def mark(self) -> tuple[int, int]:
        return len(self._sim.placements), len(self.openings)

    def undo(self, mark: tuple[int, int]) -> None:
        self._sim.undo_to(mark[0])
        while len(self.openings) > mark[1]:
            stock, zone, row = self.openings.pop()
            if row < self._sim.registered:
                stock.booting[zone].append(row)
                self._sim.set_open(row, False)
                continue
            self._sim.remove_last_node()
            self._note_bought(stock, -(stock.extra > stock.asked))
            stock.extra -= 1
            stock.zone_sizes[zone] -= 1
            self.new_rows.discard(row)
            self.fillers.discard(row)
