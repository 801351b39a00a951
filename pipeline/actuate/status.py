"""Writes into the status of objects that other controllers write to as well."""

from urllib.parse import quote

from pipeline.actuate.provider import Refused
from pipeline.model.base import Json
from pipeline.model.times import SECOND, format_time
from pipeline.telemetry import now_ms
from pipeline.watch.api import Api
from pipeline.watch.kinds import collection_of

MOST_MESSAGE_CHARS = 2000


def now() -> str:
    return format_time(now_ms() // SECOND * SECOND)


def fetch(api: Api, kind: str, subject: str, uid: str) -> tuple[str, Json]:
    """Its path, and the object. Raises `Refused` if it is gone."""
    _, namespace, name = (quote(part, safe="") for part in subject.split("/", 2))
    root, _, plural = (collection_of(api, kind) or "").rpartition("/")
    path = f"{root}/namespaces/{namespace}/{plural}/{name}"
    obj = api.find(path) if root else None
    if obj is None or obj["metadata"]["uid"] != uid:
        raise Refused(f"the {kind} is gone")
    return path, obj


def with_condition(conditions: list[Json] | None, kind: str, is_true: bool, reason: str, message: str) -> list[Json]:
    before = next((own for own in conditions or () if own["type"] == kind and own["status"] == str(is_true)), {})
    condition = {
        "type": kind,
        "status": str(is_true),
        "reason": reason,
        "message": message[:MOST_MESSAGE_CHARS],
        "lastTransitionTime": before.get("lastTransitionTime") or now(),
    }
    return [*(own for own in conditions or () if own["type"] != kind), condition]


def set_status(api: Api, path: str, obj: Json, status: Json) -> None:
    """A merge patch replaces whole lists, so it must fail if anyone has changed the object since it was read."""
    unchanged = {"resourceVersion": obj["metadata"]["resourceVersion"]}
    api.call("PATCH", f"{path}/status", {"metadata": unchanged, "status": status})
