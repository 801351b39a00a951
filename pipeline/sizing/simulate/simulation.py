"""A cluster to try things on: place pods, evict them, add and remove nodes, and undo any of it.

This is the one place that knows whether a pod fits. It has no rule of its own, and asks each check that concerns the
group. Scale-up, scale-in, admission and `explain` all ask it in turn.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.model.objects import Shape
from pipeline.model.tables import Tables
from pipeline.model.usage import with_room_for
from pipeline.sizing.budget import Budget
from pipeline.sizing.checks import CHECKS
from pipeline.sizing.checks.base import UNLIMITED, Check, LookupCheck, Refusal
from pipeline.sizing.checks.node_rules import NodeRules
from pipeline.sizing.checks.resources import Resources, Vector
from pipeline.sizing.checks.rows import NodeRows
from pipeline.sizing.cluster.inventory import Inventory, Mask, Numbers
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group, Needs, Verdict
from pipeline.sizing.simulate.quotas import Quotas

_FIRST_LOOK = 16  # rows; each further look takes four times as many


class Placement(NamedTuple):
    group: Group
    rows: list[int]
    counts: list[int]  # negative for an eviction


class Simulation:
    def __init__(self, tables: Tables, inventory: Inventory, unwatched: list[str], budget: Budget) -> None:
        self.tables, self.inventory, self.budget = tables, inventory, budget
        self.rows = rows = NodeRows(tables, inventory, unwatched, budget)
        self.hosts, self.registered, self.links = rows.hosts, rows.registered, rows.tallies.links
        self._checks = [kind(rows) for kind in CHECKS]
        self._lookups = [(type(check).__name__, check) for check in self._checks if isinstance(check, LookupCheck)]
        # These two concern every group, and bulk packing is built on them.
        self._common: list[Check] = [check for check in self._checks if isinstance(check, NodeRules | Resources)]
        self.resources = next(check for check in self._common if isinstance(check, Resources))
        self.placements: list[Placement] = []
        self.open = inventory.ready.copy()  # rows that pods may be placed on
        self.spare = 0  # open rows that are not Ready nodes

    def find_needs(self, shape: Shape, message: str) -> Needs | Verdict:
        needs: Needs = ()
        for name, check in self._lookups:
            if (need := check.need(shape, message)) is None:
                continue
            if isinstance(need, Verdict):
                return need
            needs += ((name, need),)
        return needs

    def prepare(self, groups: list[Group]) -> None:
        """Call once, with every group that will be placed, evicted or asked about."""
        self.rows.tallies.groups = groups
        self.left = {group: group.count for group in groups}  # pods without a place
        self._further: dict[Group, list[Check]] = {}  # the other checks that concern a group
        self._columns: dict[tuple[Check, str], None] = {}  # what bulk packing counts besides resources
        self.unpackable: set[Group] = set()  # those that must be placed node by node
        for check in self._checks:
            concerned = check.prepare(groups)
            for group in () if check in self._common else concerned:
                self._further.setdefault(group, []).append(check)
                self._columns |= {(check, name): None for name in check.amounts(group)}
                if not check.adds_up(group):
                    self.unpackable.add(group)
        self.sizes = self.resources.sizes
        if self._columns:
            self.sizes = {group: size + self._other_amounts(group) for group, size in self.sizes.items()}

    def _other_amounts(self, group: Group) -> Vector:
        own = self._further.get(group, ())
        return tuple(check.amounts(group).get(name, 0) if check in own else 0 for check, name in self._columns)

    def _checks_of(self, group: Group) -> list[Check]:
        further = self._further.get(group)
        return self._common + further if further else self._common

    # Questions about an empty node, which is a template or comes from `as_if_empty`.

    def room(self, host: Host) -> Vector:
        """In the order of `sizes`."""
        return self.resources.vector(host.room) + tuple([check.supply(host, name) for check, name in self._columns])

    def holds(self, group: Group, host: Host) -> int:
        return min([check.holds(group, host) for check in self._checks_of(group)])

    def scarcest(self, group: Group, host: Host) -> tuple[str, int] | None:
        """What the node runs out of first and after how many pods, unless that is a resource."""
        limits = [(check.holds(group, host), check.describe(group)) for check in self._further.get(group, ())]
        pods, what = min((limit for limit in limits if limit[1]), default=(UNLIMITED, ""))
        return (what, pods) if pods <= self.resources.holds(group, host) else None

    def has_further_checks(self, group: Group) -> bool:
        return group in self._further

    def further_checks_pass(self, group: Group, host: Host) -> bool:
        """For callers that look at node rules and sizes in bulk."""
        return group not in self._further or all(check.holds(group, host) for check in self._further[group])

    def refusals(
        self, group: Group, host: Host, row: int | None = None, beyond_node_rules: bool = False
    ) -> list[Refusal]:
        """With a row, the node is taken as it stands. Quotas are not asked."""
        checks = (check for check in self._checks_of(group) if not (beyond_node_rules and isinstance(check, NodeRules)))
        return [refusal for check in checks for refusal in check.refusals(group, host, row)]

    def as_if_empty(self, host: Host) -> Host:
        """A registered node with the room that its daemons and static pods leave."""
        load, room = self.tables.loads.get(host.name), dict(host.allocatable)
        for shape, count in load.shapes.items() if load else ():
            for name, amount in shape.requests if shape.role else ():
                room[name] = max(0, room.get(name, 0) - amount * count)
        return replace(host, room=room)

    # Questions about the nodes as they stand.

    def quotas(self, group: Group) -> Quotas:
        return Quotas(self.rows, [quota for check in self._further.get(group, ()) for quota in check.quotas(group)])

    def capacity(self, group: Group, rows: Numbers, but_resources: bool = False) -> Numbers:
        """How many more pods there is room for on each of these nodes, whatever their labels and the quotas."""
        capacity = np.full(len(rows), UNLIMITED) if but_resources else self.resources.capacity(group, rows)
        for check in self._further.get(group, ()):
            if (own := check.capacity(group, rows)) is not None:
                capacity = np.minimum(capacity, own)
        return capacity

    def candidates(self, group: Group, rows: Mask) -> Iterator[tuple[int, int]]:
        """Those of `rows` that take a pod but for the quotas, each with how many. Most callers need only the first."""
        self.budget.spent += 15 + len(self.hosts) // 250
        rows = rows[: len(self.hosts)]
        for check in self._checks_of(group):
            rows = check.rule_out(group, rows)
        return self._with_capacity(group, rows.nonzero()[0])

    def _with_capacity(self, group: Group, rows: Numbers) -> Iterator[tuple[int, int]]:
        start, length = 0, _FIRST_LOOK
        while start < len(rows):
            part, start, length = rows[start : start + length], start + length, 4 * length
            self.budget.spent += len(part) // 10
            counts = self.capacity(group, part).tolist()
            yield from (entry for entry in zip(part.tolist(), counts, strict=True) if entry[1] > 0)

    # Changes.

    def add_nodes(self, templates: list[Host]) -> None:
        self.rows.add(templates)
        for check in self._checks:
            check.add_nodes(templates)
        self.open = with_room_for(self.open, len(self.hosts))
        self.open[len(self.hosts) - len(templates) : len(self.hosts)] = True
        self.spare += len(templates)

    def set_open(self, row: int, is_open: bool) -> None:
        """For a node that is not Ready."""
        self.open[row] = is_open
        self.spare += 1 if is_open else -1

    def remove_last_node(self) -> None:
        self.hosts.pop()
        self.set_open(len(self.hosts), False)

    def place(self, group: Group, rows: list[int], counts: list[int]) -> None:
        """`rows` are distinct."""
        if rows:
            self.placements.append(Placement(group, rows, counts))
            self.budget.spent += 10
            self.resources.charge(group, rows, counts)
            self._charge_others(group, rows, counts)

    def evict(self, group: Group, row: int, count: int) -> None:
        """Lifts running pods off their node, so that they are left to be placed. The group must have started empty."""
        self.place(group, [row], [-count])

    def place_all(self, placements: list[Placement]) -> None:
        if placements:
            self.resources.charge_all(placements)
        for group, rows, counts in placements:
            if group in self.links or group in self._further:
                self._charge_others(group, rows, counts)
            else:
                self.left[group] -= sum(counts)
        self.placements += placements

    def undo_to(self, placements: int) -> None:
        while len(self.placements) > placements:
            group, rows, counts = self.placements.pop()
            counts = [-count for count in counts]
            self.budget.spent += 10
            self.resources.charge(group, rows, counts)
            self._charge_others(group, rows, counts)

    def _charge_others(self, group: Group, rows: list[int], counts: list[int]) -> None:
        self.left[group] -= sum(counts)
        if group in self.links:
            self.rows.tallies.charge(group, rows, counts)
        for check in self._further.get(group, ()):
            check.charge(group, rows, counts)
