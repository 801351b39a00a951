"""Reduces the objects that describe a gang: Kueue's Workloads, ProvisioningRequests and native pod groups."""

from collections.abc import Callable

import orjson

from pipeline.model.base import MALFORMED, Json
from pipeline.model.names import KUEUE_GATED_BY, KUEUE_ONLY_FLAVOR, KUEUE_REPLACES, KUEUE_SLICE
from pipeline.model.slim_shape import (
    MAX_MESSAGE_CHARS,
    compact,
    controller_of,
    integer,
    template_shape,
    text,
    text_map,
    time_of,
)

_MAX_TEMPLATE_BYTES = 200_000
_ANNOTATIONS = (KUEUE_GATED_BY, KUEUE_REPLACES, KUEUE_SLICE, KUEUE_ONLY_FLAVOR)


def _pick(holder: Json | None, *fields: str) -> Json:
    return {field: holder[field] for field in fields if holder and field in holder}


def _template(holder: Json, namespace: str) -> Json | None:
    """None if it is unusable, so that its gang is still followed and answered."""
    try:
        shape = template_shape(holder["template"], namespace)
    except MALFORMED:
        return None  # Kueue stores templates that the API server would refuse as pods.
    return shape if len(orjson.dumps(shape)) <= _MAX_TEMPLATE_BYTES else None


def _pod_set(pod_set: Json, namespace: str) -> Json:
    domain = text((pod_set.get("topologyRequest") or {}).get("required"))
    return compact({"domain": domain, "min_count": integer(pod_set, "minCount")}) | {
        "name": text(pod_set.get("name") or "main"),
        "count": integer(pod_set, "count", 1),
        "shape": _template(pod_set, namespace),
    }


def _with_short_messages(entries: list[Json] | None, *fields: str) -> list[Json]:
    return [
        _pick(entry, *fields) | {"message": text(entry.get("message"))[:MAX_MESSAGE_CHARS]} for entry in entries or ()
    ]


def _workload(workload: Json) -> Json:
    """`object` keeps Kueue's own field names, so one summary serves the log and `classify`."""
    metadata, spec, status = workload["metadata"], workload.get("spec") or {}, workload.get("status") or {}
    admission = status.get("admission") or {}
    owners = metadata.get("ownerReferences") or ()
    assignments = [
        _pick(own, "name", "count", "flavors", "resourceUsage", "delayedTopologyRequest")
        for own in admission.get("podSetAssignments") or ()
    ]
    checks = ("name", "state", "lastTransitionTime", "requeueAfterSeconds", "retryCount")
    conditions = ("type", "status", "reason", "observedGeneration", "lastTransitionTime")
    return {
        "uid": text(metadata.get("uid")),
        "created": time_of(metadata, "creationTimestamp"),
        "owner": controller_of(metadata),
        "pod_sets": [
            _pod_set(pod_set, metadata.get("namespace") or "default") for pod_set in spec.get("podSets") or ()
        ],
        "object": _pick(workload, "apiVersion", "kind")
        | {
            "metadata": _pick(metadata, "generation")
            | {
                "ownerReferences": [
                    _pick(owner, "apiVersion", "kind", "name", "uid", "controller") for owner in owners
                ],
                "annotations": _pick(metadata.get("annotations"), *_ANNOTATIONS),
            },
            "spec": _pick(spec, "active", "queueName", "priority", "preemptionGates"),
            "status": _pick(status, "requeueState", "preemptionGates")
            | compact(
                {
                    "conditions": _with_short_messages(status.get("conditions"), *conditions),
                    "admissionChecks": _with_short_messages(status.get("admissionChecks"), *checks),
                    "admission": admission and _pick(admission, "clusterQueue") | {"podSetAssignments": assignments},
                }
            ),
        },
    }


def _provisioning_request(request: Json) -> Json:
    metadata, spec = request["metadata"], request.get("spec") or {}
    conditions = (request.get("status") or {}).get("conditions") or ()
    return {
        "uid": text(metadata.get("uid")),
        "created": time_of(metadata, "creationTimestamp"),
        "owner": controller_of(metadata),
        "request_class": text(spec.get("provisioningClassName")),
        "parameters": text_map(_pick(spec.get("parameters"), "ValidUntilSeconds", "noRetry")),
        "templates": [
            {"name": text(own["podTemplateRef"]["name"]), "count": integer(own, "count", 1)}
            for own in spec.get("podSets") or ()
        ],
        "true_since": {
            text(own["type"]): time_of(own, "lastTransitionTime")
            for own in conditions
            if text(own.get("status")).capitalize() == "True"
        },
    }


def _pod_template(template: Json) -> Json:
    return {"shape": _template(template, template["metadata"].get("namespace") or "default")}


def _pod_group(group: Json) -> Json:
    """A group whose policy is `basic` needs no pod to wait for another."""
    policy = (group.get("spec") or {}).get("schedulingPolicy") or {}
    return {"min_count": integer(policy.get("gang") or {}, "minCount", 0)}


GANG_SLIMMERS: dict[str, Callable[[Json], Json]] = {
    "Workload": _workload,
    "ProvisioningRequest": _provisioning_request,
    "PodTemplate": _pod_template,
    "PodGroup": _pod_group,
}
