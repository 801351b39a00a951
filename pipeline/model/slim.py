"""Turns one cluster's API objects into the slim changes of its log."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b, sha256
from typing import Any

import orjson

from pipeline.model.base import MALFORMED, Json, describe_malformed
from pipeline.model.names import (
    DRA_KINDS,
    DRA_VERSIONS,
    KUEUE_KINDS,
    KUEUE_VERSIONS,
    POD_GROUP_VERSIONS,
    REQUEST_VERSIONS,
)
from pipeline.model.records import check_change
from pipeline.model.requests import container_statuses, resize_is_infeasible
from pipeline.model.set_aside import TooLarge, check_size, shape_stand_in, stand_in
from pipeline.model.slim_objects import SLIMMERS, condition_of
from pipeline.model.slim_shape import (
    MAX_MESSAGE_CHARS,
    SHAPE_ANNOTATIONS,
    claim_names,
    compact,
    device_claims,
    named_node,
    scratch_space,
    slim_shape,
    text,
    time_of,
)

_NAMESPACED = {
    "Pod",
    "DaemonSet",
    "PersistentVolumeClaim",
    "Workload",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "PodDisruptionBudget",
    "ReplicaSet",
    "LocalQueue",
    "ProvisioningRequest",
    "PodTemplate",
    "PodGroup",
}
_API_VERSIONS = {
    "DaemonSet": ("apps/v1",),
    "ReplicaSet": ("apps/v1",),
    "PodDisruptionBudget": ("policy/v1",),
    "StorageClass": ("storage.k8s.io/v1",),
    "CSINode": ("storage.k8s.io/v1",),
    **dict.fromkeys(DRA_KINDS, DRA_VERSIONS),
    **dict.fromkeys(KUEUE_KINDS, KUEUE_VERSIONS),
    "ProvisioningRequest": REQUEST_VERSIONS,
    "PodGroup": POD_GROUP_VERSIONS,
}
_SHAPE_FIELDS = (
    "affinity", "nodeSelector", "tolerations", "topologySpreadConstraints", "priority", "preemptionPolicy",
    "hostNetwork", "overhead", "resources", "schedulerName", "schedulingGroup", "workloadRef",
)  # fmt: skip
_MAX_CACHED_SHAPES = 50_000
_MOST_GATES = 100


def _letters(word: str) -> str:
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", word))).lower()


# Other kinds are skipped, but to skip a mistyped pod would give a wrong plan.
_SPELLINGS = {_letters(kind) + ending: kind for kind in ("Pod", *SLIMMERS) for ending in ("", "s")}


def digest(value: Any) -> str:
    return blake2b(orjson.dumps(value, option=orjson.OPT_SORT_KEYS), digest_size=8).hexdigest()


def is_used(obj: Json) -> bool:
    """Other API groups reuse these kind names, so the group counts too."""
    kind = obj["kind"]
    if kind != "Pod" and kind not in SLIMMERS and (meant := _SPELLINGS.get(_letters(kind))):
        raise ValueError(f"the kind {kind!r} does not exist; did you mean {meant}?")
    versions = _API_VERSIONS.get(kind, ("v1",))
    return (kind == "Pod" or kind in SLIMMERS) and obj.get("apiVersion", versions[0]) in versions


def key_of(kind: str, metadata: Json) -> str:
    if not (name := text(metadata["name"])):
        raise ValueError("its name is empty")
    return f"{metadata.get('namespace') or 'default'}/{name}" if kind in _NAMESPACED else name


def is_urgent(change: Json) -> bool:
    """News that should reach a sizing round at once: the scheduler has refused a pod."""
    return "message" in change


def _shape_inputs(metadata: Json, spec: Json, status: Json) -> bytes:
    """Everything that `slim_shape` reads, in a form far cheaper to make than the shape."""
    annotations = metadata.get("annotations")
    containers = [*spec["containers"], None, *(spec.get("initContainers") or ())]
    return orjson.dumps(
        (
            metadata.get("namespace"),
            metadata.get("labels"),
            metadata.get("ownerReferences"),
            annotations and list(map(annotations.get, SHAPE_ANNOTATIONS)),
            list(map(spec.get, _SHAPE_FIELDS)),
            claim_names(metadata, spec),
            device_claims(spec, status),
            scratch_space(spec),
            [c and (c.get("name"), c.get("resources"), c.get("ports"), c.get("restartPolicy")) for c in containers],
            [(s.get("name"), s.get("resources"), s.get("allocatedResources")) for s in container_statuses(status)],
            resize_is_infeasible(status),
        ),
        option=orjson.OPT_NON_STR_KEYS,
    )


def is_ready(pod: Json) -> bool:
    """For a bound pod. One that was typed by hand may have a phase and no conditions, or no status at all."""
    if ready := condition_of(pod, "Ready"):
        return ready.get("status") in ("True", True)
    return (pod.get("status") or {}).get("phase") != "Pending"


def _waiting_fields(pod: Json) -> Json:
    fields = compact(
        {
            "created": time_of(pod["metadata"], "creationTimestamp"),
            "gates": [text(gate["name"]) for gate in (pod["spec"].get("schedulingGates") or ())[:_MOST_GATES]],
            "nominated": text((pod.get("status") or {}).get("nominatedNodeName")),
        }
    )
    with suppress(*MALFORMED):  # The shape says what is wrong with it.
        fields |= compact({"for_node": named_node(pod["spec"])[:253]})
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable" and scheduled.get("status") in ("False", False):
        fields["message"] = text(scheduled.get("message"))[:MAX_MESSAGE_CHARS]
    return fields


class Slimmer:
    """Drops updates that change nothing slim, and sends each pod shape once, while pods have it."""

    def __init__(self, is_live: bool = False) -> None:
        """Too large an object is set aside. So is an unreadable one if it `is_live`; in a file it is an error."""
        self._tolerated: tuple[type[Exception], ...] = MALFORMED if is_live else (TooLarge,)
        self._is_live = is_live
        self._sent: dict[str, dict[str, Json]] = {kind: {} for kind in ("Pod", *SLIMMERS)}
        self._shape_ids: dict[bytes, str] = {}
        self._shape_users: dict[str, int] = {}

    def put(self, kind: str, obj: Json) -> list[Json]:
        """Raises one of `MALFORMED`, and changes nothing, if the object is an error."""
        key = key_of(kind, obj["metadata"])
        changes: list[Json] = []
        change = self._pod(key, obj, changes) if kind == "Pod" else self._other(kind, key, obj)
        if kind == "ReplicaSet" and "replicas" not in change:
            return self.forget(kind, key)  # It has all of its pods, and so nothing to tell.
        sent = self._sent[kind]
        before = sent.get(key)
        if change == before:
            return changes
        sent[key] = change
        changes.append(change)
        if kind == "Pod":
            self._shape_users[change["shape"]] += 1
            if before:
                self._release(before["shape"], changes)
        return changes

    def keys(self, kind: str) -> Iterable[str]:
        return self._sent[kind].keys()

    def delete(self, kind: str, obj: Json) -> list[Json]:
        return self.forget(kind, key_of(kind, obj["metadata"]))

    def forget(self, kind: str, key: str) -> list[Json]:
        before = self._sent[kind].pop(key, None)
        if before is None:
            return []
        changes = [{"kind": kind, "key": key, "gone": True}]
        if kind == "Pod":
            self._release(before["shape"], changes)
        return changes

    def _checked(self, change: Json) -> Json:
        check_size(change)
        if self._is_live:
            # The engine would refuse the whole record for it, after every new listing.
            check_change(change)
        return change

    def _other(self, kind: str, key: str, obj: Json) -> Json:
        named = {"kind": kind, "key": key}
        try:
            change = named | SLIMMERS[kind](obj)
            return change if change == self._sent[kind].get(key) else self._checked(change)
        except self._tolerated as error:
            return named | stand_in(kind, obj, describe_malformed(error))

    def _pod(self, key: str, pod: Json, changes: list[Json]) -> Json:
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
        change: Json = {"kind": "Pod", "key": key, "uid": str(metadata.get("uid", ""))}
        if node := spec.get("nodeName"):
            change["node"] = str(node)
        if status.get("phase") in ("Succeeded", "Failed"):
            change["state"] = "finished"
        elif metadata.get("deletionTimestamp"):
            change["state"] = "deleting"
        try:
            if not node and "state" not in change:
                change |= _waiting_fields(pod)
            elif "state" not in change and not is_ready(pod):
                change["unready"] = True
            change["shape"] = self._shape_of(pod, changes)
        except self._tolerated as error:
            change["shape"] = self._send_shape(shape_stand_in(pod, describe_malformed(error)), changes)
        return change

    def _shape_of(self, pod: Json, changes: list[Json]) -> str:
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
        inputs = sha256(_shape_inputs(metadata, spec, status)).digest()
        shape_id = self._shape_ids.get(inputs, "")
        if shape_id not in self._shape_users:
            try:
                shape = slim_shape(metadata, spec, status)
            except MALFORMED as error:
                if spec.get("nodeName"):
                    raise
                shape = shape_stand_in(pod, describe_malformed(error))
            shape_id = self._send_shape(shape, changes)
            if len(self._shape_ids) >= _MAX_CACHED_SHAPES:
                self._shape_ids.clear()
            self._shape_ids[inputs] = shape_id
        return shape_id

    def _send_shape(self, shape: Json, changes: list[Json]) -> str:
        shape_id = digest(shape)
        if shape_id not in self._shape_users:
            changes.append(self._checked({"kind": "Shape", "key": shape_id, **shape}))
            self._shape_users[shape_id] = 0
        return shape_id

    def _release(self, shape_id: str, changes: list[Json]) -> None:
        self._shape_users[shape_id] -= 1
        if not self._shape_users[shape_id]:
            del self._shape_users[shape_id]
            changes.append({"kind": "Shape", "key": shape_id, "gone": True})
