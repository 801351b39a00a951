"""Foresees which pods the scheduler will put on the next nodes to start.

It fills each node as it turns Ready, with the pods that have waited longest. So a node gets a stretch of the queue,
and neither the average mix nor the one that would pack best.
"""

from copy import copy
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from pipeline.sizing.budget import Budget
from pipeline.sizing.checks.resources import Vector, pods_that_fit
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group

_LOOK_AHEAD = 40  # runs. Pods further back would only fill scraps.


class _Run(NamedTuple):
    """Pods of one group that came together."""

    group: Group
    size: Vector
    pods: int


class PodQueue:
    def __init__(self, waiting: list[tuple[Group, int]], coming: list[Group], budget: Budget) -> None:
        """Each waiting group comes with how many of its newest pods have no node."""
        self._budget = budget
        groups = [*(group for group, _ in waiting), *coming]
        self.resources = sorted({name for group in groups for name, _ in group.requests})
        sizes = {group: tuple(dict(group.requests).get(name, 0) for name in self.resources) for group in groups}
        timed = [
            (created, _Run(group, sizes[group], len(list(pods))))
            for group, left in waiting
            for created, pods in groupby(group.pods[-left:], key=attrgetter("created"))
        ]
        self._runs = [run for _, run in sorted(timed, key=lambda entry: entry[0])]
        self._runs += [_Run(group, sizes[group], group.count) for group in coming]
        budget.spent += sum(left for _, left in waiting) // 10 + 3 * len(self._runs)

    @property
    def has_pods(self) -> bool:
        return bool(self._runs)

    @property
    def has_waiting(self) -> bool:
        """Whether any of its pods exist already."""
        return self.has_pods and bool(self._runs[0].group.pods)

    def copy(self) -> PodQueue:
        return copy(self)

    def fill(self, host: Host) -> list[int]:
        """Takes the pods that an empty node would get. Returns what they request."""
        room = tuple(host.room.get(name, 0) for name in self.resources)
        free, left, alone = room, [], set[str]()
        for run in self._runs[:_LOOK_AHEAD]:
            pods = min(run.pods, pods_that_fit(run.size, free))
            if pods and run.group.shape.rules.anti_affinity:
                pods = int(run.group.shape.rules.digest not in alone)
                alone.add(run.group.shape.rules.digest)
            free = tuple(available - amount * pods for available, amount in zip(free, run.size, strict=True))
            if pods < run.pods:
                left.append(run._replace(pods=run.pods - pods))
        self._budget.spent += 3 * min(len(self._runs), _LOOK_AHEAD)
        self._runs = left + self._runs[_LOOK_AHEAD:]
        return [had - has for had, has in zip(room, free, strict=True)]
