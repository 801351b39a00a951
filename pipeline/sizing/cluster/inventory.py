"""A cluster's nodes, sorted into pools and states. It is reused until a node, a daemon or a timer changes."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipeline.model.config import LoggedConfig
from pipeline.model.names import HOSTNAME, NODE_NAME
from pipeline.model.objects import NodeRule, Rules
from pipeline.model.tables import Tables
from pipeline.model.times import HOUR
from pipeline.sizing.cluster.history import Clock, History
from pipeline.sizing.cluster.pool_builder import PoolBuilder
from pipeline.sizing.cluster.pools import Pool
from pipeline.sizing.cluster.templates import Host

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]

_MAX_CACHED_MASKS = 4096
# Nodes that died hours apart are no outage, which would never end if they must stay for their volumes.
_ONE_OUTAGE = HOUR


def _most_within(times: list[int], span: int) -> int:
    return max((bisect_right(times, time + span) - index for index, time in enumerate(times)), default=0)


class Inventory:
    """A node's place in `hosts` is its *row*, in every array here and in the simulation."""

    def __init__(self, tables: Tables, config: LoggedConfig, history: History, now: int) -> None:
        clock = Clock(now, 0)
        built = PoolBuilder(tables, config, history, clock)
        self.pools, self.label_facts = built.pools, built.label_kinds.facts
        pools = (*self.pools.values(), built.unpooled)
        self.hosts = [host for _, host in sorted((h.name, h) for pool in pools for h in pool.hosts)]
        self.rows = {host.name: row for row, host in enumerate(self.hosts)}
        self.slots = np.array([tables.usage.slot_of(host.name) for host in self.hosts], dtype=np.int64)
        # When each node that was asked for started, in order.
        asked = (history.nodes[host.name] for host in self.hosts if host.started)
        self.start_times = sorted(
            now if past.started is None else past.started for past in asked if past.asked_at is not None
        )
        self.expires = clock.wake
        self.upcoming_rows = [row for row, host in enumerate(self.hosts) if host.state == "upcoming"]
        self.down_hosts = [host for host in self.hosts if host.state == "down"]
        # A node that never worked is a failed purchase, and says nothing about an outage.
        failed = (history.nodes[host.name] for host in self.down_hosts if not host.fault)
        self.down_together = _most_within(sorted(past.changed for past in failed if past.was_ready), _ONE_OUTAGE)
        self.ready = np.array([host.state == "ready" and host.offers_room for host in self.hosts], dtype=np.bool_)
        self._allocatable: dict[str, Numbers] = {}
        self._classes: dict[tuple[str, ...], tuple[Numbers, list[Host]]] = {}
        self._label_values: dict[str, list[str | None]] = {}
        self._masks: dict[NodeRule, Mask] = {}
        self._rows_by_label: dict[str, dict[str, list[int]]] = {}

    @cached_property
    def unpackable(self) -> list[Pool]:
        """Pools of whose next node we may know too little."""
        return [pool for pool in self.pools.values() if pool.external or pool.learnt is None or not pool.templates]

    @cached_property
    def marked(self) -> set[str]:
        return {host.name for host in self.hosts if host.node and host.node.marked}

    def host(self, name: str) -> Host | None:
        return self.hosts[self.rows[name]] if name in self.rows else None

    def free(self, tables: Tables, resources: list[str]) -> Numbers:
        """By resource and row: what no pod has requested."""
        allocatable = np.array(list(map(self.allocatable, resources)), dtype=np.int64)
        return allocatable - tables.usage.requested(resources, self.slots)

    @cached_property
    def with_devices(self) -> list[Host]:
        """The nodes and templates that have DRA devices."""
        templates = (host for pool in self.pools.values() for host in pool.templates)
        return [host for host in (*self.hosts, *templates) if host.hardware.devices]

    @cached_property
    def limited_drivers(self) -> set[str]:
        """The CSI drivers that have an attach limit on some node or template."""
        templates = (host for pool in self.pools.values() for host in pool.templates)
        return {driver for host in (*self.hosts, *templates) for driver in host.hardware.attach_limits}

    @cached_property
    def residents(self) -> list[Rules]:
        """The scheduling fields of the pods that some pool's new node may come with."""
        templates = (pool.blueprint for pool in self.pools.values() if pool.blueprint)
        return list(dict.fromkeys(shape.rules for template in templates for shape in template.residents))

    def allocatable(self, resource: str) -> Numbers:
        if resource not in self._allocatable:
            self._allocatable[resource] = np.array([h.allocatable.get(resource, 0) for h in self.hosts], dtype=np.int64)
        return self._allocatable[resource]

    def label_values(self, key: str) -> list[str | None]:
        if key not in self._label_values:
            self._label_values[key] = [host.labels.get(key) for host in self.hosts]
        return self._label_values[key]

    def classes(self, keys: Iterable[str]) -> tuple[Numbers, list[Host]]:
        """Each row's class and one host of each, where a class shares its taints and these labels."""
        keys = tuple(sorted(set(keys)))
        if keys not in self._classes:
            found: dict[object, tuple[int, Host]] = {}
            codes = [found.setdefault((h.taints, *map(h.labels.get, keys)), (len(found), h))[0] for h in self.hosts]
            self._classes[keys] = np.array(codes, dtype=np.int64), [host for _, host in found.values()]
        return self._classes[keys]

    def admitting(self, rule: NodeRule) -> Mask:
        if (mask := self._masks.get(rule)) is None:
            if (pinned := self._pinned_rows(rule)) is None:
                codes, samples = self.classes(requirement.key for requirement in rule.requirements())
                mask = np.array([rule.admits(host.labels, host.taints) for host in samples], dtype=np.bool_)[codes]
            else:
                mask = np.zeros(len(self.hosts), dtype=np.bool_)
                mask[pinned] = [rule.admits(self.hosts[row].labels, self.hosts[row].taints) for row in pinned]
            if len(self._masks) < _MAX_CACHED_MASKS:
                self._masks[rule] = mask
        return mask

    def _pinned_rows(self, rule: NodeRule) -> list[int] | None:
        """The only rows worth checking for a pod that names its nodes, as with a local volume."""
        for terms in ((rule.selector,), *rule.choices):
            pins = [
                next((r for r in term if r.key in (HOSTNAME, NODE_NAME) and r.operator == "In"), None) for term in terms
            ]
            if all(pins):
                return [row for pin in pins if pin for value in pin.values for row in self._rows_with(pin.key, value)]
        return None

    def _rows_with(self, key: str, value: str) -> list[int]:
        if key not in self._rows_by_label:
            index = self._rows_by_label[key] = {}
            for row, host in enumerate(self.hosts):
                index.setdefault(host.labels.get(key, ""), []).append(row)
        return self._rows_by_label[key].get(value, [])
