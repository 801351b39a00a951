"""A MachineDeployment or MachineSet. Unlike other scalable resources, these let us name the machine to remove."""

import time
from collections.abc import Callable, Iterator
from urllib.parse import quote

from pipeline.actuate.machine_flaws import flaws_of
from pipeline.actuate.machines import (
    LOWERED_FOR,
    MARK,
    Survey,
    failure_of,
    lowered_for,
    may_be_machine_of,
    name_of,
    node_name_of,
    owners_of,
)
from pipeline.actuate.provider import Flaw, ListNodes, PoolState, Refused
from pipeline.actuate.scale import ScaleProvider, retry_conflicts, size_bound
from pipeline.model.base import Json
from pipeline.model.slim_shape import time_of
from pipeline.model.times import SECOND
from pipeline.telemetry import now_ms
from pipeline.watch.api import ApiError

KINDS = ("MachineDeployment", "MachineSet")
_KEPT_KEYS = 50
_WITHDRAWAL = "withdrawal-"
_SETTLE_SECONDS = 5


class MachinePoolProvider(ScaleProvider):
    def _cluster(self, pool: Json) -> Json | None:
        if not (name := pool["spec"].get("clusterName")):
            return None
        try:
            return self.api.find(f"{self._collection('clusters')}/{quote(name, safe='')}")
        except ApiError as error:
            if error.status != 403:
                raise
            return None  # The pool's own Paused condition follows a moment later, and `doctor` names the right.

    def _survey(self) -> Survey:
        pool, sets, names = self.api.call("GET", self._path), [], {self._config.name}
        if self._config.kind == "MachineDeployment":
            all_sets = self.api.items(self._collection("machinesets"))
            sets = [own for own in all_sets if self._config.name in owners_of(own, "MachineDeployment")]
            names = set(map(name_of, sets))
        machines = self.api.items(self._collection("machines"))
        own = [machine for machine in machines if names.intersection(owners_of(machine, "MachineSet"))]
        return Survey(pool, own, machines, sets, self._cluster(pool), now_ms())

    def rights(self) -> list[tuple[str, str, str, str, str]]:
        needed = [("patch", self._resource["name"], self._config.name), ("patch", "machines", "")]
        needed.append(("delete", "machines", ""))
        if cluster := self.api.call("GET", self._path)["spec"].get("clusterName"):
            needed.append(("get", "clusters", cluster))
        return super().rights() + [(verb, self._group, kind, self._namespace, name) for verb, kind, name in needed]

    def flaws(self, pool: str, nodes: dict[str, Json], pool_of: Callable[[Json], str | None]) -> Iterator[Flaw]:
        return flaws_of(self._survey(), pool, nodes, pool_of)

    def state(self, since: int) -> PoolState:
        survey = self._survey()
        failed = [
            f"Machine {name_of(machine)} failed: {failure}"
            for machine in survey.alive
            if not node_name_of(machine)
            and (failure := failure_of(machine))
            and time_of(machine["metadata"], "creationTimestamp") >= since - 2 * SECOND
        ]
        generation = survey.pool["metadata"].get("generation", 0)
        unseen = (survey.pool.get("status") or {}).get("observedGeneration", generation) < generation
        return PoolState(
            survey.size,
            size_bound(survey.pool, "min") or 0,
            size_bound(survey.pool, "max"),
            survey.why_no_removals() or ("its controller has not seen the latest change" if unseen else None),
            failure=failed[0] if failed else None,
            lost=len(failed),
            overhead=max(0, survey.replicas_for(survey.size + 1) - survey.size - 1),
            is_settled=survey.size == survey.replicas,
            stuck={node: why for m in survey.stuck if (node := node_name_of(m)) and (why := survey.why_stuck(m))},
        )

    def grow(self, size: int, key: str) -> int:
        def attempt() -> Survey:
            survey = self._survey()
            if survey.size < size:
                if paused := survey.why_paused():
                    raise Refused(paused)
                self._set_scale(survey.pool, survey.replicas_for(size))
            return survey

        before = retry_conflicts(attempt)
        # During a rollout only the MachineSets show the new size, and the next order must not add it again.
        deadline = time.monotonic() + _SETTLE_SECONDS
        while before.is_rolling_out and self._survey().size < size and time.monotonic() < deadline:
            time.sleep(0.2)
        return max(size, before.size)

    def _machine_path(self, machine: Json) -> str:
        return f"{self._collection('machines')}/{name_of(machine)}"

    def _mark(self, survey: Survey, machine: Json, key: str | None) -> None:
        marks = {survey.delete_mark: key and MARK + key}
        self.api.find(self._machine_path(machine), {"metadata": {"annotations": marks}})

    def _resize(self, survey: Survey, change: int, keys: list[str]) -> None:
        """Fails if the pool has changed since it was read."""
        note = {LOWERED_FOR: " ".join(keys[-_KEPT_KEYS:])}
        metadata = {"resourceVersion": survey.pool["metadata"]["resourceVersion"], "annotations": note}
        self.api.call("PATCH", self._path, {"metadata": metadata, "spec": {"replicas": survey.replicas + change}})

    def _mark_only(self, survey: Survey, chosen: list[Json], key: str) -> None:
        """The controller takes any marked Machine, so no mark of ours may stay unless it is still to be acted on."""
        has_surplus = len(survey.alive) > survey.replicas
        for machine in survey.alive:
            own = survey.our_key(machine)
            if machine in chosen:
                self._mark(survey, machine, key)
            elif own and (own not in survey.lowered_for or (own.startswith(_WITHDRAWAL) and not has_surplus)):
                self._mark(survey, machine, None)

    def _delete_if_passed_over(self, key: str) -> Survey:
        """While Machines are still to be created or to go, the controller has none to spare and keeps ours."""
        survey = self._survey()
        going = [machine for machine in survey.alive if survey.our_key(machine) in survey.lowered_for]
        if len(survey.alive) - survey.replicas < len(going) and not survey.why_paused():
            for machine in survey.marked(key):
                if not (key.startswith(_WITHDRAWAL) and node_name_of(machine)):
                    self.api.call("DELETE", self._machine_path(machine))
            return self._survey()
        return survey

    def remove(self, node: Json, key: str, least: int) -> int:
        def lower() -> None:
            survey = self._survey()
            if key in survey.lowered_for:
                return
            chosen = [machine for machine in survey.alive if survey.is_machine_of(machine, node)][:1]
            if not chosen:
                raise Refused(f"{name_of(node)} has no Machine in {self._title}")
            if problem := survey.why_no_removals(chosen):
                raise Refused(problem)
            # A withdrawal may have lowered the size for this Machine, which then registered before it went.
            is_paid_for = survey.our_key(chosen[0]) in survey.lowered_for and len(survey.alive) > survey.replicas
            if min(survey.size, survey.replicas) <= least and not is_paid_for:
                raise Refused(f"it is at its minimum of {least}")
            self._mark_only(survey, chosen, key)
            self._resize(survey, 0 if is_paid_for else -1, [*survey.lowered_for, key])

        retry_conflicts(lower)
        return self._delete_if_passed_over(key).size

    def took_effect(self, node: Json, key: str) -> bool:
        pool = self.api.call("GET", self._path)
        return key in lowered_for(pool)

    def cancel_removal(self, node: Json, key: str) -> None:
        def attempt() -> None:
            survey = self._survey()
            for machine in survey.marked(key):
                # Without the mark, a size that is still too low would cost another Machine.
                if key in survey.lowered_for and len(survey.alive) > survey.replicas:
                    self._resize(survey, 1, [other for other in survey.lowered_for if other != key])
                self._mark(survey, machine, None)

        retry_conflicts(attempt)

    def withdraw(self, size: int, list_nodes: ListNodes, key: str) -> int:
        key = _WITHDRAWAL + key

        def lower() -> None:
            survey = self._survey()
            excess = min(survey.size - size, survey.replicas)
            if key in survey.lowered_for or excess <= 0:
                return
            uncreated = min(excess, survey.uncreated)
            # Those that an earlier withdrawal has already lowered the size for are about to go.
            is_going = len(survey.alive) > survey.replicas
            chosen = [
                machine
                for machine in _without_nodes(survey, list_nodes())
                if not (is_going and survey.our_key(machine) in survey.lowered_for)
            ][: excess - uncreated]
            if problem := survey.why_no_removals(chosen):
                raise Refused(problem)
            self._mark_only(survey, chosen, key)
            if chosen and not {*map(name_of, chosen)} <= {*map(name_of, _without_nodes(survey, list_nodes()))}:
                raise Refused("a Machine has registered in the meantime")
            if uncreated or chosen:
                self._resize(survey, -uncreated - len(chosen), [*survey.lowered_for, key])

        try:
            retry_conflicts(lower)
        except Refused:
            survey = self._survey()
            for machine in survey.marked(key):
                self._mark(survey, machine, None)
            raise
        return self._delete_if_passed_over(key).size


def _without_nodes(survey: Survey, nodes: list[Json]) -> list[Json]:
    machines, strays = survey.unregistered(nodes), survey.strays(nodes)
    for machine in machines:
        if stray := next((node for node in strays if may_be_machine_of(machine, node)), None):
            raise Refused(f"node {name_of(stray)} has no Machine yet, and may be that of {name_of(machine)}")
    return machines
