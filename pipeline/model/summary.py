"""A cluster's present state, as the compacted topics `clusters` and `contents` hold it."""

from typing import Literal, TypedDict

from pipeline.model.events import PoolEntry, Time

VERSION = 1


class Worth(TypedDict):
    nodes: int
    cpus: float
    monthly: float | None  # None if a pool has no price


class PoolSummary(PoolEntry):
    price: float | None
    held_by: list[str]  # the codes of its limits and guards
    saving: Worth | None


class Problem(TypedDict):
    code: str
    reason: str


class Cause(TypedDict):
    """Pods with one verdict and code; or, with the verdict `queued`, Workloads."""

    verdict: str
    code: str
    count: int


class Waiter(TypedDict):
    """A workload that waits, and why."""

    subject: str
    verdict: str
    code: str
    reason: str
    pods: int
    since: Time | None


class Queue(TypedDict):
    queue: str
    cluster_queue: str | None
    admitted: int
    waiting: int
    causes: dict[str, int]


class Findings(TypedDict):
    """What the last round of sizing found."""

    pools: list[PoolSummary]
    pending: list[Cause]
    pending_by_class: dict[str, int]  # of the scheduler's messages
    waiting: list[Waiter]  # the twenty that most need a person
    queues: list[Queue]
    gangs_held: dict[str, int]  # by code
    saving: Worth | None
    draining: int
    given_back: int


class Summary(Findings):
    schema: int
    kind: Literal["cluster"]
    cluster: str
    ts: Time  # when it was published
    as_of: Time | None  # when the view of the cluster was last whole and healthy
    trouble: str | None  # why no decisions are made
    trouble_detail: str | None  # in the watcher's words
    problems: list[Problem]
    watcher_version: str
    keys: list[str]  # pinned; none if the cluster does not sign
    nodes: int
    pods: int
    truncated: bool  # texts and lists were cut, to keep it within its size


class WorkloadRow(TypedDict):
    subject: str
    team: str
    running: int
    pending: int


class NodeRow(TypedDict):
    node: str
    pool: str | None


class TeamRow(TypedDict):
    team: str | None  # None for what nobody requests
    nodes: float
    monthly: float | None


class Contents(TypedDict):
    """What runs in a cluster, after zstd decompression."""

    schema: int
    kind: Literal["contents"]
    cluster: str
    workloads: list[WorkloadRow]
    nodes: list[NodeRow]
    teams: list[TeamRow]
    omitted: int  # rows that did not fit
