"""What runs on each node, and how much of each resource it requests.

A pod's change only goes into a short journal. The sums are brought up to date with array operations when a round asks
for them, so neither a change nor a round does any work for each node.
"""

from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from pipeline.model.objects import Shape
from pipeline.model.quantity import MAX_AMOUNT

_LONGEST_JOURNAL = 20_000
_MOST_RESOURCES = 64  # whose sums are kept


class Load:
    """What runs on one node."""

    __slots__ = ("busy", "shapes", "slot")

    def __init__(self, slot: int) -> None:
        self.slot = slot  # its place in the arrays of `Usage`
        self.shapes: dict[Shape, int] = {}
        self.busy = 0  # pods that keep the node from being idle

    def amount_of(self, resource: str) -> int:
        return sum(shape.amounts.get(resource, 0) * count for shape, count in self.shapes.items())


def with_room_for[T: np.generic](array: NDArray[T], length: int) -> NDArray[T]:
    """Grows the last axis ahead of need, so that adding nodes one by one does not copy it each time."""
    if length <= array.shape[-1]:
        return array
    grown = np.zeros((*array.shape[:-1], length + length // 4 + 16), dtype=array.dtype)
    grown[..., : array.shape[-1]] = array
    return grown


class Usage:
    def __init__(self, loads: dict[str, Load]) -> None:
        self._loads = loads
        self._slots: dict[str, int] = {}
        self._released: list[int] = []
        self._sums: dict[str, NDArray[np.int64]] = {}
        self._journal: list[tuple[int, Shape, int]] = []

    def slot_of(self, node: str) -> int:
        if node not in self._slots:
            self._slots[node] = self._released.pop() if self._released else len(self._slots)
        return self._slots[node]

    def release(self, node: str) -> None:
        """For a node that is gone, once its pods are too."""
        if node in self._slots:
            self._released.append(self._slots.pop(node))

    def note(self, slot: int, shape: Shape, pods: int) -> None:
        if self._sums:
            self._journal.append((slot, shape, pods))
            if len(self._journal) > _LONGEST_JOURNAL:
                self._catch_up()

    def _catch_up(self) -> None:
        slots, shapes, pods = zip(*self._journal, strict=True) if self._journal else ((), (), ())
        rows, counts = np.array(slots, dtype=np.int64), np.array(pods, dtype=np.int64)
        asked = [shape.amounts for shape in shapes]
        for resource, sums in self._sums.items():
            sums = self._sums[resource] = with_room_for(sums, len(self._slots) + len(self._released))
            amounts = np.fromiter(map(dict.get, asked, repeat(resource), repeat(0)), np.int64, len(asked))
            np.add.at(sums, rows, amounts * counts)
        self._journal.clear()

    def requested(self, resources: list[str], slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """By resource and slot."""
        if len(self._sums) > _MOST_RESOURCES + len(resources):
            self._sums = {name: self._sums[name] for name in resources if name in self._sums}
        self._catch_up()
        for resource in (name for name in resources if name not in self._sums):
            sums = self._sums[resource] = np.zeros(len(self._slots) + len(self._released), dtype=np.int64)
            for load in self._loads.values():
                sums[load.slot] = (load.amount_of(resource) + 2**63) % 2**64 - 2**63
        used = np.array([self._sums[name][slots] for name in resources], dtype=np.int64).reshape(
            len(resources), len(slots)
        )
        # Pods that name their node can ask for any amount there, even so much that the sum wraps round.
        return np.where(used < 0, 2 * MAX_AMOUNT, np.minimum(used, 2 * MAX_AMOUNT))
