"""Finds a cluster's gangs: which pods belong to them, which are still to come, and who waits for an answer."""

from collections.abc import Iterator
from functools import cached_property

from pipeline.diagnose.workload_fields import Conditions, entries, string
from pipeline.model.base import Json, some
from pipeline.model.config import Policy
from pipeline.model.names import KUEUE_POD_SET, KUEUE_PROVISIONING
from pipeline.model.objects import Shape
from pipeline.model.queues import Queues
from pipeline.model.tables import GANG, Tables
from pipeline.model.times import DAY, MINUTE, parse_time
from pipeline.sizing.cluster.history import FIRST_BACKOFF, Clock, GangPast, History
from pipeline.sizing.demand import requests
from pipeline.sizing.demand.future_pods import FuturePods
from pipeline.sizing.demand.groups import Gang, Group, Obstacle
from pipeline.sizing.demand.topology import awaiting_domains
from pipeline.sizing.demand.workload_pods import (
    MissingFlavor,
    assignments_of,
    flavors_of,
    is_stopped,
    owner_uids,
    parent_of,
    pod_sets_of,
    shapes_of,
)

# Kueue takes seconds to use new nodes.
DOMAIN_PATIENCE = 2 * MINUTE
DOMAIN_HOLD = DAY


def _reserved_at(conditions: Conditions) -> str | None:
    return conditions.text("QuotaReserved", "lastTransitionTime") or None


