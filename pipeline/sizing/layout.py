"""What was placed since a mark, apart from the rows that it was placed on, so that it can be laid out again."""

from collections import Counter
from operator import le

from pipeline.sizing.board import Board, Placement
from pipeline.sizing.groups import Group
from pipeline.sizing.history import Seats
from pipeline.sizing.patterns import Item, total_size
from pipeline.sizing.supply import Reach, Stock, Supply
from pipeline.sizing.templates import Host

Contents = dict[Group, int]
Nodes = dict[Stock, dict[str, list[Contents]]]  # those with pods that each pool needs in each zone


class Layout:
    def __init__(self, board: Board, supply: Supply, mark: tuple[int, int]) -> None:
        self._board, self._supply, self._mark = board, supply, mark
        on_opened: dict[int, Counter[Group]] = {opening.row: Counter() for opening in supply.openings[mark[1] :]}
        self._elsewhere: dict[Group, Counter[int]] = {}
        for group, rows, counts in board.placements[mark[0] :]:
            for row, count in zip(rows, counts, strict=True):
                if row in on_opened:
                    on_opened[row][group] += count
                else:
                    self._elsewhere.setdefault(group, Counter())[row] += count
        self.nodes: Nodes = {}
        for stock, zone, row in supply.openings[mark[1] :]:
            if on_opened[row]:
                self.nodes.setdefault(stock, {}).setdefault(zone, []).append(on_opened[row])

    def rebuild(self) -> bool:
        """Opens just `nodes` in place of those that were open. Returns False if a zone is out of reach."""
        board, supply = self._board, self._supply
        supply.undo(self._mark)
        for group, own in self._elsewhere.items():
            board.place(group, list(own), list(own.values()))
        return _open(board, supply, self.nodes, Reach.ALLOWED)

    def remember(self) -> Seats:
        return {
            stock.pool.name: {
                zone: [{_name(group): count for group, count in contents.items()} for contents in nodes]
                for zone, nodes in zones.items()
            }
            for stock, zones in self.nodes.items()
        }


def _name(group: Group) -> str:
    return f"{group.owner} {group.identity}"


def _open(board: Board, supply: Supply, nodes: Nodes, reach: Reach) -> bool:
    rows: dict[Group, dict[int, int]] = {}
    for stock, zones in nodes.items():
        while route := supply.route(stock, lambda zone: bool(zones.get(zone)), reach):  # noqa: B023
            row = supply.open_route(stock, route)[-1]
            for group, count in zones[route[-1]].pop().items():
                rows.setdefault(group, {})[row] = count
    if rows:
        board.place_patterns([Placement(group, list(own), list(own.values())) for group, own in rows.items()])
    return not any(any(zones.values()) for zones in nodes.values())


def seat_as_before(board: Board, supply: Supply, groups: list[Group], seats: Seats) -> None:
    """Gives pods that still wait the upcoming nodes that the last round gave them."""
    named = {_name(group): group for group in groups}
    left = Counter({name: group.left for name, group in named.items()})
    nodes: Nodes = {}
    for stock in supply.stocks.values():
        for template in stock.pool.templates:
            for before in seats.get(stock.pool.name, {}).get(template.zone, ()):
                still = Counter({name: min(count, left[name]) for name, count in before.items() if left[name]})
                contents = {named[name]: count for name, count in still.items()}
                if contents and _holds(board, template, contents):
                    left.subtract(still)
                    nodes.setdefault(stock, {}).setdefault(template.zone, []).append(contents)
    _open(board, supply, nodes, Reach.UPCOMING)


def _holds(board: Board, template: Host, contents: Contents) -> bool:
    """The template may have changed since."""
    needed = total_size([Item(group.size, count) for group, count in contents.items()])
    admitted = all(group.rule.admits(template.labels, template.taints) for group in contents)
    return admitted and all(map(le, needed, board.vector(template.room)))
