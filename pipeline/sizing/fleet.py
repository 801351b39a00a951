"""A cluster's nodes, sorted into pools and states. It is reused until a node, a daemon or a timer changes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.model.config import LoggedConfig, LoggedPool
from pipeline.model.names import HOSTNAME, KARPENTER_POOL, NODE_NAME, NOT_READY, REMOVAL, ZONE
from pipeline.model.objects import Node, NodeRule, Shape
from pipeline.model.quantity import is_device
from pipeline.model.tables import ROLE, Tables
from pipeline.model.times import SECOND
from pipeline.sizing.history import Clock, History
from pipeline.sizing.pools import Pool, pool_key
from pipeline.sizing.templates import (
    Blueprint,
    Host,
    NodeState,
    declared_allocatable,
    is_startup_taint,
    largest_daemons,
    lasting_taints,
    learn,
)

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]

_MAX_CACHED_MASKS = 4096
_TAINT_YIELDS_FOR = 20 * SECOND


class Fleet:
    def __init__(self, tables: Tables, config: LoggedConfig, history: History, now: int) -> None:
        self._config, self._history = config, history
        self._clock = Clock(now, 0)
        self.pools = self._gather(tables)
        self.hosts = [host for _, host in sorted((h.name, h) for pool in self._all_pools for h in pool.hosts)]
        self.rows = {host.name: row for row, host in enumerate(self.hosts)}
        self.expires = self._clock.wake
        self.upcoming_rows = [row for row, host in enumerate(self.hosts) if host.state == "upcoming"]
        self.down = sum(pool.states["down"] for pool in self._all_pools)
        self.ready = np.array([host.state == "ready" and host.offers_room for host in self.hosts], dtype=np.bool_)
        self._allocatable: dict[str, Numbers] = {}
        self._classes: dict[tuple[str, ...], tuple[Numbers, list[Host]]] = {}
        self._masks: dict[NodeRule, Mask] = {}
        self._rows_by_label: dict[str, dict[str, list[int]]] = {}

    def _gather(self, tables: Tables) -> dict[str, Pool]:
        config = self._config
        members: dict[str, list[Node]] = {name: [] for name in (*config.pools, *self._history.pools)}
        keys: dict[str, str] = {}
        unpooled = []
        for _, node in sorted(tables.nodes.items()):
            if key := pool_key(node.labels, config):
                members.setdefault(node.labels[key], []).append(node)
                keys[node.labels[key]] = key
            else:
                unpooled.append(node)
        usual_key = config.pool_label or next(iter(Counter(keys.values()).most_common(1)), (None,))[0]
        daemon_sets = [Shape(entry["shape"]) for _, entry in sorted(tables.objects["DaemonSet"].items())]
        daemons = [] if daemon_sets else list(tables.shape_index.having(ROLE, "daemon"))
        unconfigured = LoggedPool()

        pools = {}
        for name, nodes in sorted(members.items()):
            pool = pools[name] = Pool(
                name, config.pools.get(name, unconfigured), learnt=self._history.pool(name).learnt
            )
            known = pool.learnt.node["labels"] if pool.learnt else pool.rules.template.labels
            pool.key = keys.get(name) or pool_key(known, config) or usual_key
            karpenter = KARPENTER_POOL in known or any(KARPENTER_POOL in node.labels for node in nodes)
            pool.external = karpenter if pool.rules.external is None else pool.rules.external
            self._sort_nodes(pool, nodes)
            self._find_template(pool, tables, daemon_sets, daemons)
            self._shape_upcoming(pool)
        rest = Pool("", unconfigured)
        self._sort_nodes(rest, unpooled)
        self._shape_upcoming(rest)
        self._all_pools = [*pools.values(), rest]
        return pools

    def _sort_nodes(self, pool: Pool, nodes: list[Node]) -> None:
        expected = set(filter(is_device, declared_allocatable(pool.rules)))
        remembered = pool.learnt.node if pool.learnt else None
        for node in sorted(nodes, key=lambda node: (node.created, -len(node.allocatable))):
            past = self._history.nodes[node.name]
            young = not self._clock.passed(past.born, self._config.policy.provision_timeout)
            awaited = expected
            if young and remembered and remembered["created"] <= node.created:
                awaited = expected | set(filter(is_device, remembered["allocatable"]))
            starting = not awaited <= node.allocatable.keys() or any(
                taint.key == NOT_READY or is_startup_taint(taint.key, self._config.policy) for taint in node.taints
            )
            if pool.name and not pool.external:
                expected.update(filter(is_device, node.allocatable))
            state: NodeState
            if past.removed:
                state = "removed"
            elif node.ready == "True":
                state = "upcoming" if starting and young else "ready"
            else:
                state = "upcoming" if young and node.ready == "False" and not past.was_ready else "down"
            taints = node.taints
            # Our own taint comes off again if the plan finds a use for the node, unless the removal is stuck.
            if past.tainted is not None and not self._clock.passed(past.tainted, _TAINT_YIELDS_FOR):
                taints = tuple(taint for taint in taints if taint.key != REMOVAL)
            started = state == "ready" and not starting
            pool.hosts.append(
                Host(
                    node.labels,
                    taints,
                    node.allocatable,
                    pool.name or None,
                    node.zone,
                    state,
                    node,
                    started,
                    name=node.name,
                )
            )

    def _find_template(self, pool: Pool, tables: Tables, daemon_sets: list[Shape], daemons: list[Shape]) -> None:
        zones = sorted({host.zone for host in pool.hosts} - {""})
        names = {host.name for host in pool.hosts}
        seen = largest_daemons(shape for shape in daemons if not names.isdisjoint(shape.nodes))
        if source := next((host.node for host in reversed(pool.hosts) if host.started), None):
            pool.learnt = learn(source, zones, seen, tables, pool.learnt)
        declared_zone = pool.rules.template.labels.get(ZONE)
        pool.zones = sorted(set(pool.rules.zones)) or ([declared_zone] if declared_zone else zones)
        pool.zones = pool.zones or (pool.learnt.zones if pool.learnt else []) or [""]
        if pool.external and pool.learnt:
            pool.lasting_taints = lasting_taints(Node.read(pool.learnt.node).taints, self._config.policy)
        if pool.packs and (pool.learnt or pool.rules.template.allocatable):
            pool.blueprint = Blueprint(
                pool.name, pool.rules, pool.learnt, pool.key, self._config.policy, daemon_sets, seen
            )

    def _shape_upcoming(self, pool: Pool) -> None:
        sizes = Counter(host.zone for host in pool.hosts if host.state in ("ready", "upcoming"))
        for position, host in enumerate(pool.hosts):
            if host.state != "upcoming":
                continue
            if pool.blueprint is None:
                host.taints = lasting_taints(host.taints, self._config.policy)
                continue
            # The cloud provider adds the zone label a moment after a node registers.
            zone = host.zone or min(pool.zones, key=sizes.__getitem__)
            sizes[zone] += not host.zone
            template = pool.blueprint.host(zone)
            labels = template.labels | {HOSTNAME: host.labels.get(HOSTNAME, host.name), NODE_NAME: host.name}
            pool.hosts[position] = replace(template, labels=labels, state="upcoming", node=host.node, name=host.name)

    def allocatable(self, resource: str) -> Numbers:
        if resource not in self._allocatable:
            self._allocatable[resource] = np.array([h.allocatable.get(resource, 0) for h in self.hosts], dtype=np.int64)
        return self._allocatable[resource]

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
