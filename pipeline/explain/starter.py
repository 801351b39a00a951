"""Writes a starting config from what clusters hold."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import yaml

from pipeline.engine.cluster import Cluster
from pipeline.explain.guess import guess_pool_label, with_pool_label
from pipeline.explain.queue_setup import answerable, mismatches
from pipeline.inputs.node_groups import NodeGroup, node_group_in
from pipeline.inputs.objects import Entry
from pipeline.model.base import InputError, Json, plural, some
from pipeline.model.config import Policy
from pipeline.model.quantity import format_amount
from pipeline.sizing.cluster.disks import is_disk
from pipeline.sizing.cluster.pools import Pool, owner_labels, pool_of

_HEADER = """\
# A starting config. Every pool is in dry run until it has an actuator and a max.
# With consolidate, a pool that is live also moves pods in order to save nodes.
# Templates are learnt from running nodes; those below serve only while a pool has never had one.
"""


def _pool_entry(pool: Pool) -> Json:
    if pool.external:
        return {"external": True}
    entry: Json = {"min": 0}
    if pool.templates:
        sizes = pool.templates[0].allocatable.items()
        allocatable = {name: format_amount(name, amount) for name, amount in sizes if not is_disk(name)}
        entry["template"] = {"allocatable": allocatable}
    return entry


class Starter:
    def __init__(self, pool_label: str | None, warn: Callable[[str], None], groups: list[NodeGroup]) -> None:
        """`groups` are given for the one cluster that is added. Without them, each cluster's own are used."""
        self._pool_label, self._warn, self._given = pool_label, warn, groups
        self._found: dict[str, dict[str, NodeGroup]] = {}  # by cluster and name
        self._clusters: dict[str, Json] = {}

    def see(self, entry: Entry) -> None:
        if not self._given and (group := node_group_in(entry.place, entry.obj)):
            self._found.setdefault(entry.cluster, {})[f"{group.cluster}/{group.name}"] = group

    def _groups_of(self, cluster: Cluster) -> list[NodeGroup]:
        if self._given and self._clusters:
            raise InputError("--groups describes one cluster; give one --context or --cluster")
        found = list(self._found.get(cluster.name, {}).values())
        if len(managed := sorted({group.cluster for group in found})) > 1:
            self._warn(f"{cluster.name}: it manages the groups of {some(managed)}; pass one cluster's as --groups")
            return []
        return self._given or found

    def _add_group(self, cluster: Cluster, pools: dict[str, Json], group: NodeGroup) -> None:
        if not (name := pool_of(group.labels, cluster.config)):
            name = group.name
            if name not in pools:
                self._warn(f"{cluster.name}: {name} states no pool label; check that its nodes get one with that name")
        entry = pools.setdefault(name, {"min": 0})
        if entry.get("external"):
            return
        # What running nodes offer is exact, while tags give the machine's whole size.
        seen = entry.pop("template", {}).get("allocatable", {})
        entry |= group.bounds
        if template := replace(group, allocatable=group.allocatable | seen).template():
            entry["template"] = template
        if missing := [key for key in ("cpu", "memory") if key not in template.get("allocatable", {})]:
            self._warn(f"{cluster.name}: add {' and '.join(missing)} to pools.{name}.template.allocatable")

    def add(self, cluster: Cluster, context: str | None) -> None:
        nodes = list(cluster.tables.nodes.values())
        groups = self._groups_of(cluster)
        label = self._pool_label or guess_pool_label(cluster, [group.labels for group in groups])
        cluster = with_pool_label(cluster, label)
        if unpooled := sorted(node.name for node in nodes if not pool_of(node.labels, cluster.config)):
            keys = sorted({key for name in unpooled for key in owner_labels(cluster.tables.nodes[name].labels)})
            hint = f"; if one of their labels ({some(keys, 5)}) names pools, pass --pool-label" if keys else ""
            self._warn(
                f"{cluster.name}: {plural(len(unpooled), 'node')} in no pool, and so never "
                f"added or removed: {some(unpooled, 5)}{hint}"
            )
        pools = {name: _pool_entry(pool) for name, pool in cluster.inventory().pools.items()}
        by_pool: dict[str, list[NodeGroup]] = {}
        for group in groups:
            by_pool.setdefault(pool_of(group.labels, cluster.config) or group.name, []).append(group)
        for name, own in by_pool.items():
            if len(own) > 1:
                self._warn(
                    f"{cluster.name}: {some([group.name for group in own])} share the pool {name}, and an actuator "
                    "resizes one group; before going live, give each a pool label of its own"
                )
            self._add_group(cluster, pools, reduce(NodeGroup.joined_with, own))
        policy = answerable(cluster.tables)
        for mismatch in mismatches(cluster.tables, cluster.inventory(), Policy.model_validate(policy)):
            self._warn(f"{cluster.name}: {mismatch.text}; {mismatch.fix}")
        entry = {"context": context, "pool_label": label, "policy": policy, "pools": pools}
        self._clusters[cluster.name] = {key: value for key, value in entry.items() if value}

    def text(self, top_level: bool) -> str:
        one = top_level and len(self._clusters) == 1
        body = next(iter(self._clusters.values())) if one else {"clusters": self._clusters}
        policy = {"consolidate": True} | body.get("policy", {})
        return _HEADER + yaml.safe_dump({"policy": None} | body | {"policy": policy}, sort_keys=False)
