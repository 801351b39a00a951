"""The output events. Their JSON Schemas and Parquet columns are generated from these types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeIs

import orjson

SCHEMA_VERSION = 1
MOST_REASON_CHARS = 4000
MOST_EVENT_BYTES = 256 * 1024

Time = Annotated[str, "date-time"]
Action = Literal["scale_up", "scale_down", "hold", "none"]
CheckState = Literal["Ready", "Retry", "Rejected"]
GangState = Literal["waiting", "requeue", "evict", "provisioned", "failed", "booking_expired"]
NodeChange = Literal["registered", "ready", "down", "drained", "gone"]
Ending = Literal["bound", "admitted", "finished", "deleted", "retired"]
Mode = Literal["live", "dry_run", "paused", "external"]
VerdictName = Literal[
    "gated", "not_tried", "expendable", "waiting_for_preemption", "unknown", "fits_existing", "waiting_for_node",
    "needs_node", "limited", "external", "unfixable",
]  # fmt: skip

Reason = TypedDict(
    "Reason",
    {
        "class": str,
        "node_count": int | None,
        "resource": str | None,
        "taint_key": str | None,
        "taint_value": str | None,
        "raw": str,
    },
)


class Cause(TypedDict):
    """Why a Workload waits."""

    code: str
    resource: str | None
    flavor: str | None
    queue: str | None
    amount: str | None
    check: str | None
    reason: str


class Hold(TypedDict):
    """The guard or limit that keeps a pool from growing, and the pods that wait on it."""

    code: str
    reason: str
    pods: int
    owners: list[str]


class GroupEntry(TypedDict):
    """Pods that the scheduler cannot tell apart."""

    owner: str
    verdict: VerdictName
    count: int
    requests: dict[str, int]
    pods: list[str]


class Kept(TypedDict):
    """Why an empty node stays."""

    node: str
    code: str
    reason: str


class PoolEntry(TypedDict):
    pool: str
    action: Action
    current: int
    wanted: int
    target: int
    ready: int
    upcoming: int
    remove: list[str]
    idle: list[str]
    kept: NotRequired[list[Kept]]
    hold: Hold | None
    code: str
    reason: str
    mode: Mode


class Envelope(TypedDict):
    schema: int
    id: str
    cluster: str
    ts: Time
    truncated: NotRequired[bool]  # texts and lists were cut, to keep it within its size


class Position(TypedDict):
    """Where in the cluster's log an event came from."""

    epoch: str
    seq: int


class OrderFields(TypedDict):
    """Fields of events that an actuator may act on."""

    apply: bool
    cluster_uid: str | None
    position: Position


class Decision(Envelope, PoolEntry, OrderFields):
    kind: Literal["decision"]
    provider_size: int
    withdraw: int
    groups: list[GroupEntry]
    config: str


class Diagnosis(Envelope):
    kind: Literal["diagnosis"]
    subject: str
    namespace: str
    uid: str
    owner: str | None
    source: Literal["scheduler", "kueue"]
    pending: bool
    since: Time | None
    waited_seconds: float | None
    ended: Ending | None
    code: str | None
    reason: str | None
    verdict: VerdictName | None
    pool: str | None
    total_nodes: int | None
    reasons: list[Reason]
    queue: str | None
    cause: Cause | None
    workload: dict[str, Any] | None
    requests: NotRequired[dict[str, int]]  # a pod's, or all of a Workload's
    labels: NotRequired[dict[str, str]]  # its `team_labels`


ActuationAction = Literal["scale_up", "scale_down", "withdraw", "admission", "gang", "mark", "evict"]
Outcome = Literal["applied", "skipped", "failed"]


class Actuation(Envelope):
    kind: Literal["actuation"]
    decision: str
    pool: str | None
    action: ActuationAction
    outcome: Outcome
    code: str
    reason: str
    before: int | None
    after: int | None
    removed: list[str]
    lost: int | None
    kept: NotRequired[list[Kept]]
    evicted: NotRequired[list[str]]


class Admission(Envelope, OrderFields):
    kind: Literal["admission"]
    subject: str
    uid: str
    check: str
    reserved_at: str | None
    state: CheckState
    retry_after_seconds: int | None
    code: str
    reason: str


class GangNews(Envelope, OrderFields):
    """All else that a gang is told: why it waits, that it may queue again, or the answer to its ProvisioningRequest."""

    kind: Literal["gang"]
    subject: str
    uid: str
    check: str | None  # None if the subject is a request
    reserved_at: str | None
    state: GangState
    code: str
    reason: str


class Eviction(TypedDict):
    pod: str
    uid: str
    node: str
    room_on: str  # a node that has room for it; the scheduler may choose another


class Drain(Envelope, OrderFields):
    """A step of a consolidation."""

    kind: Literal["drain"]
    action: Literal["mark", "evict"]
    code: str
    reason: str
    nodes: list[str]  # for `mark`, all that are to have our taint; any others lose it
    evictions: list[Eviction]


class NodeEvent(Envelope):
    kind: Literal["node"]
    change: NodeChange
    node: str
    uid: str
    pool: str | None
    zone: str | None
    instance_type: str | None
    price: float | None
    boot_seconds: float | None  # from the order, or else from its registration, until it was first Ready
    lifetime_seconds: float | None
    decision: str | None  # the id of the one that bought or removed it
    decision_code: str | None


class Usage(Envelope):
    """What one namespace and team requested of one pool from `start` to `ts`. With no namespace, what nobody did."""

    kind: Literal["usage"]
    start: Time
    missing_seconds: float  # of that interval, in which the cluster was not seen and nothing is counted
    pool: str | None
    namespace: str | None
    labels: dict[str, str]
    node_hours: float
    cpu_hours: float
    memory_gib_hours: float
    accelerator_hours: float
    cost: float | None


class ConfigChange(Envelope):
    kind: Literal["config"]
    revision: str
    changed: list[str]
    by: str | None
    config: dict[str, Any]


class Rejected(Envelope):
    kind: Literal["rejected"]
    subject: NotRequired[str]
    code: str
    reason: str


class Relist(Envelope):
    kind: Literal["relist"]
    epoch: str
    reason: str


# What an actuator acts on, and all that goes to a topic.
Order = Decision | Admission | GangNews | Drain
Event = (
    Decision
    | Diagnosis
    | Actuation
    | Admission
    | GangNews
    | Drain
    | NodeEvent
    | Usage
    | ConfigChange
    | Rejected
    | Relist
)

EVENT_TYPES: dict[str, type] = {
    "decision": Decision,
    "diagnosis": Diagnosis,
    "actuation": Actuation,
    "admission": Admission,
    "gang": GangNews,
    "drain": Drain,
    "node": NodeEvent,
    "usage": Usage,
    "config": ConfigChange,
    "rejected": Rejected,
    "relist": Relist,
}
TOPIC_OF = {
    "decision": "decisions",
    "admission": "decisions",
    "gang": "decisions",
    "drain": "decisions",
    "config": "decisions",
    "diagnosis": "diagnoses",
    "node": "usage",
    "usage": "usage",
    "actuation": "actuations",
    "rejected": "rejected",
    "relist": "control",
}


def is_order(event: Event) -> TypeIs[Order]:
    return event["kind"] in ("decision", "admission", "gang", "drain")


def event_bytes(event: Mapping[str, Any]) -> bytes:
    """The one serialisation of an event; a replay compares these bytes."""
    return orjson.dumps(event, option=orjson.OPT_SORT_KEYS)
