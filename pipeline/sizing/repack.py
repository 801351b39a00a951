"""Packs each pool and zone again, once it is settled which pods go there.

Groups that got their nodes one after the other share them first-fit. Moving pods within a zone breaks no rule
about zones, so the packer can then pair them up better.
"""

from collections import Counter

from pipeline.sizing.board import Board, Placement
from pipeline.sizing.buying import as_item
from pipeline.sizing.groups import PER_NODE, Group
from pipeline.sizing.patterns import pack
from pipeline.sizing.supply import Reach, Stock, Supply

Contents = dict[Group, int]
Layout = dict[Stock, dict[str, list[Contents]]]  # the nodes that each pool needs in each zone


def _pinned(groups: set[Group]) -> set[Group]:
    """Groups in a rule about single nodes that the packer does not know: affinity, or spread."""
    tallies = {t for g in groups for t in (*g.wants, *(t for _, t in g.spreads)) if t.key in PER_NODE}
    return {g for g in groups if not tallies.isdisjoint((*g.feeds, *g.wants, *(t for _, t in g.spreads)))}


def _tighten(board: Board, nodes: list[Contents], room: tuple[int, ...], pinned: set[Group]) -> list[Contents]:
    kept = [contents for contents in nodes if not pinned.isdisjoint(contents)]
    pods: Counter[Group] = Counter()
    for contents in nodes:
        pods.update(contents if pinned.isdisjoint(contents) else {})
    if len(pods) < 2:
        return nodes
    groups = list(pods)
    patterns = pack([as_item(group)._replace(pods=count) for group, count in pods.items()], room)
    board.work += 5 * len(groups) + 4 * sum(sum(pattern.contents.values()) for pattern in patterns)
    packed = [{groups[item]: n for item, n in contents.items()} for count, contents in patterns for _ in range(count)]
    return min(nodes, kept + packed, key=len)


def _build(board: Board, supply: Supply, layout: Layout) -> bool:
    rows: dict[Group, dict[int, int]] = {}
    for stock, zones in layout.items():
        while any(zones.values()):
            route = supply.route(stock, lambda zone: bool(zones.get(zone)), Reach.ALLOWED)  # noqa: B023
            if not route:
                return False
            row = supply.open_route(stock, route)[-1]
            for group, count in zones[route[-1]].pop().items():
                rows.setdefault(group, {})[row] = count
    board.place_patterns([Placement(group, list(own), list(own.values())) for group, own in rows.items()])
    return True


def repack(board: Board, supply: Supply, mark: tuple[int, int]) -> bool:
    """Returns False if it left the board worse than it found it, as zones of one pool can grow only in turn."""
    on_opened: dict[int, Counter[Group]] = {opening.row: Counter() for opening in supply.openings[mark[1] :]}
    elsewhere: dict[Group, Counter[int]] = {}
    for group, rows, counts in board.placements[mark[0] :]:
        for row, count in zip(rows, counts, strict=True):
            if row in on_opened:
                on_opened[row][group] += count
            else:
                elsewhere.setdefault(group, Counter())[row] += count
    layout: Layout = {}
    for stock, zone, row in supply.openings[mark[1] :]:
        if on_opened[row]:
            layout.setdefault(stock, {}).setdefault(zone, []).append(on_opened[row])
    pinned, saved = _pinned({placement.group for placement in board.placements[mark[0] :]}), 0
    for stock, zones in layout.items():
        for zone, nodes in zones.items():
            zones[zone] = _tighten(
                board, nodes, board.vector(stock.pool.templates[stock.pool.zones.index(zone)].room), pinned
            )
            saved += len(nodes) - len(zones[zone])
    if not saved:
        return True
    bought = supply.bought
    supply.undo(mark)
    for group, own in elsewhere.items():
        board.place(group, list(own), list(own.values()))
    return _build(board, supply, layout) and supply.bought <= bought
