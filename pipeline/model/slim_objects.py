"""Reduces each kind of object, pods apart, to the fields that sizing and diagnosis read."""

from collections.abc import Callable
from typing import Any

from pipeline.model.base import Json
from pipeline.model.names import DRAINING, LEGACY_ZONE, REMOVAL, ZONE
from pipeline.model.quantity import is_extended, parse_resources, to_amounts
from pipeline.model.slim_devices import slim_claim_template, slim_device_claim, slim_device_class, slim_slice
from pipeline.model.slim_gangs import GANG_SLIMMERS
from pipeline.model.slim_queues import QUEUE_SLIMMERS
from pipeline.model.slim_shape import (
    compact,
    expression,
    integer,
    is_protected,
    label_selector,
    node_terms,
    template_shape,
    text,
    text_map,
    time_of,
)

# Kubernetes hands these in-tree volumes to CSI drivers: the field of a volume, its provisioner, and the driver.
_MIGRATED = (
    ("awsElasticBlockStore", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("gcePersistentDisk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("azureDisk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("portworxVolume", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
)


def condition_of(obj: Json, kind: str) -> Json:
    conditions = (obj.get("status") or {}).get("conditions") or ()
    return next((condition for condition in reversed(conditions) if condition.get("type") == kind), {})


def _node(node: Json) -> Json:
    metadata, spec = node["metadata"], node.get("spec") or {}
    ready, status = condition_of(node, "Ready"), node.get("status") or {}
    allocatable, capacity = (to_amounts(parse_resources(status.get(part))) for part in ("allocatable", "capacity"))
    installed = {
        name: count for name, count in capacity.items() if is_extended(name) and count > allocatable.get(name, 0)
    }
    is_marked = any(taint.get("key") == DRAINING for taint in spec.get("taints") or ())
    return compact({"installed": installed, "marked": is_marked}) | {
        "uid": text(metadata.get("uid")),
        "created": time_of(metadata, "creationTimestamp"),
        "labels": {
            key: value for key, value in text_map(metadata.get("labels")).items() if key not in (REMOVAL, DRAINING)
        },
        "taints": [
            {field: text(taint.get(field)) for field in ("key", "value", "effect")}
            for taint in spec.get("taints") or ()
            if taint.get("effect") != "PreferNoSchedule"
        ],
        "allocatable": allocatable,
        "ready": text(ready.get("status", "False")).capitalize(),
        "ready_changed": time_of(ready, "lastTransitionTime"),
        "cordoned": bool(spec.get("unschedulable") or metadata.get("deletionTimestamp")),
        "protected": is_protected(metadata),
    }


def _daemon_set(daemon_set: Json) -> Json:
    namespace = daemon_set["metadata"].get("namespace") or "default"
    return {"shape": template_shape(daemon_set["spec"]["template"], namespace)}


def _replica_set(replica_set: Json) -> Json:
    """Only one that is still making pods is of interest: it tells what is coming."""
    metadata, spec = replica_set["metadata"], replica_set["spec"]
    wanted, made = integer(spec, "replicas", 1) or 0, integer(replica_set.get("status") or {}, "replicas") or 0
    is_stuck = metadata.get("deletionTimestamp") or condition_of(replica_set, "ReplicaFailure").get("status") == "True"
    if wanted <= made or is_stuck:
        return {}
    shape = template_shape(spec["template"], metadata.get("namespace") or "default")
    return {"uid": text(metadata.get("uid")), "replicas": wanted, "shape": shape}


def _budget(budget: Json) -> Json:
    """Until its controller has seen the newest version, the API server allows no eviction."""
    status = budget.get("status") or {}
    generation = integer(budget["metadata"], "generation", 0) or 0
    is_current = (integer(status, "observedGeneration", generation) or 0) >= generation
    allowed = max(0, integer(status, "disruptionsAllowed") or 0) if is_current else 0
    return {"selector": label_selector((budget.get("spec") or {}).get("selector")), "allowed": allowed}


def _storage(resources: Json | None) -> int:
    return to_amounts(parse_resources(resources)).get("storage", 0)


def _class_of(obj: Json) -> str:
    annotations = obj["metadata"].get("annotations") or {}
    return text(annotations.get("volume.beta.kubernetes.io/storage-class") or obj["spec"].get("storageClassName"))


def _claim(claim: Json) -> Json:
    spec = claim["spec"]
    annotations = claim["metadata"].get("annotations") or {}
    return {
        "volume": text(spec.get("volumeName")),
        "storage_class": _class_of(claim),
        "deleting": bool(claim["metadata"].get("deletionTimestamp")),
        "size": _storage((spec.get("resources") or {}).get("requests")),
        "modes": sorted(map(text, spec.get("accessModes") or ())),
        "selected_node": text(annotations.get("volume.kubernetes.io/selected-node")),
    }


def _volume(volume: Json) -> Json:
    spec = volume["spec"]
    terms = node_terms((spec.get("nodeAffinity") or {}).get("required"))
    labels = volume["metadata"].get("labels") or {}
    if terms is None and (zones := labels.get(ZONE) or labels.get(LEGACY_ZONE)):
        terms = [[expression(key, "In", zones.split("__"))] for key in (ZONE, LEGACY_ZONE)]
    claim = spec.get("claimRef") or {}
    driver = next((driver for field, _, driver in _MIGRATED if field in spec), (spec.get("csi") or {}).get("driver"))
    return compact({"driver": text(driver)}) | {
        "terms": terms,
        "storage_class": _class_of(volume),
        "size": _storage(spec.get("capacity")),
        "modes": sorted(map(text, spec.get("accessModes") or ())),
        "local": "local" in spec or "hostPath" in spec,
        "claim": f"{text(claim.get('namespace'))}/{text(claim.get('name'))}" if claim else "",
        "phase": text((volume.get("status") or {}).get("phase")),
    }


def _storage_class(storage_class: Json) -> Json:
    terms = [
        [expression(entry["key"], "In", entry["values"]) for entry in term.get("matchLabelExpressions") or ()]
        for term in storage_class.get("allowedTopologies") or ()
    ]
    provisioner = text(storage_class.get("provisioner"))
    return {
        "driver": next((driver for _, in_tree, driver in _MIGRATED if in_tree == provisioner), provisioner),
        "waits": storage_class.get("volumeBindingMode") == "WaitForFirstConsumer",
        "terms": terms or None,
        "static": provisioner == "kubernetes.io/no-provisioner",
    }


def _csi_node(csi_node: Json) -> Json:
    drivers = (csi_node.get("spec") or {}).get("drivers") or ()
    limits = {text(driver["name"]): integer(driver.get("allocatable") or {}, "count") for driver in drivers}
    return {"limits": {name: max(0, limit) for name, limit in limits.items() if limit is not None}}


SLIMMERS: dict[str, Callable[[Json], dict[str, Any]]] = {
    "Node": _node,
    "DaemonSet": _daemon_set,
    "ReplicaSet": _replica_set,
    "PodDisruptionBudget": _budget,
    "Namespace": lambda namespace: {"labels": text_map(namespace["metadata"].get("labels"))},
    "PersistentVolumeClaim": _claim,
    "PersistentVolume": _volume,
    "StorageClass": _storage_class,
    "CSINode": _csi_node,
    "DeviceClass": slim_device_class,
    "ResourceSlice": slim_slice,
    "ResourceClaim": slim_device_claim,
    "ResourceClaimTemplate": slim_claim_template,
    **QUEUE_SLIMMERS,
    **GANG_SLIMMERS,
}
