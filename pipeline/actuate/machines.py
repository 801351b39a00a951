"""What the Machines of a MachineDeployment or MachineSet say about it. Cluster API and OpenShift share these kinds."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from pipeline.actuate.provider import provider_id
from pipeline.actuate.scale import annotations_of, replicas_of
from pipeline.model.base import Json
from pipeline.model.slim_objects import condition_of
from pipeline.model.slim_shape import time_of
from pipeline.model.times import MINUTE, SECOND

# On the pool: the removals that have lowered it. It is written together with the size, so none counts twice.
LOWERED_FOR = "fleetscale.io/lowered-for"
MARK = "fleetscale "
# An empty node drains at once, while a cloud may take minutes to end a machine.
DRAIN_STUCK_AFTER = 20 * SECOND
DELETION_STUCK_AFTER = 5 * MINUTE
_MARK_OUTRANKS_HEALTH = "cluster.x-k8s.io/v1beta2"
_CLOCK_SKEW = 5 * MINUTE  # between a management cluster and the one that it manages
# InfrastructureReady is also False while a machine is being made, and each provider has its own reasons.
_FAILURE_REASON = re.compile("fail|error|invalid|insufficient|quota|exceed", re.IGNORECASE)


def name_of(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def owners_of(obj: Json, kind: str) -> list[str]:
    return [owner["name"] for owner in obj["metadata"].get("ownerReferences") or () if owner["kind"] == kind]


def node_name_of(machine: Json) -> str | None:
    name: str | None = ((machine.get("status") or {}).get("nodeRef") or {}).get("name")
    return name


def lowered_for(pool: Json) -> list[str]:
    return annotations_of(pool).get(LOWERED_FOR, "").split()


def failure_of(machine: Json) -> str | None:
    status = machine.get("status") or {}
    ready = condition_of(machine, "InfrastructureReady")
    if ready.get("status") == "False" and _FAILURE_REASON.search(ready.get("reason", "")):
        return str(ready.get("message") or ready["reason"])
    fields = status | ((status.get("deprecated") or {}).get("v1beta1") or {})
    said = map(fields.get, ("failureMessage", "errorMessage", "failureReason", "errorReason"))
    return next(filter(None, said), "no reason given" if status.get("phase") == "Failed" else None)


def _is_unhealthy(machine: Json) -> bool:
    conditions = (condition_of(machine, kind) for kind in ("NodeHealthy", "HealthCheckSucceeded"))
    return bool(failure_of(machine)) or any(condition.get("status", "True") != "True" for condition in conditions)


@dataclass
class Survey:
    """A pool and its Machines, as read at one time."""

    pool: Json
    machines: list[Json]  # also those that are being deleted
    neighbours: list[Json]  # every Machine of its namespace
    sets: list[Json]  # of a MachineDeployment
    cluster: Json | None
    now: int

    def __post_init__(self) -> None:
        self.group = self.pool["apiVersion"].rpartition("/")[0]
        self.delete_mark = f"{self.group}/delete-machine"
        self.title = f"{self.pool['kind']} {name_of(self.pool)}"
        self.replicas = replicas_of(self.pool)
        self.lowered_for = lowered_for(self.pool)
        self.alive = [machine for machine in self.machines if not machine["metadata"].get("deletionTimestamp")]
        self._deleting = [machine for machine in self.machines if machine["metadata"].get("deletionTimestamp")]

    def our_key(self, machine: Json) -> str | None:
        mark = annotations_of(machine).get(self.delete_mark, "")
        return mark.removeprefix(MARK) if mark.startswith(MARK) else None

    def marked(self, key: str) -> list[Json]:
        return [machine for machine in self.alive if self.our_key(machine) == key]

    def why_stuck(self, machine: Json) -> str | None:
        since, deleting = time_of(machine["metadata"], "deletionTimestamp"), condition_of(machine, "Deleting")
        drained = condition_of(machine, "DrainingSucceeded") or condition_of(machine, "Drained")  # before v1beta2
        is_draining = deleting.get("reason") == "DrainingNode" or drained.get("status") == "False"
        if not since or self.now - since < (DRAIN_STUCK_AFTER if is_draining else DELETION_STUCK_AFTER):
            return None
        said = " ".join(str(deleting.get("message") or drained.get("message") or "no reason given").split())
        return f"Machine {name_of(machine)} is stuck in deletion: {said}"

    @cached_property
    def stuck(self) -> list[Json]:
        return [machine for machine in self._deleting if self.why_stuck(machine)]

    @cached_property
    def _draining(self) -> int:
        """Machines that someone else is deleting. Their nodes still count towards the pool."""
        return sum(bool(node_name_of(machine)) and not self.our_key(machine) for machine in self._deleting)

    @cached_property
    def is_rolling_out(self) -> bool:
        if self.pool["kind"] != "MachineDeployment":
            return False
        if len({owner for machine in self.machines for owner in owners_of(machine, "MachineSet")}) > 1:
            return True
        if condition := condition_of(self.pool, "RollingOut"):
            return bool(condition.get("status") == "True")
        status = self.pool.get("status") or {}
        up_to_date = status.get("updatedReplicas", status.get("upToDateReplicas"))
        return up_to_date is not None and up_to_date < status.get("replicas", 0)

    @property
    def uncreated(self) -> int:
        """A Machine that is being deleted keeps its place among the replicas until it is gone."""
        return max(0, self.replicas - len(self.stuck) - len(self.alive))

    @property
    def size(self) -> int:
        """How many nodes the pool has or is about to get. It differs from `replicas` while Machines are replaced."""
        if self.is_rolling_out:
            made = Counter(owner for machine in self.machines for owner in owners_of(machine, "MachineSet"))
            ordered = sum(max(0, replicas_of(own) - made[name_of(own)]) for own in self.sets)
            return max(self.replicas, len(self.alive) + self._draining + ordered)
        return min(self.replicas, len(self.alive)) + self.uncreated + self._draining

    def replicas_for(self, size: int) -> int:
        """For a larger size than the present one."""
        if self.is_rolling_out:
            return self.replicas + size - self.size
        return size + len(self.stuck) - self._draining

    def why_paused(self) -> str | None:
        if self.cluster and self.cluster["spec"].get("paused"):
            return f"Cluster {name_of(self.cluster)} is paused"
        is_annotated = f"{self.group}/paused" in annotations_of(self.pool)
        if is_annotated or condition_of(self.pool, "Paused").get("status") == "True":
            return f"{self.title} is paused"
        return None

    def why_no_removals(self, chosen: list[Json] | None = None) -> str | None:
        if paused := self.why_paused() or (f"{self.title} is paused" if self.pool["spec"].get("paused") else None):
            return paused
        if self.is_rolling_out:
            return f"{self.title} is rolling out"
        # Before v1beta2, and on OpenShift, the controller may take an unhealthy Machine before a marked one.
        health_counts = chosen is not None and self.pool["apiVersion"] != _MARK_OUTRANKS_HEALTH
        marks = (self.delete_mark, f"{self.group}/cluster-api-delete-machine")
        for machine in self.alive:
            if health_counts and node_name_of(machine) and _is_unhealthy(machine) and machine not in (chosen or ()):
                return f"Machine {name_of(machine)} is unhealthy, so it might go instead"
            if not all(annotations_of(machine).get(mark, MARK).startswith(MARK) for mark in marks):
                return f"someone else has marked Machine {name_of(machine)} for deletion, so it might go instead"
        return None

    def _machine_named_by(self, node: Json) -> str:
        # OpenShift puts the namespace in front.
        return annotations_of(node).get(f"{self.group}/machine", "").rpartition("/")[2]

    def is_machine_of(self, machine: Json, node: Json) -> bool:
        own_id = provider_id(machine)
        if own_id and provider_id(node):
            return own_id == provider_id(node)
        if node_name_of(machine):
            return node_name_of(machine) == name_of(node)
        return self._machine_named_by(node) == name_of(machine)

    def unregistered(self, nodes: list[Json]) -> list[Json]:
        """Machines that no node is known to belong to: the failed ones first, then the oldest."""
        found = [
            machine
            for machine in self.alive
            if not node_name_of(machine) and not any(self.is_machine_of(machine, node) for node in nodes)
        ]
        return sorted(found, key=lambda m: (not failure_of(m), m["metadata"]["creationTimestamp"], name_of(m)))

    def strays(self, nodes: list[Json]) -> list[Json]:
        """Nodes that no Machine claims yet. Cluster API links the two only once both have a provider id."""
        ids, names = set(map(provider_id, self.neighbours)) - {""}, set(map(node_name_of, self.neighbours))
        return [
            node
            for node in nodes
            if provider_id(node) not in ids
            and name_of(node) not in names
            and not self._machine_named_by(node)
            and f"{self.group}/cluster-name" not in annotations_of(node)
            and "karpenter.sh/nodepool" not in (node["metadata"].get("labels") or {})
        ]


def may_be_machine_of(machine: Json, stray: Json) -> bool:
    born = time_of(stray["metadata"], "creationTimestamp") + _CLOCK_SKEW
    return not (provider_id(machine) and provider_id(stray)) and born >= time_of(
        machine["metadata"], "creationTimestamp"
    )
