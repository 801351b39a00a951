"""Puts off nodes that the scheduler may well leave empty.

The scheduler does not know which node was bought for which pod. Pods that fit several pools can take the nodes
meant for pickier ones; their own then stay empty, and the pickier pods need a second round anyway. So half of the
nodes in doubt wait for that round, when it is known which pods are left.
"""

import numpy as np

from pipeline.model.config import Policy
from pipeline.sizing.board import Board
from pipeline.sizing.choice import Choice, tier
from pipeline.sizing.groups import Group
from pipeline.sizing.history import Clock, History, PutOff
from pipeline.sizing.layout import contents_by_row, place_by_row
from pipeline.sizing.seating import seat
from pipeline.sizing.supply import Limit, Opening, Stock, Supply

# Groups times pools. Each costs about 0.2 ms.
_MOST_REHEARSALS = 500


def _is_as_good(stock: Stock, chosen: Stock) -> bool:
    """Fewer nodes in the chosen pool push its pods towards the other, which must not go against the user's wishes."""
    price, chosen_price = stock.pool.rules.price, chosen.pool.rules.price
    dearer = price is not None and chosen_price is not None and price > chosen_price
    return tier(stock) <= tier(chosen) and stock.pool.devices <= chosen.pool.devices and not dearer


class _Contest:
    """The nodes of a plan, and which of them are in doubt."""

    def __init__(self, board: Board, supply: Supply, choice: Choice, first_placement: int) -> None:
        self._board, self._supply, self._choice, self._first = board, supply, choice, first_placement
        self.contents = contents_by_row(board.placements[first_placement:])
        self._nodes = [opening for opening in supply.openings if opening.row in self.contents]
        self.groups: dict[Stock, set[Group]] = {}
        for stock, _, row in self._nodes:
            self.groups.setdefault(stock, set()).update(self.contents[row])

    def rivals(self, contested: Stock) -> list[Opening]:
        """Nodes whose pods could all take those of the contested pool, while some of its own cannot go there."""
        options = self._choice.options
        others = {
            stock
            for stock in self.groups
            if stock is not contested
            and _is_as_good(contested, stock)
            and any(group.depends_on_place or stock not in options(group) for group in self.groups[contested])
        }
        return [
            node
            for node in self._nodes
            if node.stock in others and all(contested in options(group) for group in self.contents[node.row])
        ]

    def left_empty(self, contested: Stock, rivals: list[Opening]) -> list[Opening]:
        """Rehearses the worst case: the contested nodes come first, and other pools' pods lead the queue."""
        board, planned = self._board, self._board.placements[self._first :]
        unplaced = {placement.group: placement.group.left for placement in planned}
        guests = {group for node in rivals for group in self.contents[node.row]}
        early = np.zeros_like(board.open)
        early[[node.row for node in self._nodes if node.stock is contested]] = True
        board.undo_to(self._first)
        # The last pass is for pods whose affinity or spread waited for others.
        for rows in (early, board.open, board.open):
            for group in sorted(unplaced, key=lambda group: group not in guests):
                if group.left > unplaced[group]:
                    seat(board, group, rows, group.left - unplaced[group])
        used = contents_by_row(board.placements[self._first :])
        is_displaced = any(group.left > left for group, left in unplaced.items())
        board.undo_to(self._first)
        board.place_patterns(planned)
        return [node for node in rivals if is_displaced and node.row not in used]

    def cancel_half(self, nodes: list[Opening]) -> list[Group]:
        """Takes from the largest pools, so that they still grow evenly. Returns the groups that lost a place."""
        lost: list[Group] = []
        for _ in range(len(nodes) // 2):
            if able := [node for node in nodes if node.row in self.contents and self._can_shrink(node.stock)]:
                node = max(able, key=lambda node: (node.stock.size, node.row))
                self._supply.cancel(node)
                lost += self.contents.pop(node.row)
        if lost:
            self._board.undo_to(self._first)
            place_by_row(self._board, self.contents)
        return lost

    def _can_shrink(self, stock: Stock) -> bool:
        """A pool that spans zones cannot choose in which of them it does without a node."""
        zones, options = stock.pool.zones, self._choice.options
        anywhere = len(zones) == 1 or all(
            not group.depends_on_place and options(group).get(stock) == zones for group in self.groups[stock]
        )
        return anywhere and stock.new > 0 and stock.size > stock.pool.rules.min


class SecondWave:
    def __init__(self, supply: Supply, groups: list[Group], policy: Policy, history: History, clock: Clock) -> None:
        self._supply, self._policy, self._clock = supply, policy, clock
        # The groups that buy no more for now, each with the pool whose nodes it waits to see filled.
        self.waiting: dict[Group, Stock] = {}
        for group in groups if history.put_off else ():
            if (before := history.put_off.get(group.name)) and group.count <= before.pods and self._may_wait(group):
                stock = supply.stocks.get(before.pool)
                if stock and (stock.asked or stock.pool.states["upcoming"]):
                    self.waiting[group] = stock

    def _may_wait(self, group: Group) -> bool:
        return not group.gang and not self._clock.passed(self._clock.moment_of(group.created), self._policy.second_wave)

    def remember(self) -> dict[str, PutOff]:
        return {group.name: PutOff(stock.pool.name, group.count) for group, stock in self.waiting.items()}

    def limit(self, group: Group) -> Limit:
        return Limit(
            "second_wave",
            f"the scheduler may give it a new node of {self.waiting[group].pool.name} that is meant for other pods, "
            "so its own is bought once those have started",
        )

    def put_off(self, board: Board, choice: Choice, first_placement: int) -> None:
        supply = self._supply
        if not supply.bought or len({opening.stock for opening in supply.openings}) < 2:
            return
        contest = _Contest(board, supply, choice, first_placement)
        if len(contest.groups) * sum(map(len, contest.groups.values())) > _MOST_REHEARSALS:
            return
        doubts = {}
        for stock in contest.groups:
            rivals = [
                node
                for node in contest.rivals(stock)
                if all(not group.left and self._may_wait(group) for group in contest.contents[node.row])
            ]
            if len(rivals) > 1:
                doubts[stock] = contest.left_empty(stock, rivals)
        if doubts:
            contested = max(doubts, key=lambda stock: len(doubts[stock]))
            self.waiting |= dict.fromkeys(contest.cancel_half(doubts[contested]), contested)
