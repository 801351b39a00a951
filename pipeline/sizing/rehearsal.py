"""Plays the scheduler on the planned nodes, to find those that it would leave empty.

The scheduler does not know which node was bought for which pod. It takes pods in turn and gives each the roomiest
node, so pods that fit anywhere can take nodes that others needed, and leave their own unused.
"""

from pipeline.sizing.board import Board, Placement
from pipeline.sizing.groups import Group
from pipeline.sizing.neighbours import Neighbours, resident_conflict
from pipeline.sizing.supply import Supply

# A rehearsal costs a step for each pod, unlike the rest of a round.
_MOST_PODS = 300


def _best_row(board: Board, group: Group) -> int | None:
    """kube-scheduler's default scores for resources: least allocated, plus balanced allocation."""
    neighbours, free = Neighbours(board, group), board.free_for(group)
    scored = [(position, name) for position, name in enumerate(board.resources) if name in ("cpu", "memory")]

    def score(row: int) -> float:
        total = board.hosts[row].allocatable
        spare = [(int(free[at, row]) - group.size[at]) / (total.get(name) or 1) for at, name in scored] or [0]
        return sum(spare) / len(spare) - (max(spare) - min(spare)) / 2

    rows = board.candidates(group, board.open)[0]
    board.work += 3 * len(rows)
    hosts = ((row, board.hosts[row]) for row in rows)
    allowed = [row for row, host in hosts if neighbours.allows(host, row) and not resident_conflict(board, group, host)]
    return max(allowed, key=score, default=None)


def _schedule(board: Board, groups: list[Group]) -> None:
    queue = sorted((-g.priority, pod.created, pod.key, g) for g in groups for pod in g.pods[g.count - g.left :])
    waiting = [entry[-1] for entry in queue]
    while waiting:
        refused = []
        for group in waiting:
            if (row := _best_row(board, group)) is None:
                refused.append(group)
            else:
                board.place(group, [row], [1])
        waiting = refused if len(refused) < len(waiting) else []


def _rows_of_split_groups(board: Board, planned: list[Placement]) -> set[int]:
    """A group that lies wholly in the pool chosen for it keeps its nodes: that choice is the user's rule."""
    rows: dict[Group, set[int]] = {}
    for placement in planned:
        rows.setdefault(placement.group, set()).update(placement.rows)
    return {row for own in rows.values() if len({board.hosts[row].pool for row in own}) > 1 for row in own}


def rehearse(board: Board, supply: Supply, first_placement: int) -> bool:
    """If a new node stays empty, returns True and leaves the pods where the scheduler would put them."""
    planned = board.placements[first_placement:]
    groups = list(dict.fromkeys(placement.group for placement in planned))
    if len(groups) < 2 or any(group.gang for group in groups) or sum(group.count for group in groups) > _MOST_PODS:
        return False
    if not (doubtful := _rows_of_split_groups(board, planned) & supply.new_rows - supply.fillers):
        return False
    board.undo_to(first_placement)
    _schedule(board, groups)
    if doubtful - {placement.rows[0] for placement in board.placements[first_placement:]}:
        return True
    board.undo_to(first_placement)
    board.place_patterns(planned)
    return False
