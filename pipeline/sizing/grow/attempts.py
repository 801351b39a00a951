"""Places all of a round's groups in one given way, and says how well that went.

Packing is a heuristic, so a round may try several ways and keep the best; see `search` and `shared_pools`.
"""

from typing import NamedTuple

from pipeline.sizing.cluster.history import Seats
from pipeline.sizing.demand.groups import Gang, Group
from pipeline.sizing.grow.buying import Buyer, Order
from pipeline.sizing.grow.choice import Favourites, PoolChoice
from pipeline.sizing.grow.layout import seat_as_before
from pipeline.sizing.grow.repack import repack
from pipeline.sizing.grow.supply import Reach, Stock, Supply
from pipeline.sizing.simulate.simulation import Simulation

# For some pools, the zones in which their next nodes land.
Routes = tuple[tuple[Stock, tuple[str, ...]], ...]


class Way(NamedTuple):
    reaches: tuple[Reach, ...]  # one pass for each
    order: Order = Order.LEAST_CHOICE
    seats: Seats | None = None  # to start from: the upcoming nodes that the last round gave each group
    favourites: Favourites = Favourites()
    routes: Routes = ()  # nodes to open before anything is placed


class Attempt(NamedTuple):
    way: Way
    left: tuple[int, ...]  # pods without a place, though some pool fits them; by priority, highest first
    bought: int
    new: dict[Stock, int]
    wasteful_routes: Routes  # of the pools that reach a zone through nodes which stay empty
    shut_out: list[Group]  # groups with such pods, whose chances depend on where other groups go

    @property
    def rank(self) -> tuple[tuple[int, ...], int]:
        """Lower is better."""
        return self.left, self.bought


class Placer:
    """The simulation always holds its latest attempt."""

    def __init__(
        self,
        sim: Simulation,
        supply: Supply,
        choice: PoolChoice,
        buyer: Buyer,
        groups: list[Group],
        elsewhere: set[Group],
    ) -> None:
        """`elsewhere`: groups that only a pool we do not pack could take; a gang does not wait for them."""
        self.sim, self.supply, self.choice, self.buyer, self._elsewhere = sim, supply, choice, buyer, elsewhere
        self.groups = [group for group in groups if sim.left[group]]
        self._priorities = sorted({group.shape.rules.priority or 0 for group in self.groups}, reverse=True)
        self._start = supply.mark()
        self._latest: Way | None = None
        self.blocked: set[Gang] = set()

    @property
    def is_limited(self) -> bool:
        return bool(self.blocked) or any(map(self.supply.is_tight, self.supply.stocks.values()))

    def keep(self, attempt: Attempt) -> None:
        if attempt.way != self._latest:
            self.sim.budget.start_pass()
            self.attempt(attempt.way)
        self.choice.favourites = Favourites()

    def attempt(self, way: Way) -> Attempt:
        sim, supply, buyer = self.sim, self.supply, self.buyer
        supply.undo(self._start)
        self._latest, self.choice.favourites = way, way.favourites
        if way.seats:
            seat_as_before(sim, supply, self.groups, way.seats)
        for stock, zones in way.routes:
            supply.open_route(stock, list(zones))
        mark = supply.mark()
        self._place_all(way)
        if buyer.had_order_to_choose and len(supply.openings) > mark[1] + 1 and not sim.budget.is_spent:
            if repack(sim, supply, mark):
                # The nodes saved may be allowed to pods that a limit stopped.
                self._buy([group for group in self.groups if group.gang not in self.blocked], way)
            else:
                self._start_over(mark)
                self._place_all(way)
        left_out = self._left_out()
        left = dict.fromkeys(self._priorities, 0)
        for group in left_out:
            left[group.priority] += sim.left[group]
        new = {stock: stock.new for stock in supply.stocks.values() if stock.new}
        shut_out = [group for group in left_out if sim.links[group].wants or group in buyer.turns]
        return Attempt(way, tuple(left.values()), supply.bought, new, self._wasteful_routes(), shut_out)

    def _wasteful_routes(self) -> Routes:
        openings, empty = self.supply.openings, self.supply.empty_fillers()
        stocks = dict.fromkeys(
            stock for stock, _, row in openings if row in empty and not stock.pool.states["upcoming"]
        )
        return tuple((stock, tuple(zone for own, zone, _ in openings if own is stock)) for stock in stocks)

    def _start_over(self, mark: tuple[int, int]) -> None:
        self.supply.undo(mark)
        self.sim.budget.start_pass()

    def _left_out(self) -> list[Group]:
        return [group for group in self.groups if self.sim.left[group] and self.buyer.has_options(group)]

    def _is_incomplete(self, gang: Gang) -> bool:
        left = sum(self.sim.left[group] for group in gang.groups if group not in self._elsewhere)
        return gang.has_unfixable or left > gang.optional_pods

    def _breaks_spread(self, first_placement: int) -> bool:
        sim = self.sim
        opens_zone = any(not stock.pool.zone_sizes[zone] for stock, zone, _ in self.supply.openings)
        placements = sim.placements[first_placement:] if opens_zone and sim.links else ()
        return any(sim.links[group].spreads and sim.quotas(group).are_overdrawn(rows) for group, rows, _ in placements)

    def _place_all(self, way: Way) -> None:
        sim, groups = self.sim, self.groups
        self.blocked, sim.rows.foreseen = set(), []
        mark = self.supply.mark()
        self._buy(groups, way)
        if self._breaks_spread(mark[0]):
            # The nodes all come at once, so a zone that is new holds back every group, not just later ones.
            sim.rows.foreseen = list(dict.fromkeys(sim.hosts[sim.registered :]))
            self._start_over(mark)
            self._buy(groups, way)
        left_out = self._left_out()
        outranked = left_out and left_out[0].priority > groups[-1].priority and self.is_limited
        if outranked or any(group.gang and (group.gang.probes or self._is_incomplete(group.gang)) for group in groups):
            self._start_over(mark)
            self._place_in_turn(way)

    def _place_in_turn(self, way: Way) -> None:
        """Packing everything together needs the fewest nodes, but knows neither priorities nor gangs."""
        turns: dict[Gang | int, list[Group]] = {}
        for group in self.groups:
            turns.setdefault(group.gang or group.priority, []).append(group)
        for owner, groups in turns.items():
            if isinstance(owner, Gang) and not self._can_complete(owner, groups, way):
                self.blocked.add(owner)
            else:
                self._buy(groups, way)
        self._buy([group for group in self.groups if self.sim.links[group].wants and not group.gang], way)

    def _can_complete(self, gang: Gang, groups: list[Group], way: Way) -> bool:
        mark, probes = self.supply.mark(), list(filter(self.buyer.has_options, gang.probes))
        with self.supply.over_several_rounds():
            self._buy(groups + probes, way)
        is_complete = not self._is_incomplete(gang) and not any(map(self.sim.left.get, probes))
        self.supply.undo(mark)
        return is_complete

    def _buy(self, groups: list[Group], way: Way) -> None:
        for reach in way.reaches:
            self.buyer.buy(groups, reach, way.order)
