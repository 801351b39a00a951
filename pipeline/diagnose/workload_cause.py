"""Finds why a Workload waits. Kueue's reason `Pending` covers most causes, so the message decides."""

import re

from pipeline.diagnose.workload_fields import Conditions, field, limit_message, string
from pipeline.model.base import Json
from pipeline.model.events import Cause
from pipeline.model.quantity import format_amount, parse_nanos, to_amounts

_PARTS = {
    name: rf"(?P<{name}>[\w./-]{{1,317}})"
    for name in ("resource", "flavor", "queue", "check", "amount", "before", "asked", "most")
}

# The first pattern found in the message wins, so one flavor that will free up outranks others that never fit.
MESSAGE_RULES = (
    ("admission_check", r'AdmissionChecks?(?:\(s\))? in \w{{1,9}} state: "?{check}'),
    ("admission_check", r"failed admission checks|admission check was false"),
    ("deactivated", r"workload is deactivated"),
    ("preempted", r"Preempted to accommodate"),
    ("gated", r"Admission is gated by|requires preemption, but it's gated"),
    ("queue_missing", r"(?:Local|Cluster)Queue {queue} (?:doesn't exist|not found|is terminating or missing)"),
    ("queue_stopped", r"(?:Local|Cluster)Queue (?:{queue} )?is (?:inactive|stopped)"),
    ("misconfigured", r"doesn't match ClusterQueue selector|resources validation failed|LimitRange constraints"),
    ("waiting_for_quota", r"insufficient unused quota (?:in cohort )?for {resource} in flavor {flavor}, {amount} more"),
    ("waiting_for_quota", r"borrowing limit for {resource} in flavor {flavor} exceeded"),
    ("waiting_for_quota", r"no longer fits after processing|overlapping preemption targets"),
    (
        "topology",
        r"topology \S{{1,260}} (?:doesn't allow|allows) to fit|no topology domains|topology level|slice topology",
    ),
    (
        "exceeds_quota",
        r"insufficient quota for {resource} in flavor {flavor}, previously considered podsets requests \({before}\)"
        r" \+ current podset request \({asked}\) > maximum capacity \({most}\)",
    ),
    (
        "exceeds_quota",
        r"insufficient quota for {resource} in flavor {flavor}, request > maximum capacity \({asked} > {most}\)",
    ),
    ("exceeds_quota", r"insufficient quota for {resource} in flavor {flavor}"),
    ("topology", r'Flavor "{flavor}" (?:does not|supports only|information missing)'),
    ("no_matching_flavor", r"resource {resource} unavailable in ClusterQueue"),
    ("no_matching_flavor", r"flavor {flavor} (?:not found|doesn't match node affinity)"),
    ("no_matching_flavor", r"untolerated taint .{{1,600}}? in flavor {flavor}"),
    ("pods_not_ready", r"Exceeded the PodsReady timeout|to be in PodsReady condition"),
)
# For messages that no rule knows.
REASON_RULES = {
    "WaitingForQuota": "waiting_for_quota",
    "WaitingForPreemptedWorkloads": "waiting_for_quota",
    "ExceedsMaxQuota": "exceeds_quota",
    "NoMatchingFlavor": "no_matching_flavor",
    "TopologyPlacementFailed": "topology",
    "WaitingForPodsReady": "pods_not_ready",
    "Waiting": "pods_not_ready",
    "Misconfigured": "misconfigured",
    "Suspended": "queue_stopped",
    "PendingEvaluation": "not_evaluated",
    "OnHold": "gated",
    "AdmissionGated": "gated",
    "PreemptionGated": "gated",
    "Preempted": "preempted",
    "AdmissionCheck": "admission_check",
    "Deactivated": "deactivated",
}
_COMPILED = [(code, re.compile(pattern.format(**_PARTS))) for code, pattern in MESSAGE_RULES]
_POD_SET = re.compile(r"couldn't assign flavors to pod set ")
_LACKS_NODES = re.compile(r"topology \S{1,260} (?:doesn't allow|allows) to fit|no topology domains")
_LACKS_QUOTA = re.compile(r"insufficient (?:unused )?quota for \S{1,317} in flavor ([\w.-]{1,253})")
_PERMANENT = ("exceeds_quota", "no_matching_flavor")

Found = tuple[str, dict[str, str | None]]


def _shortfall(parts: dict[str, str | None]) -> str | None:
    try:
        before, asked, most = (parse_nanos(parts.get(name) or "0") for name in ("before", "asked", "most"))
    except ValueError:
        return None
    resource, short = parts.get("resource") or "", before + asked - most
    return format_amount(resource, to_amounts({resource: short})[resource]) if short > 0 else None


def _match(text: str) -> Found | None:
    return next(((code, match.groupdict()) for code, pattern in _COMPILED if (match := pattern.search(text))), None)


def _read(conditions: Conditions, kind: str) -> Found:
    """One pod set that can never fit decides for the whole Workload."""
    found = [match for text in _POD_SET.split(conditions.text(kind, "message")) if (match := _match(text))]
    fallback = REASON_RULES.get(conditions.text(kind, "reason"), "unknown")
    return min(found, key=lambda match: match[0] not in _PERMANENT, default=(fallback, {}))


def waits_for_topology(conditions: Conditions) -> bool:
    """Whether some flavor has quota for it, and lacks only nodes."""
    return conditions.is_false("QuotaReserved") and bool(
        _LACKS_NODES.search(conditions.text("QuotaReserved", "message"))
    )


def flavors_short_of_quota(conditions: Conditions) -> set[str]:
    return set(_LACKS_QUOTA.findall(conditions.text("QuotaReserved", "message")))


def find_cause(workload: Json, conditions: Conditions, gates: list[Json]) -> Cause:
    checks = [gate for gate in gates if gate["kind"] == "admission_check" and gate["decision"] != "satisfied"]
    ending = next(filter(conditions.is_true, ("DeactivationTarget", "Evicted")), None)
    parts: dict[str, str | None] = {}
    if field(bool, workload, "spec", "active") is False:
        code, parts = _read(conditions, ending) if ending else ("deactivated", {})
        code = code if code == "admission_check" else "deactivated"
        message = conditions.text(ending or "", "message") or "spec.active is false"
    elif conditions.is_false("QuotaReserved") or ending:
        kind = "QuotaReserved" if conditions.is_false("QuotaReserved") or not ending else ending
        (code, parts), message = _read(conditions, kind), conditions.text(kind, "message")
        if code == "unknown" and conditions.is_true("BlockedOnPreemptionGates"):
            code = "gated"
    elif conditions.is_true("QuotaReserved") and checks:
        code, parts = "admission_check", {"check": checks[0]["name"]}
        message = f"admission check {checks[0]['name']} is {checks[0]['native_state']}"
        message += f": {checks[0]['message']}" if checks[0]["message"] else ""
    else:
        code, message = "not_evaluated", "Kueue has not evaluated it yet"
    queue = string(workload, "status", "admission", "clusterQueue") or string(workload, "spec", "queueName")
    return {
        "code": code,
        "resource": parts.get("resource"),
        "flavor": (parts.get("flavor") or "").rstrip(".") or None,
        "queue": parts.get("queue") or queue,
        "amount": parts.get("amount") or _shortfall(parts),
        "check": parts.get("check"),
        "reason": limit_message(message, 256) or code.replace("_", " "),
    }
