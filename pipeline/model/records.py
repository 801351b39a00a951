"""The fields of the log's records. They check what is read, and give the `changes` topic its JSON Schema."""

from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict, TypeVar

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from pipeline.model.events import Actuation
from pipeline.model.quantity import MAX_AMOUNT
from pipeline.model.times import LATEST

MAX_DEPTH = 32
NAME_PATTERN = r"[A-Za-z0-9_@.:/+=-]{1,253}"


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        holders = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for holder in holders for inner in holder]):
            return value
    raise ValueError(f"it nests over {MAX_DEPTH} levels")


T = TypeVar("T")  # A type statement would put its own name into the published schema.
# Otherwise a list of millions of wrong values would make millions of errors.
Items = Annotated[list[T], Field(fail_fast=True)]
Document = Annotated[dict[str, Any], AfterValidator(_shallow)]
Time = Annotated[int, Field(ge=0, le=LATEST, description="Milliseconds since 1970")]
Amounts = Annotated[dict[str, Annotated[int, Field(ge=0, le=MAX_AMOUNT)]], Field(description="Millicores, or units")]
Strings = dict[str, str]


class Expression(TypedDict):
    key: str
    operator: str
    values: Items[str]


class Owner(TypedDict):
    kind: str
    name: str
    uid: str


class ShapeFields(TypedDict, total=False):
    """What the replicas of a pod share."""

    namespace: str
    labels: Strings
    owner: Owner
    role: Literal["daemon", "mirror"]
    workload: str
    gang: str
    protected: bool
    claims: Items[str]
    device_claims: Items[Strings]
    requests: Amounts
    rules: Document
    moving: Document


class PodSet(TypedDict):
    name: str
    count: int
    shape: ShapeFields | None
    min_count: NotRequired[int]
    domain: NotRequired[str]  # a node label of which all its pods must share one value


class Keyed(TypedDict):
    key: str
    gone: NotRequired[bool]  # a deletion, with no other field
    broken: NotRequired[str]  # why the object is set aside


class PodChange(Keyed, total=False):
    kind: Required[Literal["Pod"]]
    uid: str
    shape: str
    node: str
    state: Literal["deleting", "finished"]
    created: Time
    gates: Items[str]
    message: str
    nominated: str
    for_node: str
    unready: bool


class ShapeChange(Keyed, ShapeFields):
    kind: Literal["Shape"]


class NodeChange(Keyed, total=False):
    kind: Required[Literal["Node"]]
    uid: str
    created: Time
    labels: Strings
    taints: Items[Strings]
    allocatable: Amounts
    ready: str
    ready_changed: Time
    installed: Amounts
    cordoned: bool
    marked: bool
    protected: bool


class WorkloadChange(Keyed, total=False):
    kind: Required[Literal["Workload"]]
    uid: str
    created: Time
    owner: Owner | None
    pod_sets: Items[PodSet]
    object: Document


class OtherChange(Keyed, total=False):
    kind: Required[
        Literal[
            "DaemonSet",
            "Namespace",
            "PersistentVolumeClaim",
            "PersistentVolume",
            "StorageClass",
            "ReplicaSet",
            "PodDisruptionBudget",
        ]
    ]
    uid: str
    replicas: int
    selector: Items[Expression] | None
    allowed: int
    shape: ShapeFields
    labels: Strings
    volume: str
    storage_class: str
    deleting: bool
    terms: Items[Items[Expression]] | None
    size: Annotated[int, Field(ge=0, le=MAX_AMOUNT)]
    modes: Items[str]
    selected_node: str
    local: bool
    claim: str
    phase: str
    waits: bool
    static: bool
    driver: str


class Quota(TypedDict):
    flavor: str
    amounts: Amounts


class QueueChange(Keyed, total=False):
    kind: Required[
        Literal["ResourceFlavor", "Cohort", "ClusterQueue", "LocalQueue", "AdmissionCheck", "ProvisioningRequestConfig"]
    ]
    node_selector: Items[Expression]
    tolerations: Items[Strings]
    topology: str
    parent: str
    quotas: Items[Items[Quota]]
    checks: Items[str]
    concurrent: bool
    controller: str
    config: str
    request_class: str


class TemplateUse(TypedDict):
    name: str
    count: int


class GangChange(Keyed, total=False):
    kind: Required[Literal["ProvisioningRequest", "PodTemplate", "PodGroup"]]
    uid: str
    created: Time
    owner: Owner | None
    request_class: str
    parameters: Strings
    templates: Items[TemplateUse]
    true_since: dict[str, Time]
    shape: ShapeFields | None
    min_count: int


class DeviceFields(TypedDict, total=False):
    name: Required[str]
    attributes: dict[str, Annotated[list[str | int | bool], Field(min_length=2, max_length=2)]]
    capacity: Strings
    taints: Items[Strings]
    unmodelled: str


class HardwareChange(Keyed, total=False):
    kind: Required[Literal["CSINode", "DeviceClass", "ResourceSlice", "ResourceClaim", "ResourceClaimTemplate"]]
    limits: Amounts
    selectors: Items[str]
    resource: str
    node: str
    driver: str
    pool: str
    generation: int
    slices: int
    devices: Items[DeviceFields]
    spec: Document
    deleting: bool
    allocated: Items[Annotated[list[str], Field(min_length=3, max_length=3)]]
    terms: Items[Items[Expression]] | None


Change = Annotated[
    PodChange | ShapeChange | NodeChange | WorkloadChange | QueueChange | GangChange | OtherChange | HardwareChange,
    Field(discriminator="kind"),
]


class Pin(TypedDict):
    keys: Items[str]
    heard: Time  # when the cluster last was, by its watcher's clock


class Record(TypedDict):
    """A record of the log, after zstd decompression."""

    schema: int
    type: Literal["begin", "changes", "end", "trouble", "actuation", "presence", "retire", "reset"]
    cluster: Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
    epoch: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    seq: Annotated[int, Field(ge=0, lt=2**62)]
    ts: Time
    uid: NotRequired[str]
    recording: NotRequired[bool]
    version: NotRequired[str]
    config: NotRequired[Document]
    by: NotRequired[str | None]
    changes: NotRequired[Items[Change]]
    down: NotRequired[Items[str]]
    more: NotRequired[bool]
    last: NotRequired[bool]
    result: NotRequired[Actuation]
    reason: NotRequired[str]
    pins: NotRequired[dict[str, Pin]]  # of a reset: by cluster
    spent: NotRequired[Items[str]]  # of a reset: the permits that were given before it


@cache
def record_reader() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


@cache
def _change_reader() -> TypeAdapter[Change]:
    return TypeAdapter(Change)


def check_change(change: dict[str, Any]) -> None:
    try:
        _change_reader().validate_python(change, strict=True)
    except ValidationError as failure:
        first = failure.errors()[0]
        raise ValueError(f"its {'.'.join(map(str, first['loc'][1:]))}: {first['msg']}") from None
