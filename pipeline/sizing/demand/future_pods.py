"""Turns a gang's pod templates into groups, once for each topology domain that they could go to."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from pipeline.model.base import Json
from pipeline.model.names import HOSTNAME, KUEUE_POD_SET, names_an_area
from pipeline.model.objects import NodeRule, Shape
from pipeline.model.quantity import MAX_AMOUNT, is_extended
from pipeline.model.slim_shape import expression
from pipeline.model.tables import Tables
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.demand.groups import FindNeeds, Gang, Group, Obstacle, Verdict

# More than Kubernetes supports in a whole cluster.
MOST_PODS = 200_000
_MOST_DOMAINS = 16


class PodSet(NamedTuple):
    name: str
    shape: Json | None  # None if its template cannot be used
    count_: int
    domain: str = ""


def with_rules(shape: Json, **more: list[Json]) -> Json:
    rules = shape.get("rules", {})
    return shape | {"rules": rules | {part: rules.get(part, []) + entries for part, entries in more.items() if entries}}


def _as_admitted(shape: Json) -> Json:
    """The ExtendedResourceToleration plugin, which GKE and others run, adds these to pods and not to templates."""
    devices = filter(is_extended, sorted(shape["requests"]))
    return with_rules(
        shape, tolerations=[{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in devices]
    )


def _as_one_pod(shape: Json, count: int) -> Json:
    return shape | {"requests": {name: min(amount * count, MAX_AMOUNT) for name, amount in shape["requests"].items()}}


class FuturePods:
    def __init__(self, tables: Tables, inventory: Inventory, find_needs: FindNeeds) -> None:
        self._tables, self._inventory, self._find_needs = tables, inventory, find_needs

    @cached_property
    def _untried(self) -> Counter[Shape]:
        """Such pods exist but are no demand yet, so they count as still to come."""
        untried: Counter[Shape] = Counter()
        for (shape, gates, message, _), pods in self._tables.cohorts.items():
            untried[shape] += len(pods) if gates or message is None else 0
        return untried

    def still_to_come(self, pod_sets: list[PodSet], shapes: Iterable[Shape], count_ended: bool) -> list[PodSet]:
        """Takes off the pods that exist. Those that name no pod set count for the first that lacks any."""
        present: Counter[str] = Counter()
        names = {pod_set.name for pod_set in pod_sets}
        for shape in shapes:
            name = shape.labels.get(KUEUE_POD_SET, "")
            present[name if name in names else ""] += (
                shape.pods - self._untried[shape] - shape.ended * (not count_ended)
            )
        left = []
        for pod_set in pod_sets:
            count = max(0, pod_set.count_ - present[pod_set.name])
            unlabelled = min(count, present[""])
            present[""] -= unlabelled
            if count > unlabelled:
                left.append(pod_set._replace(count_=count - unlabelled))
        return left

    def variants(self, gang: Gang, pod_sets: list[PodSet], created: int) -> list[list[Group]]:
        """There are none if no pod is to come, or if the gang gets a `problem` or an `obstacle`."""
        if (pods := sum(pod_set.count_ for pod_set in pod_sets)) > MOST_PODS:
            gang.problem = f"it has {pods} pods, and the limit is {MOST_PODS}"
        elif unusable := [pod_set.name for pod_set in pod_sets if pod_set.shape is None]:
            gang.problem = f"the template of pod set {unusable[0]} cannot be read, or is too large"
        if gang.problem or not pod_sets:
            return []
        confined = [pod_set for pod_set in pod_sets if pod_set.domain not in ("", HOSTNAME)]
        choices: list[list[Json]] = [[]]
        if largest := max(confined, key=lambda pod_set: pod_set.count_, default=None):
            gang.domain = largest.domain
            choices = self._domains(largest.domain, Shape(_as_admitted(largest.shape or {})).rules.node)
        variants = [[self._group(gang, pod_set, choice, created) for pod_set in pod_sets] for choice in choices]
        return [] if gang.problem or gang.obstacle else [list(filter(None, groups)) for groups in variants]

    def _domains(self, key: str, rule: NodeRule) -> list[list[Json]]:
        """A node selector for each domain worth trying: those that can grow, then those with most empty nodes."""
        inventory = self._inventory
        templates = [host for pool in inventory.pools.values() for host in pool.templates]
        growing = [host.labels.get(key) for host in templates if rule.admits(host.labels, host.taints)]
        empty_nodes: Counter[str | None] = Counter()
        for row in inventory.admitting(rule).nonzero()[0]:
            host = inventory.hosts[row]
            empty_nodes[host.labels.get(key)] += host.name in self._tables.unoccupied
        values = [value for value in dict.fromkeys((*growing, *dict(empty_nodes.most_common()))) if value]
        choices = [[expression(key, "In", [value])] for value in values[:_MOST_DOMAINS]]
        if not values and names_an_area(key):
            return [[]]  # Every cloud's nodes have a zone; the first ones will show which.
        return choices or [[expression(key, "Exists", None)]]

    def _group(self, gang: Gang, pod_set: PodSet, in_domain: list[Json], created: int) -> Group | None:
        slim, count = _as_admitted(pod_set.shape or {}), pod_set.count_
        if pod_set.domain == HOSTNAME:
            slim, count = _as_one_pod(slim, count), 1
        elif pod_set.domain:
            slim = with_rules(slim, node_selector=in_domain)
        shape = Shape(slim)
        needs = self._find_needs(shape, "")
        if not isinstance(needs, Verdict):
            return Group.of(shape, needs, count, created, gang)
        if needs.code == "kind_unwatched":
            gang.obstacle = Obstacle(needs.code, needs.reason)
        else:
            gang.problem = needs.reason
        return None
