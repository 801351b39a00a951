"""A node must have the CPU, memory and other resources that a pod requests, less those of the pods on it.

The room of pods below `expendable_cutoff` counts as free for any pod that may preempt them.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain, islice

import numpy as np

from pipeline.model.usage import with_room_for
from pipeline.sizing.checks.base import MOST_REFUSALS, Check, Refusal
from pipeline.sizing.cluster.inventory import Mask, Numbers
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group

Vector = tuple[int, ...]


def as_array(vectors: Sequence[Vector]) -> Numbers:
    """With a row for each. `np.array` takes twice as long."""
    return np.fromiter(chain.from_iterable(vectors), np.int64).reshape(len(vectors), -1)


def pods_that_fit(size: Vector, room: Vector) -> int:
    return min(available // amount for available, amount in zip(room, size, strict=True) if amount)


class Resources(Check):
    def prepare(self, groups: list[Group]) -> Iterable[Group]:
        asked = [group.shape.amounts if not group.needs else dict(sorted(group.requests)) for group in groups]
        self.names = sorted(set().union(*asked))
        # Amounts are sorted by name, so those that have every resource are a vector already.
        self.sizes = {
            group: tuple(own.values()) if len(own) == len(self.names) else self.vector(own)
            for group, own in zip(groups, asked, strict=True)
        }
        self._free = self._measure_room()  # by resource and row
        self._preemptible = self._measure_expendable() if groups and self.rows.tables.expendable else None
        return groups

    def vector(self, amounts: Mapping[str, int]) -> Vector:
        return tuple([amounts.get(name, 0) for name in self.names])

    def _measure_room(self) -> Numbers:
        inventory, loads = self.rows.inventory, self.rows.tables.loads
        if not self.names:
            return np.zeros((0, self.rows.registered), dtype=np.int64)
        free = inventory.free(self.rows.tables, self.names)
        for row in inventory.upcoming_rows:
            if (host := inventory.hosts[row]).room:
                # Its template has allowed for the daemons, whether they are there yet or not.
                free[:, row] = self.vector(host.room)
                for shape, count in loads[host.name].shapes.items() if host.name in loads else ():
                    if not shape.role:
                        free[:, row] -= np.array(self.vector(shape.amounts)) * count
        return free

    def _measure_expendable(self) -> Numbers:
        row_of, amounts = self.rows.inventory.rows, np.zeros_like(self._free)
        for shape in self.rows.tables.expendable:
            if counts := {row_of[node]: count for node, count in shape.nodes.items() if node in row_of}:
                amounts[:, list(counts)] += np.outer(self.vector(shape.amounts), list(counts.values()))
        return amounts

    def add_nodes(self, templates: list[Host]) -> None:
        end = len(self.rows.hosts)
        numbers = {host: number for number, host in enumerate(dict.fromkeys(templates))}
        rooms = np.array([self.vector(host.room) for host in numbers], dtype=np.int64).T
        self._free = with_room_for(self._free, end)
        self._free[:, end - len(templates) : end] = rooms[:, list(map(numbers.__getitem__, templates))]

    def free_on(self, rows: list[int]) -> list[list[int]]:
        """For each row, without the room of any pod that could be preempted."""
        found: list[list[int]] = self._free[:, rows].T.tolist()
        return found

    def most_free(self) -> list[int]:
        """A pod that asks for more than this fits no registered node."""
        free = self._free[:, : self.rows.registered] + (0 if self._preemptible is None else self._preemptible)
        return [int(most) for most in free.max(axis=1, initial=0)]

    def _free_for(self, group: Group) -> list[tuple[Numbers, int]]:
        """For each resource that the group asks for: what each row has, and what one pod takes."""
        free = self._free[:, : len(self.rows.hosts)]
        if self._preemptible is not None and not group.shape.rules.never_preempts:
            free = free.copy()
            free[:, : self.rows.registered] += self._preemptible
        return [(free[position], amount) for position, amount in enumerate(self.sizes[group]) if amount]

    def rule_out(self, group: Group, rows: Mask) -> Mask:
        for free, amount in self._free_for(group):
            rows = rows & (free >= amount)
        return rows

    def capacity(self, group: Group, rows: Numbers) -> Numbers:
        return reduce(np.minimum, [free[rows] // amount for free, amount in self._free_for(group)])

    def holds(self, group: Group, host: Host) -> int:
        return min(host.room.get(name, 0) // amount for name, amount in group.requests)

    def refusals(self, group: Group, host: Host, row: int | None) -> Iterable[Refusal]:
        room = host.room
        if row is not None:
            may_preempt = row < self.rows.registered and not group.shape.rules.never_preempts
            more = self._preemptible[:, row] if self._preemptible is not None and may_preempt else 0
            room = dict(zip(self.names, (self._free[:, row] + more).tolist(), strict=True))
        short = ((name, amount) for name, amount in group.requests if amount > room.get(name, 0))
        return [
            Refusal("shortage", name, amount, max(0, room.get(name, 0)))
            for name, amount in islice(short, MOST_REFUSALS)
        ]

    def charge(self, group: Group, rows: list[int], counts: list[int]) -> None:
        if len(rows) == 1:  # the usual case, and several times as fast this way
            for free, amount in zip(self._free, self.sizes[group], strict=True):
                free[rows[0]] -= amount * counts[0]
        else:
            self._free[:, rows] -= np.multiply.outer(self.sizes[group], counts)

    def charge_all(self, placements: Sequence[tuple[Group, list[int], list[int]]]) -> None:
        """As `charge`, with one array operation for them all."""
        groups, row_lists, count_lists = zip(*placements, strict=True)
        rows, counts = (np.fromiter(chain.from_iterable(lists), np.int64) for lists in (row_lists, count_lists))
        sizes = np.repeat(as_array(list(map(self.sizes.__getitem__, groups))), list(map(len, row_lists)), axis=0)
        for position, free in enumerate(self._free):
            np.subtract.at(free, rows, sizes[:, position] * counts)

    def adds_up(self, group: Group) -> bool:
        return True
