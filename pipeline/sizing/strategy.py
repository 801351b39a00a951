"""The order in which one round places its groups."""

from itertools import groupby
from operator import le
from typing import NamedTuple

from pipeline.sizing.board import Board
from pipeline.sizing.buying import Buyer, Order
from pipeline.sizing.groups import Gang, Group
from pipeline.sizing.history import Seats
from pipeline.sizing.layout import seat_as_before
from pipeline.sizing.neighbours import Neighbours
from pipeline.sizing.repack import repack
from pipeline.sizing.seating import seat
from pipeline.sizing.supply import Reach, Supply

# Beyond this many pods, a group takes its turn on Ready nodes all at once, at the age of its oldest pod.
_MOST_PODS_IN_EXACT_ORDER = 500


class Way(NamedTuple):
    reaches: tuple[Reach, ...]
    order: Order = Order.LEAST_CHOICE
    as_before: bool = False


def seat_on_ready_nodes(board: Board, groups: list[Group], buyer: Buyer) -> None:
    real = [group for group in groups if group.pods]
    turns = [(group, group.count) for group in real]
    if sum(group.count for group in real) <= _MOST_PODS_IN_EXACT_ORDER:
        queue = sorted((-g.priority, not g.nominated, pod.created, pod.key, g) for g in real for pod in g.pods)
        turns = [(group, len(list(run))) for group, run in groupby(queue, key=lambda entry: entry[-1])]
    if not board.registered:
        return
    most_free = board.most_free()
    for group, count in turns:
        if group.nominated:
            board.place(group, [board.fleet.rows[group.nominated]], [count])
        elif all(map(le, group.size, most_free)) and not buyer.out_of_time:
            seat(board, group, board.fleet.ready, count)


class Strategy:
    def __init__(
        self, board: Board, supply: Supply, buyer: Buyer, groups: list[Group], elsewhere: set[Group], seats: Seats
    ) -> None:
        """`elsewhere`: groups that only a pool we do not pack could take; a gang does not wait for them."""
        self._supply, self._buyer, self._elsewhere = supply, buyer, elsewhere
        self._board, self._seats = board, seats
        self._groups = [group for group in groups if group.left]
        self.blocked: set[Gang] = set()

    def run(self) -> None:
        """Keeps the way that places the most pods on the fewest new nodes, and of equals the first."""
        supply, buyer = self._supply, self._buyer
        ways = [Way((Reach.ALLOWED,))]
        if any(supply.available(stock, Reach.UPCOMING) for stock in supply.stocks.values()):
            # Upcoming nodes come first. But the round that bought them chose among all pools, and may have
            # packed better; so that way is tried too before more are bought.
            ways.insert(0, Way((Reach.UPCOMING, Reach.ALLOWED)))
        mark = supply.mark()
        results = {ways[0]: self._place(ways[0])}
        if buyer.had_order_to_choose and buyer.has_time_to_spare:
            ways += [way._replace(order=order) for order in (Order.MOST_NODES, Order.LARGEST_PODS) for way in ways]
        if self._seats and Reach.UPCOMING in ways[0].reaches:
            # Packing is a heuristic: given the very nodes that it asked for, it may not find the same answer again.
            ways.insert(1, ways[0]._replace(as_before=True))
        for way in ways[1:]:
            if (0, 0) in results.values() or buyer.out_of_time:
                break
            supply.undo(mark)
            results[way] = self._place(way)
        if (best := min(results, key=results.__getitem__)) != next(reversed(results)):
            supply.undo(mark)
            buyer.extend_budget()
            self._place(best)

    def _is_incomplete(self, gang: Gang) -> bool:
        return gang.has_unfixable or any(group.left for group in gang.groups if group not in self._elsewhere)

    def _breaks_spread(self, first_placement: int) -> bool:
        board = self._board
        opens_zone = any(not stock.pool.zone_sizes[zone] for stock, zone, _ in self._supply.openings)
        placements = board.placements[first_placement:] if opens_zone else ()
        return any(group.spreads and Neighbours(board, group).is_overdrawn(rows) for group, rows, _ in placements)

    def _place(self, way: Way) -> tuple[int, int]:
        """Returns the pods left over that some pool fits, and the nodes bought."""
        supply, buyer = self._supply, self._buyer
        if way.as_before:
            seat_as_before(self._board, supply, self._groups, self._seats)
        mark = supply.mark()
        self._place_all(way)
        if buyer.had_order_to_choose and len(supply.openings) > mark[1] + 1 and not buyer.out_of_time:
            if repack(self._board, supply, mark):
                # The nodes saved may be allowed to pods that a limit stopped.
                self._buy([group for group in self._groups if group.gang not in self.blocked], way)
            else:
                supply.undo(mark)
                buyer.extend_budget()
                self._place_all(way)
        return sum(group.left for group in self._groups if buyer.has_options(group)), supply.bought

    def _place_all(self, way: Way) -> None:
        supply, groups = self._supply, self._groups
        self.blocked, self._board.foreseen = set(), []
        mark = supply.mark()
        self._buy(groups, way)
        if self._breaks_spread(mark[0]):
            # The nodes all come at once, so a zone that is new holds back every group, not just later ones.
            self._board.foreseen = list(dict.fromkeys(self._board.hosts[self._board.registered :]))
            supply.undo(mark)
            self._buyer.extend_budget()
            self._buy(groups, way)
        left_out = [group for group in groups if group.left and self._buyer.has_options(group)]
        outranked = (
            left_out
            and left_out[0].priority > groups[-1].priority
            and any(supply.is_tight(stock) for stock in supply.stocks.values())
        )
        if outranked or any(group.gang and (group.gang.probes or self._is_incomplete(group.gang)) for group in groups):
            supply.undo(mark)
            self._buyer.extend_budget()
            self._place_in_turn(way)

    def _place_in_turn(self, way: Way) -> None:
        """Packing everything together needs the fewest nodes, but knows neither priorities nor gangs."""
        turns: dict[Gang | int, list[Group]] = {}
        for group in self._groups:
            turns.setdefault(group.gang or group.priority, []).append(group)
        for owner, groups in turns.items():
            mark = self._supply.mark()
            probes = (
                [probe for probe in owner.probes if self._buyer.has_options(probe)] if isinstance(owner, Gang) else []
            )
            self._buy(groups + probes, way)
            if isinstance(owner, Gang) and (self._is_incomplete(owner) or any(probe.left for probe in probes)):
                self._supply.undo(mark)
                self.blocked.add(owner)
            elif probes:
                self._supply.undo(mark)
                self._buy(groups, way)
        self._buy([group for group in self._groups if group.wants and not group.gang], way)

    def _buy(self, groups: list[Group], way: Way) -> None:
        for reach in way.reaches:
            self._buyer.buy(groups, reach, way.order)
