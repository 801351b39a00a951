"""JSON Schemas for every topic, generated from the event types."""

from typing import Any, Literal, NotRequired, TypedDict

from pydantic import TypeAdapter

from pipeline.model.base import Json
from pipeline.model.events import EVENT_TYPES, SCHEMA_VERSION, TOPIC_OF
from pipeline.model.records import Record
from pipeline.model.summary import Contents, Summary


class Pause(TypedDict):
    schema: int
    kind: Literal["pause"]
    cluster: str
    pool: str
    paused: bool
    ts: int
    until: int | None
    by: str


class Layout(TypedDict):
    schema: int
    kind: Literal["layout"]
    partitions: int


class Roster(TypedDict):
    schema: int
    kind: Literal["roster"]
    cluster: str
    pools: list[str]


class Permit(TypedDict):
    schema: int
    kind: Literal["permit"]
    permit: str


class Head(TypedDict):
    schema: int
    kind: Literal["head"]
    file: int
    n: int
    hash: str
    sink: NotRequired[str]


def topic_schemas() -> dict[str, Json]:
    types: dict[str, Any] = {
        "changes": Record,
        "control": Pause | Layout | Roster | Permit,
        "audit-heads": Head,
        "clusters": Summary,
        "contents": Contents,
    }
    for kind, topic in TOPIC_OF.items():
        types[topic] = types[topic] | EVENT_TYPES[kind] if topic in types else EVENT_TYPES[kind]
    return {
        topic: {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "$id": f"urn:fleetscale:{topic}:v{SCHEMA_VERSION}",
        }
        | TypeAdapter(own).json_schema()
        for topic, own in sorted(types.items())
    }
