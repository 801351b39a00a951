"""Bin packing for one node shape.

Each node is filled by taking, again and again, the largest pod that is heaviest in the resource of which the
most is free. That pairs CPU-heavy pods with memory-heavy ones. The node's contents then repeat for as long as
the counts allow, so the cost follows the number of groups and not of pods.
"""

from bisect import bisect_right
from itertools import repeat
from math import sumprod
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from pipeline.sizing.checks.resources import Vector, as_array

# A search for a pod that fits tries this many neighbours in size before its steps grow.
_CLOSE_TRIES = 6
# Pods that need a node each go first once they would need this share of the nodes still to come.
_URGENT_SHARE = 0.7
# Up to this many kinds of pod, plain first-fit-decreasing is tried too: on tiny inputs it sometimes wins.
_FEW_ITEMS = 40


class Item(NamedTuple):
    """Pods of one size."""

    size: Vector
    pods: int
    feeds: int = 0  # bit sets: an item cannot share a node with one that feeds what it avoids
    avoids: int = 0


class Pattern(NamedTuple):
    """Nodes that are filled alike."""

    nodes: int
    contents: dict[int, int]  # item -> pods on each of those nodes


class _Shelf(NamedTuple):
    """The items that are heaviest in one resource."""

    shift: int  # of that resource's field
    scale: float  # turns its amounts into shares of a node
    items: list[int]  # smallest first
    amounts: list[int]


def packing_work(items: int, patterns: list[Pattern]) -> int:
    """What finding these patterns cost, in the budget's units."""
    return 5 * items + 4 * sum(sum(pattern.contents.values()) for pattern in patterns)


def node_count(patterns: list[Pattern]) -> int:
    return sum(pattern.nodes for pattern in patterns)


