"""The topics, their settings, each role's rights on them, and where a cluster lives."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

import orjson
from kafka import KafkaAdminClient, errors
from kafka.partitioner import murmur2

from pipeline.engine.trust import Hub
from pipeline.model.base import Json
from pipeline.model.times import DAY, HOUR, MINUTE
from pipeline.transport.access import Access
from pipeline.transport.clients import KafkaFault, kafka_errors

log = logging.getLogger(__name__)

DEFAULT_PARTITIONS = 12
GROUP = "agents"
EVENT_TOPICS = ("decisions", "diagnoses", "usage", "actuations", "rejected")
TABLE_TOPICS = ("clusters", "contents")


class Topic(NamedTuple):
    by_cluster: bool
    settings: dict[str, object]  # those that managed services accept too
    tuning: Mapping[str, object] = {}  # used where the broker allows it


_EVENTS = Topic(True, {"cleanup.policy": "delete", "retention.ms": 30 * DAY})
# Small segments, or compaction would never run and a reader would pass through every old value.
_COMPACTED: dict[str, object] = {
    "cleanup.policy": "compact",
    "delete.retention.ms": 60 * MINUTE,
    "max.compaction.lag.ms": 6 * HOUR,
}
_SMALL_SEGMENTS = {"segment.bytes": 2**20, "segment.ms": 10 * MINUTE, "min.cleanable.dirty.ratio": 0.1}
TOPICS = {
    "changes": Topic(True, {"cleanup.policy": "delete", "retention.ms": 3 * DAY}),
    **dict.fromkeys(EVENT_TOPICS, _EVENTS),
    "checkpoints": Topic(True, _COMPACTED, _SMALL_SEGMENTS | {"segment.bytes": 16 * 2**20}),
    **dict.fromkeys(TABLE_TOPICS, Topic(True, _COMPACTED, _SMALL_SEGMENTS)),
    "control": Topic(False, {"cleanup.policy": "compact"}, {"segment.ms": DAY}),
    "audit-heads": Topic(False, {"cleanup.policy": "delete", "retention.ms": -1}),
}

# Topics that each role reads and writes.
RIGHTS = {
    "watch": (("control",), ("changes",)),
    "agents": (
        ("changes", "checkpoints", "clusters", "control"),
        ("changes", "checkpoints", "control", "decisions", "diagnoses", "usage", "rejected", *TABLE_TOPICS),
    ),
    "actuate": (("control", "decisions", "actuations"), ("changes", "actuations")),
    "audit": (("control", "changes", "checkpoints", *EVENT_TOPICS, *TABLE_TOPICS), ("audit-heads",)),
    "operator": (("control",), ("control", "changes")),
}


@lru_cache(maxsize=2**14)
def partition_of(cluster: str, partitions: int) -> int:
    """As Kafka's own clients place the key, for the partition count that the log was created with."""
    return int(murmur2(cluster.encode()) & 0x7FFFFFFF) % partitions


def topic_specs(access: Access, partitions: int, brokers: int) -> dict[str, Json]:
    copies = min(3, brokers)
    return {
        access.topic(name): {
            "num_partitions": partitions if topic.by_cluster else 1,
            "replication_factor": copies,
            "configs": {
                key: str(value) for key, value in (topic.settings | {"min.insync.replicas": max(1, copies - 1)}).items()
            },
        }
        for name, topic in TOPICS.items()
    }


def _create(admin: KafkaAdminClient, access: Access, name: str, spec: Json) -> None:
    """Asks for less each time that the broker refuses a setting, but always for the topic's cleanup and retention."""
    topic = TOPICS[name.removeprefix(access.prefix)]
    tuned = spec["configs"] | {key: str(value) for key, value in topic.tuning.items()}
    needed = {key: value for key, value in spec["configs"].items() if key in ("cleanup.policy", "retention.ms")}
    for configs in (tuned, spec["configs"], needed):
        (answer,) = admin.create_topics({name: spec | {"configs": configs}}, raise_errors=False)["topics"]
        error = errors.for_code(answer["error_code"])
        if error in (errors.NoError, errors.TopicAlreadyExistsError):  # Another role may be creating them too.
            return
        if issubclass(error, errors.AuthorizationError):
            raise error(f"it may not create {name}")
        said = answer.get("error_message") or error.description
        if error not in (errors.InvalidConfigurationError, errors.PolicyViolationError, errors.InvalidRequestError):
            break
        log.debug("%s: %s", name, said)
    raise KafkaFault(f"Kafka at {access.servers} refused to create {name}: {said}")


def ensure_topics(access: Access, role: str, partitions: int = DEFAULT_PARTITIONS) -> int:
    """Creates the topics unless the role's own exist. Returns the log's present partition count."""
    needed = {access.topic(name) for names in RIGHTS[role] for name in names}
    counted = access.topic("changes")
    with kafka_errors(access):
        admin = KafkaAdminClient(**access.client_settings())
        try:
            existing = set(admin.list_topics())
            if not needed <= existing:
                if counted in existing:
                    partitions = len(admin.describe_topics([counted])[0]["partitions"])
                for name, spec in topic_specs(access, partitions, len(admin.describe_cluster()["brokers"])).items():
                    if name not in existing:
                        _create(admin, access, name, spec)
                admin.wait_for_topics(sorted(needed), timeout_ms=30_000)
            return len(admin.describe_topics([counted])[0]["partitions"])
        finally:
            admin.close()


def partition_count(access: Access, topic: str) -> int:
    with kafka_errors(access), closing(KafkaAdminClient(**access.client_settings())) as admin:
        if access.topic(topic) not in admin.list_topics():
            raise KafkaFault(f"the topic {access.topic(topic)} is missing, or hidden by ACLs")
        return len(admin.describe_topics([access.topic(topic)])[0]["partitions"])


def layout_record(partitions: int) -> bytes:
    return orjson.dumps({"schema": 1, "kind": "layout", "partitions": partitions})


def acls(access: Access) -> list[Json]:
    """Read and Write each imply Describe."""
    entries = [
        {"role": role, "operation": operation, "resource": "topic", "name": access.topic(name)}
        for role, rights in RIGHTS.items()
        for operation, names in zip(("Read", "Write"), rights, strict=True)
        for name in names
    ]
    return [*entries, {"role": "agents", "operation": "Read", "resource": "group", "name": access.topic(GROUP)}]


def hub_of(partition: int, partitions: int, has_permit: Callable[[str], bool]) -> Hub:
    return Hub(partition, lambda cluster: partition_of(cluster, partitions) == partition, has_permit)
