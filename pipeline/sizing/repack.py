"""Packs each pool and zone again, once it is settled which pods go there.

Groups that got their nodes one after the other share them first-fit. Moving pods within a zone breaks no rule
about zones, so the packer can then pair them up better.
"""

from collections import Counter

from pipeline.sizing.board import Board
from pipeline.sizing.buying import as_item
from pipeline.sizing.groups import PER_NODE, Group
from pipeline.sizing.layout import Contents, Layout
from pipeline.sizing.patterns import pack, packing_work
from pipeline.sizing.supply import Supply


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
    board.work += packing_work(len(groups), patterns)
    packed = [{groups[item]: n for item, n in contents.items()} for count, contents in patterns for _ in range(count)]
    return min(nodes, kept + packed, key=len)


def repack(board: Board, supply: Supply, mark: tuple[int, int]) -> bool:
    """Returns False if it left the board worse than it found it, as zones of one pool can grow only in turn."""
    layout = Layout(board, supply, mark)
    pinned, saved = _pinned({placement.group for placement in board.placements[mark[0] :]}), 0
    for stock, zones in layout.nodes.items():
        for zone, nodes in zones.items():
            room = board.vector(stock.pool.template_in(zone).room)
            zones[zone] = _tighten(board, nodes, room, pinned)
            saved += len(nodes) - len(zones[zone])
    bought = supply.bought
    return not saved or (layout.rebuild() and supply.bought <= bought)
