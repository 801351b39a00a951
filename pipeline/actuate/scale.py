"""Any resource with a `/scale` subresource. Cluster API and OpenShift also let us name the node to remove."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar
from urllib.parse import quote

from pipeline.actuate.provider import PoolState, Refused, provider_id
from pipeline.model.base import Json
from pipeline.model.config import ScaleActuator
from pipeline.model.slim_objects import condition_of, time_of
from pipeline.watch.api import Api, ApiError

T = TypeVar("T")

# On the pool: the removals that have lowered it. It is written together with the size, so none counts twice.
LOWERED_FOR = "fleetscale.io/lowered-for"
_KEPT_KEYS = 50
_MARK = "fleetscale "
_MARK_OUTRANKS_HEALTH = "cluster.x-k8s.io/v1beta2"


def retry_conflicts(attempt: Callable[[], T]) -> T:
    for _ in range(9):
        try:
            return attempt()
        except ApiError as error:
            if error.status != 409:
                raise
    return attempt()


def _annotations(obj: Json) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def _owners(obj: Json, kind: str) -> list[str]:
    return [owner["name"] for owner in obj["metadata"].get("ownerReferences") or () if owner["kind"] == kind]


def _replicas(obj: Json) -> int:
    return int((obj.get("spec") or {}).get("replicas") or 0)


def _node_name(machine: Json) -> str | None:
    name: str | None = ((machine.get("status") or {}).get("nodeRef") or {}).get("name")
    return name


def _is_unhealthy(machine: Json) -> bool:
    status = machine.get("status") or {}
    failed = any(map(status.get, ("failureReason", "failureMessage", "errorReason", "errorMessage")))
    return failed or any(
        condition_of(machine, kind).get("status", "True") != "True" for kind in ("NodeHealthy", "HealthCheckSucceeded")
    )


def _lowered_for(pool: Json) -> list[str]:
    return _annotations(pool).get(LOWERED_FOR, "").split()


class ScaleProvider:
    def __init__(self, config: ScaleActuator, api: Api) -> None:
        self._config, self.api = config, api
        self._group = config.api_version.rpartition("/")[0]
        self._has_machines = config.kind in ("MachineDeployment", "MachineSet")
        self._delete_mark = f"{self._group}/delete-machine"

    def _collection(self, plural: str) -> str:
        scope = (
            f"/namespaces/{quote(self._config.namespace or 'default', safe='')}" if self._resource["namespaced"] else ""
        )
        return f"{self._root}{scope}/{plural}"

    @property
    def _root(self) -> str:
        return f"/{'apis' if self._group else 'api'}/{self._config.api_version}"

    @cached_property
    def _resource(self) -> Json:
        served = (self.api.find(self._root) or {}).get("resources", ())
        resource: Json | None = next(
            (r for r in served if r["kind"] == self._config.kind and "/" not in r["name"]), None
        )
        if resource is None:
            raise Refused(f"the API server has no {self._config.kind} in {self._config.api_version}")
        return resource

    @property
    def _path(self) -> str:
        return f"{self._collection(self._resource['name'])}/{quote(self._config.name, safe='')}"

    def patched(self) -> list[tuple[str, str, str, str]]:
        """The group, resource, namespace and name of everything that this provider patches."""
        plural, name = self._resource["name"], self._config.name
        targets = [(f"{plural}/scale", name), *([(plural, name), ("machines", "")] if self._has_machines else [])]
        return [(self._group, resource, self._config.namespace or "default", own) for resource, own in targets]

    def _machines(self) -> list[Json]:
        """The pool's Machines that are not being deleted."""
        sets = {self._config.name}
        if self._config.kind == "MachineDeployment":
            all_sets = self.api.items(self._collection("machinesets"))
            sets = {s["metadata"]["name"] for s in all_sets if self._config.name in _owners(s, "MachineDeployment")}
        return [
            machine
            for machine in self.api.items(self._collection("machines"))
            if sets.intersection(_owners(machine, "MachineSet")) and not machine["metadata"].get("deletionTimestamp")
        ]

    def _no_removals(self, pool: Json, machines: list[Json], chosen: Json | None = None) -> str | None:
        status, name = pool.get("status") or {}, f"{self._config.kind} {self._config.name}"
        up_to_date = status.get("updatedReplicas", status.get("upToDateReplicas"))
        several_sets = len({owner for machine in machines for owner in _owners(machine, "MachineSet")}) > 1
        if (
            several_sets
            or condition_of(pool, "RollingOut").get("status") == "True"
            or (up_to_date is not None and up_to_date < status.get("replicas", 0))
        ):
            return f"{name} is rolling out"
        if pool["spec"].get("paused") or f"{self._group}/paused" in _annotations(pool):
            return f"{name} is paused"
        for machine in machines:
            # Before v1beta2, and on OpenShift, the controller may take an unhealthy Machine before a marked one.
            if (
                self._config.api_version != _MARK_OUTRANKS_HEALTH
                and _node_name(machine)
                and _is_unhealthy(machine)
                and chosen not in (None, machine)
            ):
                return f"Machine {machine['metadata']['name']} is unhealthy, so it might go instead"
            marks = (self._delete_mark, f"{self._group}/cluster-api-delete-machine")
            if not all(_annotations(machine).get(mark, _MARK).startswith(_MARK) for mark in marks):
                return (
                    f"someone else has marked Machine {machine['metadata']['name']} for "
                    "deletion, so it might go instead"
                )
        return None

    def state(self, since: int) -> PoolState:
        size, pool = _replicas(self.api.call("GET", f"{self._path}/scale")), self.api.call("GET", self._path)
        least, most = (
            _annotations(pool).get(f"{self._group}/cluster-api-autoscaler-node-group-{end}-size")
            for end in ("min", "max")
        )
        state = PoolState(size, int(least or 0), int(most) if most else None)
        if not self._has_machines:
            return state._replace(no_removals=f"a {self._config.kind} picks its own victims")
        machines = self._machines()
        failed = [
            (
                f"Machine {m['metadata']['name']} failed: "
                f"{status.get('failureMessage') or status.get('errorMessage') or 'no reason given'}"
            )
            for m in machines
            if (status := m.get("status") or {}).get("phase") == "Failed"
            and not _node_name(m)
            and time_of(m["metadata"], "creationTimestamp") >= since - 2000
        ]
        generation = pool["metadata"].get("generation", 0)
        unseen = (pool.get("status") or {}).get("observedGeneration", generation) < generation
        no_removals = self._no_removals(pool, machines) or (
            "its controller has not seen the latest change" if unseen else None
        )
        return state._replace(no_removals=no_removals, failure=failed[0] if failed else None, lost=len(failed))

    def grow(self, size: int, key: str) -> int:
        def attempt() -> int:
            scale = self.api.call("GET", f"{self._path}/scale")
            if _replicas(scale) < size:
                version = {"resourceVersion": scale["metadata"]["resourceVersion"]}
                scale = self.api.call("PATCH", f"{self._path}/scale", {"metadata": version, "spec": {"replicas": size}})
            return _replicas(scale)

        return retry_conflicts(attempt)

    def _mark(self, machine: Json, key: str | None) -> None:
        path = f"{self._collection('machines')}/{machine['metadata']['name']}"
        self.api.call("PATCH", path, {"metadata": {"annotations": {self._delete_mark: key and _MARK + key}}})

    def _resize(self, pool: Json, replicas: int, lowered_for: list[str]) -> int:
        """Fails if the pool has changed since it was read."""
        note = {LOWERED_FOR: " ".join(lowered_for[-_KEPT_KEYS:])}
        metadata = {"resourceVersion": pool["metadata"]["resourceVersion"], "annotations": note}
        return _replicas(self.api.call("PATCH", self._path, {"metadata": metadata, "spec": {"replicas": replicas}}))

    def _lower(self, key: str, least: int, choose: Callable[[list[Json]], Json]) -> int:
        """Marks the chosen Machine and lowers the present size by one."""

        def attempt() -> int:
            pool = self.api.call("GET", self._path)
            done = _lowered_for(pool)
            if key in done:
                return _replicas(pool)
            chosen = choose(machines := self._machines())
            if problem := self._no_removals(pool, machines, chosen) or (
                f"it is at its minimum of {least}" if _replicas(pool) <= least else None
            ):
                raise Refused(problem)
            # A mark that never lowered the size would draw the deletion to the wrong Machine.
            for machine in machines:
                if (mark := _annotations(machine).get(self._delete_mark)) and mark.removeprefix(_MARK) not in (
                    *done,
                    key,
                ):
                    self._mark(machine, None)
            self._mark(chosen, key)
            return self._resize(pool, _replicas(pool) - 1, [*done, key])

        return retry_conflicts(attempt)

    def _is_machine_of(self, machine: Json, node: Json) -> bool:
        # OpenShift puts the namespace in front.
        named = _annotations(node).get(f"{self._group}/machine", "").rpartition("/")[2]
        own_id = (machine.get("spec") or {}).get("providerID")
        if own_id and provider_id(node):
            return bool(own_id == provider_id(node))
        return _node_name(machine) == node["metadata"]["name"] or (
            not _node_name(machine) and named == machine["metadata"]["name"]
        )

    def remove(self, node: Json, key: str, least: int) -> int:
        def choose(machines: list[Json]) -> Json:
            if machine := next((m for m in machines if self._is_machine_of(m, node)), None):
                return machine
            raise Refused(f"{node['metadata']['name']} has no Machine in {self._config.kind} {self._config.name}")

        if not self.took_effect(node, key):
            return self._lower(key, least, choose)
        replicas, machines = _replicas(self.api.call("GET", self._path)), self._machines()
        # While Machines are still to be created, the controller has none to spare and keeps this one.
        if len(machines) <= replicas and (machine := self._marked(machines, key)):
            self.api.call("DELETE", f"{self._collection('machines')}/{machine['metadata']['name']}")
        return replicas

    def _marked(self, machines: list[Json], key: str) -> Json | None:
        return next((m for m in machines if _annotations(m).get(self._delete_mark) == _MARK + key), None)

    def took_effect(self, node: Json, key: str) -> bool:
        return key in _lowered_for(self.api.call("GET", self._path))

    def cancel_removal(self, node: Json, key: str) -> None:
        def attempt() -> None:
            pool, machines = self.api.call("GET", self._path), self._machines()
            if machine := self._marked(machines, key):
                # Without the mark, a size that is still too low would cost another Machine.
                if key in _lowered_for(pool) and len(machines) > _replicas(pool):
                    self._resize(pool, _replicas(pool) + 1, [other for other in _lowered_for(pool) if other != key])
                self._mark(machine, None)

        if self._has_machines:
            retry_conflicts(attempt)

    def withdraw(self, size: int, nodes: list[Json], key: str) -> int:
        if not self._has_machines:
            raise Refused(f"a {self._config.kind} picks its own victims")

        def drop_uncreated() -> int:
            pool = self.api.call("GET", self._path)
            machines = self._machines()
            if problem := self._no_removals(pool, machines):
                raise Refused(problem)
            if _replicas(pool) > (lowest := max(size, len(machines))):
                return self._resize(pool, lowest, _lowered_for(pool))
            return _replicas(pool)

        def is_unregistered(machine: Json) -> bool:
            unmarked = self._delete_mark not in _annotations(machine)
            return (
                unmarked and not _node_name(machine) and not any(self._is_machine_of(machine, node) for node in nodes)
            )

        replicas = retry_conflicts(drop_uncreated)
        worst_first = sorted(
            filter(is_unregistered, self._machines()),
            key=lambda m: ((m.get("status") or {}).get("phase") != "Failed", m["metadata"]["creationTimestamp"]),
        )
        for machine in worst_first[: max(0, replicas - size)]:
            replicas = self._lower(
                machine["metadata"]["uid"], size, partial(_still_unregistered, machine["metadata"]["uid"])
            )
        return replicas


def _still_unregistered(uid: str, machines: list[Json]) -> Json:
    if machine := next((m for m in machines if m["metadata"]["uid"] == uid and not _node_name(m)), None):
        return machine
    raise Refused("the Machine has registered or gone in the meantime")
