"""Stand-ins for objects that cannot be read, or are too large for the log.

One such object must not stop its cluster. It is not simply left out either, since its node would then look emptier
than it is. Each stand-in has the field `broken`, with the cause.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from pipeline.model.base import MALFORMED, Json, clip
from pipeline.model.names import HOSTNAME, POOL_LABELS, ZONE
from pipeline.model.requests import pod_requests
from pipeline.model.slim_objects import condition_of
from pipeline.model.slim_shape import compact, controller_of, text, text_map, time_of

# Any two such changes fit one record, even if they do not compress.
MAX_CHANGE_BYTES = 400_000
_MOST_SALVAGED = 50  # labels or resources


class TooLarge(ValueError):
    pass


def check_size(change: Any) -> None:
    if (size := len(orjson.dumps(change))) > MAX_CHANGE_BYTES:
        raise TooLarge(f"its labels and scheduling fields take {size} bytes, and the limit is {MAX_CHANGE_BYTES}")


def _salvaged[T](read: Callable[[], T], otherwise: T) -> T:
    with suppress(*MALFORMED):
        return read()
    return otherwise


def shape_stand_in(pod: Json, cause: str) -> Json:
    metadata = pod["metadata"]
    requests = _salvaged(lambda: pod_requests(pod["spec"], pod.get("status") or {}), {"pods": 1})
    owner = _salvaged(lambda: controller_of(metadata), None)
    return compact(
        {
            "namespace": str(metadata.get("namespace") or "default"),
            "owner": owner and {field: clip(value, 253) for field, value in owner.items()},
            "requests": requests if len(requests) <= _MOST_SALVAGED else {"pods": 1},
            "broken": clip(cause),
        }
    )


def _node_stand_in(node: Json) -> Json:
    """It counts towards its pool, offers no room, and stays."""
    labels: dict[str, str] = _salvaged(lambda: text_map(node["metadata"].get("labels")), {})
    first = sorted(labels, key=lambda key: (key not in (HOSTNAME, ZONE, *POOL_LABELS), "pool" not in key, len(key)))
    return {
        "uid": str(node["metadata"].get("uid", "")),
        "created": _salvaged(lambda: time_of(node["metadata"], "creationTimestamp"), 0),
        "labels": {key: labels[key] for key in first[:_MOST_SALVAGED]},
        "taints": [],
        "allocatable": {},
        "ready": _salvaged(lambda: clip(text(condition_of(node, "Ready")["status"]).capitalize()), "Unknown"),
        "ready_changed": 0,
        "cordoned": True,
        "protected": True,
    }


def stand_in(kind: str, obj: Json, cause: str) -> Json:
    """For any kind but pods."""
    fields = _node_stand_in(obj) if kind == "Node" else {}
    if kind == "PersistentVolume":
        fields["local"] = _salvaged(lambda: "nodeAffinity" in obj["spec"], True)
    return fields | {"broken": clip(cause)}
