"""What runs on each node, and how much of each resource it requests.

A pod's change only goes into a short journal. The sums are brought up to date with array operations when a round asks
for them, so neither a change nor a round does any work for each node.
"""

import numpy as np
from numpy.typing import NDArray

from pipeline.model.objects import Shape
from pipeline.model.quantity import MAX_AMOUNT

_LONGEST_JOURNAL = 60_000  # three numbers for each change
_MOST_RESOURCES = 64  # whose sums are kept


class Load:
    """What runs on one node."""

    __slots__ = ("busy", "node", "shapes", "slot")

    def __init__(self, node: str, slot: int) -> None:
        self.node = node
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
        self._journal: list[int] = []  # a node's slot, a shape's number and a count of pods, in turn
        self._shapes: list[Shape | None] = []  # by number
        self._free_numbers: list[int] = []
        self._numbers_in_journal: list[int] = []  # of shapes that are gone
        self._amounts: dict[str, NDArray[np.int64]] = {}  # for each resource in `_sums`: by shape

    def slot_of(self, node: str) -> int:
        if node not in self._slots:
            self._slots[node] = self._released.pop() if self._released else len(self._slots)
        return self._slots[node]

    def release(self, node: str) -> None:
        """For a node that is gone, once its pods are too."""
        if node in self._slots:
            self._released.append(self._slots.pop(node))

    def add_shape(self, shape: Shape) -> None:
        if not self._free_numbers:
            self._free_numbers.append(len(self._shapes))
            self._shapes.append(None)
        shape.number = self._free_numbers.pop()
        self._shapes[shape.number] = shape
        for resource, amounts in self._amounts.items():
            amounts = self._amounts[resource] = with_room_for(amounts, len(self._shapes))
            amounts[shape.number] = shape.amounts.get(resource, 0)

    def remove_shape(self, shape: Shape) -> None:
        # A log may drop a shape before its last pod, which then still needs the amounts.
        if not shape.pods:
            self._shapes[shape.number] = None
            (self._numbers_in_journal if self._journal else self._free_numbers).append(shape.number)

    def note(self, slot: int, shape: Shape, pods: int) -> None:
        if self._sums:
            self._journal += (slot, shape.number, pods)
            if len(self._journal) > _LONGEST_JOURNAL:
                self._catch_up()

    def _catch_up(self) -> None:
        slots, shapes, counts = np.array(self._journal, dtype=np.int64).reshape(-1, 3).T
        for resource, sums in self._sums.items():
            sums = self._sums[resource] = with_room_for(sums, len(self._slots) + len(self._released))
            np.add.at(sums, slots, self._amounts[resource][shapes] * counts)
        self._free_numbers += self._numbers_in_journal
        self._journal, self._numbers_in_journal = [], []

    def _start_summing(self, resource: str) -> None:
        asked = [shape.amounts.get(resource, 0) if shape else 0 for shape in self._shapes]
        self._amounts[resource] = np.array(asked, dtype=np.int64)
        sums = self._sums[resource] = np.zeros(len(self._slots) + len(self._released), dtype=np.int64)
        for load in self._loads.values():
            sums[load.slot] = (load.amount_of(resource) + 2**63) % 2**64 - 2**63

    def requested(self, resources: list[str], slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """By resource and slot."""
        if len(self._sums) > _MOST_RESOURCES + len(resources):
            self._sums = {name: self._sums[name] for name in resources if name in self._sums}
            self._amounts = {name: self._amounts[name] for name in self._sums}
        self._catch_up()
        for resource in resources:
            if resource not in self._sums:
                self._start_summing(resource)
        used = np.array([self._sums[name][slots] for name in resources], dtype=np.int64).reshape(
            len(resources), len(slots)
        )
        # Pods that name their node can ask for any amount there, even so much that the sum wraps round.
        # Read without its sign, such a sum is huge too.
        return np.minimum(used.view(np.uint64), 2 * MAX_AMOUNT).view(np.int64)