def lower_bound(totals: Vector, room: Vector) -> int:
    return max(-(-total // available) for total, available in zip(totals, room, strict=True) if total)


def total_size(items: list[Item]) -> Vector:
    sizes, counts = [item.size for item in items], [item.pods for item in items]
    return tuple([int(sumprod(map(itemgetter(column), sizes), counts)) for column in range(len(sizes[0]))])


class _Packer:
    """Each size is held in one integer, with a field for each resource, so that one subtraction tries a pod.

    In a node's room, a guard bit tops each field. A pod fits if taking it away borrows from none of them.
    """

    def __init__(self, items: list[Item], totals: Vector, room: Vector, balanced: bool) -> None:
        self._items, self._room, self._totals = items, room, list(totals)
        vectors, left, self._item_feeds, self._item_avoids = zip(*items, strict=True)
        self._left = list(left)
        sizes = as_array(vectors)
        width = max(*room, int(sizes.max())).bit_length()
        self._shifts, self._field = [(width + 1) * position for position in range(len(room))], (1 << width) - 1
        places = [1 << shift for shift in self._shifts]
        self._sizes: list[int] = list(map(sumprod, vectors, repeat(places)))  # type: ignore[arg-type]
        self._guards = sum(places) << width
        self._empty = int(sumprod(room, places)) + self._guards
        scale = [1 / max(available, 1) for available in room]
        shares = sizes * scale
        heaviest = shares.argmax(axis=1)
        self._shelf_of = heaviest.tolist()
        self._shelves: dict[int, _Shelf] = {}
        for resource in sorted(set(self._shelf_of)):
            members = np.flatnonzero(heaviest == resource)[::-1]
            members = members[np.lexsort((shares[members].sum(axis=1), sizes[members, resource]))]
            amounts = sizes[members, resource].tolist()
            self._shelves[resource] = _Shelf(self._shifts[resource], scale[resource], members.tolist(), amounts)
        is_ordered = not balanced or any(self._item_avoids)
        largest_first = np.argsort(-shares.sum(axis=1), kind="stable").tolist() if is_ordered else []
        self._fixed_order = [] if balanced else largest_first
        self._solitary: dict[int, list[int]] = {}  # items that exclude each other, by the bits that they share
        for index in largest_first:
            if bits := items[index].feeds & items[index].avoids:
                self._solitary.setdefault(bits, []).append(index)
        self._solitary_left = {bits: sum(self._left[i] for i in members) for bits, members in self._solitary.items()}

    def run(self) -> list[Pattern]:
        patterns = []
        while any(self._totals):
            patterns.append(self._next_pattern())
        return patterns

    def _next_pattern(self) -> Pattern:
        self._free, self._feeds, self._avoids = self._empty, 0, 0
        self._contents: dict[int, int] = {}
        most_repeats = self._take_urgent() if self._solitary_left else None
        for index in self._fixed_order:
            while self._can_take(index):
                self._take(index)
        self._fill()
        left, contents = self._left, self._contents
        nodes = 1 + min([left[index] // count for index, count in contents.items()])
        nodes = min(nodes, most_repeats or nodes)
        for index, count in contents.items():
            if nodes > 1:
                left[index] -= count * (nodes - 1)
                if not left[index]:
                    self._unshelve(index)
            if self._solitary_left and (bits := self._items[index].feeds & self._items[index].avoids):
                self._solitary_left[bits] -= nodes
                if not self._solitary_left[bits]:
                    del self._solitary_left[bits]
        used = [(self._empty - self._free) >> shift & self._field for shift in self._shifts]
        self._totals = [total - nodes * own for total, own in zip(self._totals, used, strict=True)]
        return Pattern(nodes, contents)

    def _take_urgent(self) -> int:
        """Returns how often the pattern may repeat before other items turn urgent."""
        waiting = self._solitary_left
        to_come = max(lower_bound(tuple(self._totals), self._room), max(waiting.values()))
        for bits in sorted(waiting, key=waiting.__getitem__, reverse=True):
            if waiting[bits] < _URGENT_SHARE * to_come:
                return max(1, int(to_come - waiting[bits] / _URGENT_SHARE))
            if (index := next(filter(self._can_take, self._solitary[bits]), None)) is not None:
                self._take(index)
            elif waiting[bits] >= to_come - 1:
                return 1
        return max(1, to_come // 8)

    def _fill(self) -> None:
        shelves = [shelf for shelf in self._shelves.values() if shelf.items]
        sizes, field, guards = self._sizes, self._field, self._guards
        while shelves:
            free, feeds, avoids, most = self._free, self._feeds, self._avoids, -1.0
            for other in shelves:
                if (share := (free >> other.shift & field) * other.scale) > most:
                    shelf, most = other, share
            shift, _, members, amounts = shelf
            position, misses = bisect_right(amounts, free >> shift & field) - 1, 0
            while position >= 0:
                index = members[position]
                if (free - sizes[index]) & guards != guards:
                    misses += 1
                    position -= 1 if misses < _CLOSE_TRIES else 1 + position // 4
                elif self._item_avoids[index] & feeds or self._item_feeds[index] & avoids:
                    position -= 1
                else:
                    self._take(index, position)
                    break
            else:
                shelves.remove(shelf)

    def _can_take(self, index: int) -> bool:
        barred = self._item_avoids[index] & self._feeds or self._item_feeds[index] & self._avoids
        return self._left[index] > 0 and not barred and (self._free - self._sizes[index]) & self._guards == self._guards

    def _take(self, index: int, position: int | None = None) -> None:
        self._free -= self._sizes[index]
        self._feeds |= self._item_feeds[index]
        self._avoids |= self._item_avoids[index]
        self._contents[index] = self._contents.get(index, 0) + 1
        self._left[index] -= 1
        if not self._left[index]:
            self._unshelve(index, position)

    def _unshelve(self, index: int, position: int | None = None) -> None:
        _, _, items, amounts = self._shelves[self._shelf_of[index]]
        position = items.index(index) if position is None else position
        del items[position], amounts[position]


def pack(items: list[Item], room: Vector, totals: Vector | None = None) -> list[Pattern]:
    """Every item must fit an empty node. `totals` is their `total_size`, if the caller has it."""
    totals = totals or total_size(items)
    patterns = _Packer(items, totals, room, balanced=True).run()
    if len(items) <= _FEW_ITEMS and node_count(patterns) > lower_bound(totals, room):
        return min(patterns, _Packer(items, totals, room, balanced=False).run(), key=node_count)
    return patterns
