"""Summarises a Kueue Workload. docs/diagnosis.md describes each key."""

from typing import Any

from pipeline.diagnose.workload_cause import find_cause
from pipeline.diagnose.workload_fields import Conditions, entries, field, limit_message, string
from pipeline.model.base import Json
from pipeline.model.names import KUEUE_GATED_BY, KUEUE_GROUP, KUEUE_VERSIONS

_PHASES = {"Finished": "finished", "Admitted": "admitted", "QuotaReserved": "quota_reserved"}
_OUTCOMES = {"Succeeded": "succeeded"} | dict.fromkeys(
    ("Failed", "FailedToStart", "OutOfSync", "OwnerNotFound"), "failed"
)
_CHECK_DECISIONS = {"Rejected": "unsatisfied", "Retry": "unsatisfied", "Pending": "unsatisfied", "Ready": "satisfied"}
_POSITION_DECISIONS = {"Open": "satisfied", "Closed": "unsatisfied"}
_DECISION_ORDER = ("unsatisfied", "satisfied", "unknown")
_STATE_ORDER = {"Rejected": 0, "Retry": 1, "Pending": 2}
_MAX_POD_SETS = 8
_MAX_RESOURCES = 7


def _check_gate(check: Json, diagnostic: bool) -> Json:
    decision = _CHECK_DECISIONS.get(string(check, "state") or "", "unknown")
    shown = diagnostic or decision == "unsatisfied"
    return {
        "kind": "admission_check",
        "name": check["name"],
        "native_state": string(check, "state"),
        "decision": decision,
        "message": limit_message(string(check, "message"), 256 if diagnostic else 120) if shown else None,
        "last_transition_time": string(check, "lastTransitionTime"),
        "requeue_after_seconds": field(int, check, "requeueAfterSeconds"),
        "retry_count": field(int, check, "retryCount"),
    }


def _preemption_gate(name: str, status: Json | None) -> Json:
    position = "Closed" if status is None else string(status, "position")
    return dict.fromkeys(("message", "requeue_after_seconds", "retry_count")) | {
        "kind": "preemption",
        "name": name,
        "native_state": position,
        "decision": _POSITION_DECISIONS.get(position or "", "unknown"),
        "last_transition_time": string(status, "lastTransitionTime"),
    }


def _gates(workload: Json, diagnostic: bool) -> list[Json]:
    statuses = {entry["name"]: entry for entry in entries(workload, "status", "preemptionGates")}
    names = {entry["name"] for entry in entries(workload, "spec", "preemptionGates")}
    gates = [_check_gate(check, diagnostic) for check in entries(workload, "status", "admissionChecks")]
    gates += [_preemption_gate(name, statuses.get(name)) for name in names]

    def order(gate: Json) -> tuple[int, str, int, str]:
        state = _STATE_ORDER.get(gate["native_state"], 3) if gate["kind"] == "admission_check" else 3
        return _DECISION_ORDER.index(gate["decision"]), gate["kind"], state, gate["name"]

    return sorted(gates, key=order)


def _assignment(assignment: Json) -> Json:
    flavors, usage = (field(dict, assignment, name) or {} for name in ("flavors", "resourceUsage"))
    names = sorted({*flavors, *usage}, key=lambda name: ("/" not in name, name))
    return {
        "name": assignment["name"],
        "count": field(int, assignment, "count"),
        "resources": [
            {"name": n, "flavor": string(flavors, n), "usage": string(usage, n)} for n in names[:_MAX_RESOURCES]
        ],
        "resources_truncated": len(names) > _MAX_RESOURCES,
    }


def _is_preemption_blocked(conditions: Conditions) -> bool:
    reason, message = conditions.text("QuotaReserved", "reason"), conditions.text("QuotaReserved", "message")
    return (
        conditions.is_true("BlockedOnPreemptionGates")
        and conditions.is_false("QuotaReserved")
        and (
            reason == "PreemptionGated"
            or message == conditions.text("BlockedOnPreemptionGates", "message")
            or (reason == "AdmissionGated" and not message.startswith("Admission is gated by"))
        )
    )


