"""An API server's store, in memory: just enough of it for the watcher, the actuator and the simulation."""

import re
import threading
import uuid
from collections import deque
from typing import Any

import orjson

from pipeline.model.base import Json
from pipeline.sim.cloud import timestamp
from pipeline.watch.api import Api, ApiError

_PATH = re.compile(r"(/api/v1|/apis/[^/]+/[^/]+)(?:/namespaces/([^/]+)(?=/))?(?:/([^/]+)(?:/([^/]+)(?:/(\w+))?)?)?")
_CUSTOM_KINDS = {
    "/apis/cluster.x-k8s.io/v1beta2": ("Cluster", "MachineDeployment", "MachineSet", "Machine"),
    "/apis/kueue.x-k8s.io/v1beta2": ("Workload", "ResourceFlavor", "AdmissionCheck"),
}
_KEPT_EVENTS = 5000


def merge_patch(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: merge_patch(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _is_selected(obj: Json, params: dict[str, object]) -> bool:
    label, field = params.get("labelSelector"), str(params.get("fieldSelector", ""))
    if field.startswith("spec.nodeName=") and obj["spec"].get("nodeName", "") != field.partition("=")[2]:
        return False
    return not label or label in obj["metadata"].get("labels", {})


class Store(Api):
    """Stored objects are never changed in place, so they can be handed out without copying."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.version = 0
        self._objects: dict[str, dict[tuple[str, str], Json]] = {}
        self._events: deque[tuple[int, str, bytes]] = deque(maxlen=_KEPT_EVENTS)
        self.call(
            "POST", "/api/v1/namespaces", {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system"}}
        )

    def call(self, method: str, path: str, body: Json | None = None, **params: object) -> Json:
        match = _PATH.fullmatch(path)
        if not match or not (match[3] or match[1] in _CUSTOM_KINDS):
            raise ApiError(f"{path} not found", 404)
        root, namespace, plural, name, subresource = match.groups("")
        if not plural:
            return {
                "resources": [
                    {"kind": kind, "name": f"{kind.lower()}s", "namespaced": True} for kind in _CUSTOM_KINDS[root]
                ]
            }
        with self.changed:
            objects = self._objects.setdefault(plural, {})
            if method == "POST" and body and subresource != "eviction":
                name = body["metadata"].get("name") or uuid.uuid4().hex
                if (namespace, name) in objects and plural == "leases":
                    raise ApiError(f"{plural} {name} already exists", 409)
                metadata = {
                    "name": name,
                    "namespace": namespace or None,
                    "uid": str(uuid.uuid4()),
                    "creationTimestamp": timestamp(),
                }
                return (
                    body
                    if plural == "events"
                    else self._write(plural, (namespace, name), "ADDED", merge_patch(body, {"metadata": metadata}))
                )
            if not name:
                items = [
                    obj for (own, _), obj in objects.items() if namespace in ("", own) and _is_selected(obj, params)
                ]
                return {"metadata": {"resourceVersion": str(self.version)}, "items": items}
            if (obj := objects.get((namespace, name))) is None:
                raise ApiError(f"{plural} {name} not found", 404)
            if method == "PATCH" and body:
                if body.get("metadata", {}).get("resourceVersion") not in (None, obj["metadata"]["resourceVersion"]):
                    raise ApiError("the object has been modified", 409)
                was_held, obj = obj["metadata"].get("finalizers"), merge_patch(obj, body)
                is_let_go = (
                    was_held and "deletionTimestamp" in obj["metadata"] and not obj["metadata"].get("finalizers")
                )
                obj = self._write(plural, (namespace, name), "DELETED" if is_let_go else "MODIFIED", obj)
            elif method in ("DELETE", "POST") and obj["metadata"].get("finalizers"):
                deleting = merge_patch({"metadata": {"deletionTimestamp": timestamp()}}, obj)
                obj = self._write(plural, (namespace, name), "MODIFIED", deleting)
            elif method in ("DELETE", "POST"):
                obj = self._write(plural, (namespace, name), "DELETED", obj)
            return {"metadata": obj["metadata"], "spec": obj["spec"]} if subresource == "scale" else obj

    def _write(self, plural: str, key: tuple[str, str], change: str, obj: Json) -> Json:
        self.version += 1
        obj = obj | {"metadata": obj["metadata"] | {"resourceVersion": str(self.version)}}
        if change == "DELETED":
            del self._objects[plural][key]
        else:
            self._objects[plural][key] = obj
        self._events.append(
            (self.version, plural, orjson.dumps({"type": change, "object": obj}, option=orjson.OPT_APPEND_NEWLINE))
        )
        self.changed.notify_all()
        return obj

    def lines_after(self, plural: str, version: int, wait_seconds: float) -> tuple[list[bytes], int]:
        """Watch lines, and the version that they reach."""
        with self.changed:
            self.changed.wait_for(lambda: self.version > version, wait_seconds)
            behind = self.version - version
            if not 0 <= behind <= len(self._events):
                raise ApiError("too old resource version", 410)
            recent = (self._events[-back] for back in range(behind, 0, -1))
            return [line for _, own, line in recent if own == plural], self.version
