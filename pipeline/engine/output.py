"""Collects the events of one record and gives them their ids."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, cast

import orjson

from pipeline.model.base import clip
from pipeline.model.events import (
    MOST_EVENT_BYTES,
    MOST_REASON_CHARS,
    SCHEMA_VERSION,
    Envelope,
    Event,
    OrderFields,
    Rejected,
    Relist,
)
from pipeline.model.times import format_time

# Raise this with any change that could make the same log give other events.
ENGINE_VERSION = 4


def split_id(event_id: str) -> tuple[str, str, int, int, int]:
    """Cluster, epoch, sequence, index and engine version."""
    cluster, epoch, seq, index, version = event_id.rsplit("/", 4)
    return cluster, epoch, int(seq), int(index), int(version.removeprefix("e"))


def _cut(value: Any, most: int) -> Any:
    if isinstance(value, str):
        return clip(value, max(most, 512))
    if isinstance(value, list):
        return [_cut(item, most) for item in value[: most // 16]]
    if isinstance(value, dict):
        # Records with a schema have fewer fields than this; only maps such as `requests` lose any.
        return {key: _cut(item, most) for key, item in islice(value.items(), max(most // 16, 32))}
    return value


def within_size[E: Mapping[str, Any]](event: E) -> E:
    """The last guard: a record that Kafka refuses would stop its whole partition."""
    most = MOST_REASON_CHARS
    while len(orjson.dumps(event)) > MOST_EVENT_BYTES and most:
        event = cast(E, {name: _cut(value, most) for name, value in event.items()} | {"truncated": True})
        most //= 2
    return event


class Output:
    def __init__(self, cluster: str, epoch: str, seq: int, ts: int) -> None:
        self.cluster, self.epoch, self.seq, self.ts = cluster, epoch, seq, ts
        self.events: list[Event] = []

    def envelope(self) -> Envelope:
        """For the next event that is emitted."""
        event_id = f"{self.cluster}/{self.epoch}/{self.seq}/{len(self.events)}/e{ENGINE_VERSION}"
        return {"schema": SCHEMA_VERSION, "id": event_id, "cluster": self.cluster, "ts": format_time(self.ts)}

    def order_fields(self, apply: bool, cluster_uid: str | None) -> OrderFields:
        return {"apply": apply, "cluster_uid": cluster_uid, "position": {"epoch": self.epoch, "seq": self.seq}}

    def emit(self, event: Event) -> None:
        self.events.append(within_size(event))

    def reject(self, code: str, reason: str, subject: str = "") -> None:
        event: Rejected = {**self.envelope(), "kind": "rejected", "code": code, "reason": reason, "subject": subject}
        if not subject:
            del event["subject"]
        self.emit(event)

    def ask_for_listing(self, reason: str) -> None:
        event: Relist = {**self.envelope(), "kind": "relist", "epoch": self.epoch, "reason": reason}
        self.emit(event)