def _decision(workload: Json, conditions: Conditions, gates: list[Json], inactive: bool) -> str:
    if not conditions.is_true("Finished"):
        if inactive or conditions.is_false("QuotaReserved", "OnHold"):
            return "held"
        if _is_preemption_blocked(conditions):
            return "unsatisfied"
        if conditions.is_false("QuotaReserved", "AdmissionGated") and string(
            workload, "metadata", "annotations", KUEUE_GATED_BY
        ):
            return "held"
    if conditions.is_true("Admitted"):
        return "satisfied"
    failing = any(gate["kind"] == "admission_check" and gate["decision"] == "unsatisfied" for gate in gates)
    return (
        "unsatisfied"
        if failing or conditions.is_false("Admitted") or conditions.is_false("QuotaReserved")
        else "unknown"
    )


def _primary_condition(conditions: Conditions, inactive: bool) -> str:
    if conditions.is_true("Finished"):
        return "Finished"
    if inactive and conditions.is_true("DeactivationTarget"):
        return "DeactivationTarget"
    if _is_preemption_blocked(conditions):
        return "BlockedOnPreemptionGates"
    unreserved = conditions.is_false("Admitted") and conditions.text("Admitted", "reason").startswith("NoReservation")
    if "Admitted" not in conditions or (unreserved and "QuotaReserved" in conditions):
        return "QuotaReserved"
    return "Admitted"


def _parent(workload: Json) -> str | None:
    owners = entries(workload, "metadata", "ownerReferences", named_by=None)
    owner = next((owner for owner in owners if owner.get("controller") is True), {})
    in_group = (string(owner, "apiVersion") or "").startswith(f"{KUEUE_GROUP}/")
    return string(owner, "name") if in_group and owner.get("kind") == "Workload" else None


def _requeue_state(workload: Json) -> Json | None:
    count = field(int, workload, "status", "requeueState", "count")
    at = field(str, workload, "status", "requeueState", "requeueAt")
    return None if count is None and at is None else {"count": count, "requeue_at": at or None}


def summarise_workload(workload: Any, diagnostic: bool = False) -> Json | None:
    if string(workload, "kind") != "Workload" or string(workload, "apiVersion") not in KUEUE_VERSIONS:
        return None
    conditions = Conditions(workload)
    active = field(bool, workload, "spec", "active")
    gates = _gates(workload, diagnostic)
    phase = next((phase for kind, phase in _PHASES.items() if conditions.is_true(kind)), "pending")
    queues = {
        "submission": string(workload, "spec", "queueName"),
        "entitlement": string(workload, "status", "admission", "clusterQueue"),
    }
    assignments = sorted(entries(workload, "status", "admission", "podSetAssignments"), key=lambda a: a["name"])
    disruptions = filter(conditions.is_true, ("Evicted", "Preempted", "DeactivationTarget"))
    return {
        "phase": phase,
        "outcome": _OUTCOMES.get(conditions.text("Finished", "reason")) if phase == "finished" else None,
        "decision": _decision(workload, conditions, gates, active is False),
        "cause": find_cause(workload, conditions, gates) if phase in ("pending", "quota_reserved") else None,
        "active": active,
        "generation": field(int, workload, "metadata", "generation") or None,
        "queues": [{"name": name, "role": role} for role, name in queues.items() if name],
        "primary_condition": conditions.summary(_primary_condition(conditions, active is False)),
        "disruptions": [conditions.summary(kind) for kind in disruptions],
        "pods_ready": conditions.summary("PodsReady"),
        "waiting_for_replacement_pods": conditions.summary("WaitingForReplacementPods"),
        "requeue_state": _requeue_state(workload),
        "concurrent_admission_parent": _parent(workload),
        "gates": gates,
        "pod_set_assignments": [_assignment(assignment) for assignment in assignments[:_MAX_POD_SETS]],
        "pod_set_assignments_truncated": len(assignments) > _MAX_POD_SETS,
    }