class Gangs:
    def __init__(self, tables: Tables, future: FuturePods, policy: Policy, history: History, clock: Clock) -> None:
        self._tables, self._future, self._policy, self._history, self._clock = tables, future, policy, history, clock
        self._queues = Queues(tables)
        self._our_checks = self._queues.our_checks(policy)
        self._workloads = {} if {*history.unwatched} & {"Workload", "ResourceFlavor"} else tables.objects["Workload"]
        self.has_workloads = bool(self._workloads)
        self.by_subject: dict[str, Gang] = {}
        self._read([] if "ProvisioningRequest" in history.unwatched else requests.open_requests(tables, policy))

    def _read(self, open_requests: list[Json]) -> None:
        by_workload: dict[str, list[Json]] = {}
        for request in open_requests:
            by_workload.setdefault(requests.workload_uid(request), []).append(request)
        is_aware = any(flavor.get("topology") for flavor in self._tables.objects["ResourceFlavor"].values())
        listed = sorted(self._workloads.items()) if self._policy.answers_gangs or is_aware else ()
        read = ((workload, Conditions(workload["object"])) for _, workload in listed)
        unfinished = [(workload, conditions) for workload, conditions in read if not conditions.is_true("Finished")]
        failed = requests.failed_workloads(self._tables, self._policy)
        for workload, conditions in unfinished:
            self._reserve(workload, conditions, by_workload.get(workload["uid"], []))
            if workload["uid"] in failed:
                self._note_backoff(workload, conditions)
        for workload, flavors in awaiting_domains(unfinished, self._tables, self._was_held):
            self._await_domain(workload, flavors)
        self._prefer_first_flavors()
        for request in by_workload.get("", ()):
            gang = self._add(f"provisioningrequest/{request['key']}", request["uid"])
            requests.attach(gang, [request])
            requests.add_templates(gang, request, self._tables, self._future)

    @property
    def future(self) -> list[Group]:
        return [group for gang in self.by_subject.values() for variant in gang.variants for group in variant]

    def _past(self, gang: Gang) -> GangPast:
        past = self._history.gangs.get(gang.subject)
        return past if past and past.uid == gang.uid else GangPast(gang.uid)

    def _was_held(self, workload: Json) -> bool:
        past = self._history.gangs.get(f"workload/{workload['key']}")
        return past is not None and not self._clock.passed(past.held_at, FIRST_BACKOFF)

    def _add(self, subject: str, uid: str = "", workload: Json | None = None) -> Gang:
        gang = self.by_subject[subject] = Gang(subject, uid, workload)
        gang.is_promised = self._past(gang).promised_at is not None
        return gang

    def _add_workload(self, workload: Json) -> Gang:
        return self._add(f"workload/{workload['key']}", workload["uid"], workload)

    def _variants(
        self, gang: Gang, workload: Json, assignments: list[Json], is_admitted: bool = False
    ) -> list[list[Group]]:
        if cause := self._history.excluded.get(gang.subject):
            gang.problem = cause
            return []
        try:
            pod_sets = pod_sets_of(workload, assignments, self._tables)
        except MissingFlavor as missing:
            gang.problem = str(missing)
            return []
        if is_admitted:
            pod_sets = [pod_set._replace(domain="") for pod_set in pod_sets]
        # Before admission, pods that have ended belong to an earlier attempt.
        to_come = self._future.still_to_come(pod_sets, shapes_of(workload, self._tables), count_ended=is_admitted)
        return self._future.variants(gang, to_come, workload["created"])

    def _expects_pods(self, workload: Json, conditions: Conditions) -> bool:
        if (
            not conditions.is_true("QuotaReserved")
            or conditions.is_true("Finished")
            or is_stopped(workload, conditions)
        ):
            return False
        if not conditions.is_true("Admitted"):
            return True
        # Pods that have not appeared by now have run and been deleted, or never will.
        admitted, clock = conditions.text("Admitted", "lastTransitionTime"), self._clock
        overdue = not admitted or clock.passed(clock.moment_of(parse_time(admitted)), self._policy.provision_timeout)
        return not overdue and not conditions.is_true("PodsReady")

    def _reserve(self, workload: Json, conditions: Conditions, own_requests: list[Json]) -> None:
        """A Workload that waits on our check or on a request of ours, or that has just stopped waiting."""
        states = {own["name"]: own.get("state") for own in entries(workload["object"], "status", "admissionChecks")}
        ours = {name: state for name, state in states.items() if name in self._our_checks}
        if parked := sorted(name for name, state in ours.items() if state == "Retry"):
            self._keep_parked(workload, parked)
            return
        is_asked = bool(ours or own_requests) and set(states.values()) <= {"Pending", "Ready"}
        if not (is_asked and self._expects_pods(workload, conditions)):
            if own_requests:  # Their bookings must still be ended.
                self._add_workload(workload).requests = own_requests
            return
        if workload["uid"] in self._parents:
            return  # Its children stand for it.
        gang = self._add_workload(workload)
        gang.pending_checks = sorted(name for name, state in ours.items() if state == "Pending")
        gang.reserved_at = _reserved_at(conditions)
        requests.attach(gang, own_requests)
        others = [name for name, state in states.items() if state == "Pending" and not self._is_about_nodes(name, gang)]
        if others:
            reason = f"its nodes are bought once the admission check {some(others)} is Ready, so that none sits idle"
            gang.obstacle = Obstacle("other_check", reason)
        else:
            gang.variants = self._variants(gang, workload, assignments_of(workload), conditions.is_true("Admitted"))

    def _note_backoff(self, workload: Json, conditions: Conditions) -> None:
        checks = entries(workload["object"], "status", "admissionChecks")
        retrying = [
            own["name"]
            for own in checks
            if own.get("state") == "Retry" and self._queues.controller(own["name"]) == KUEUE_PROVISIONING
        ]
        is_timed = string(workload["object"], "status", "requeueState", "requeueAt")
        if retrying and is_timed and self._expects_pods(workload, conditions):
            gang = self.by_subject.get(f"workload/{workload['key']}") or self._add_workload(workload)
            gang.retrying_checks, gang.reserved_at = retrying[:1], _reserved_at(conditions)

    def _is_about_nodes(self, check: str, gang: Gang) -> bool:
        controller = self._queues.controller(check)
        return (
            check in self._our_checks
            or controller == KUEUE_PROVISIONING
            or (bool(gang.requests) and controller is None)
        )

    def _keep_parked(self, workload: Json, checks: list[str]) -> None:
        gang = self._add_workload(workload)
        gang.parked_checks, gang.is_promised = checks, False
        if parked := self._past(gang).parked:
            gang.variants = self._variants(gang, workload, parked.assignments)

    def _await_domain(self, workload: Json, flavors: list[str]) -> None:
        if f"workload/{workload['key']}" in self.by_subject or workload["uid"] in self._parents:
            return
        gang = self._add_workload(workload)
        gang.awaits_domain = True
        if (since := self._past(gang).room_since) is not None and self._clock.passed(since, DOMAIN_PATIENCE):
            reason = (
                "nodes with room for it were there, and Kueue found no topology domain among them; no more are bought"
            )
            gang.obstacle = Obstacle("no_domain", reason)
            return
        for flavor in flavors:
            assignments = [{"name": own["name"], "flavors": {"": flavor}} for own in workload["pod_sets"]]
            gang.variants += self._variants(gang, workload, assignments)

    @cached_property
    def _parents(self) -> set[str]:
        parents = (parent_of(workload, self._tables) for workload in self._workloads.values())
        return {parent["uid"] for parent in parents if parent}

    def _prefer_first_flavors(self) -> None:
        """Under concurrent admission, a job holds quota in several flavors at once. It gets nodes in only one."""
        families: dict[str, list[tuple[bool, bool, int, str, Gang]]] = {}
        for gang in self.by_subject.values():
            if gang.workload and not gang.parked_checks and (parent := parent_of(gang.workload, self._tables)):
                order = self._queues.flavors(self._queues.name_for(gang.workload))
                own = flavors_of(gang.workload)
                place = next((index for index, name in enumerate(order) if name in own), len(order))
                was_held = self._was_held(gang.workload)
                families.setdefault(parent["uid"], []).append(
                    (not gang.is_promised, was_held, place, gang.subject, gang)
                )
        for family in families.values():
            first, *others = (entry[-1] for entry in sorted(family))
            for gang in others:
                gang.variants = []
                gang.obstacle = Obstacle("other_flavor", f"the flavor of {first.name} is tried first")

    @cached_property
    def _by_owner(self) -> dict[str, str]:
        oldest_first = sorted(self._workloads.values(), key=lambda workload: (workload["created"], workload["key"]))
        return {uid: workload["key"] for workload in oldest_first for uid in owner_uids(workload)}

    def _workload_of(self, shape: Shape) -> Json | None:
        if not self._workloads:
            return None
        owned = self._by_owner.get((shape.owner or {}).get("uid", ""), "")
        return self._workloads.get(f"{shape.namespace}/{shape.workload}" if shape.workload else owned)

    def is_stopped(self, shape: Shape) -> bool:
        workload = self._workload_of(shape)
        return workload is not None and is_stopped(workload, Conditions(workload["object"]))

    def leaving(self) -> Iterator[tuple[Shape, dict[str, int]]]:
        """By node, the pods of Workloads that are about to end."""
        for _, shape in sorted(self._tables.shapes.items()):
            if shape.nodes and (shape.workload or KUEUE_POD_SET in shape.labels or self._workload_of(shape)):
                yield shape, shape.nodes if self.is_stopped(shape) else shape.leaving

    def of(self, shape: Shape) -> Gang | None:
        if workload := self._workload_of(shape):
            return self.by_subject.get(f"workload/{workload['key']}") or self._unasked(workload)
        if not shape.gang:
            return None
        kind, _, name = shape.gang.partition("/")
        subject = f"{kind}/{shape.namespace}/{name}"
        return self.by_subject.get(subject) or (self._pod_group(subject, shape) if kind == "podgroup" else None)

    def _unasked(self, workload: Json) -> Gang:
        gang = self._add_workload(workload)
        if self._expects_pods(workload, conditions := Conditions(workload["object"])):
            variants = self._variants(gang, workload, assignments_of(workload), conditions.is_true("Admitted"))
            gang.probes, gang.problem = variants[0] if variants else [], ""
        return gang

    def _pod_group(self, subject: str, shape: Shape) -> Gang | None:
        """Without its PodGroup, all of its pods are taken to be needed."""
        known = self._tables.objects["PodGroup"].get(subject.partition("/")[2])
        if known and not known["min_count"]:
            return None
        gang = self._add(subject)
        members = (own for own in self._tables.shape_index.having(GANG, shape.gang) if own.namespace == shape.namespace)
        gang.optional_pods = max(0, sum(own.pods - own.ended for own in members) - known["min_count"]) if known else 0
        return gang
