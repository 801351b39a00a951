"""Everything that the engine keeps for a cluster besides its tables."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.sizing.cluster.history import History


@dataclass
class Issued:
    """The last decision for a pool."""

    id: str
    key: list[Any]
    at: int
    awaits_result: bool
    kept: list[str] = field(default_factory=list)  # empty nodes that stay for long, each with its code


@dataclass(slots=True)
class Told:
    """The last diagnosis of a subject."""

    uid: str
    key: str
    since: int | None  # when it began to wait; None if it does not
    owner: str | None
    code: str | None
    pool: str | None = None
    requests: dict[str, int] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


@dataclass
class Answer:
    """What a check or a request was last told."""

    reservation: str
    since: int
    state: str = "Pending"
    at: int = 0


@dataclass
class Held:
    """A gang that cannot get its nodes."""

    code: str
    reason: str


@dataclass
class Share:
    """One row of the coming `usage` events."""

    pool: str
    namespace: str | None
    labels: dict[str, str]
    node_hours: float = 0
    cost: float | None = None
    resource_hours: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # CPUs, GiB and accelerators


@dataclass
class Meter:
    """The open interval of usage. Its times are the watcher's own."""

    start: int | None = None
    counted_to: int = 0
    counted: int = 0  # how much of the interval the cluster was seen
    sampled_at: int = 0
    nodes: dict[str, int] = field(default_factory=dict)  # by pool
    unshared: dict[str, int] = field(default_factory=dict)  # by pool: node-milliseconds since the last sample
    shares: dict[str, Share] = field(default_factory=dict)


@dataclass
class Memory:
    now: int = 0  # healthy watcher time so far
    history: History = field(default_factory=History)
    issued: dict[str, Issued] = field(default_factory=dict)
    pods: dict[str, Told] = field(default_factory=dict)
    workloads: dict[str, Told] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)
    held_gangs: dict[str, Held] = field(default_factory=dict)  # by subject
    meter: Meter = field(default_factory=Meter)
    results: list[str] = field(default_factory=list)  # the latest actuations' ids, to drop repeats
    actuator_seen: int | None = None  # None while it is not known that the actuator reports its presence
    failure: str = ""  # why rounds raise, where no one object is the cause
    failures: int = 0
    excluded_at: int = 0  # when an object was last set aside for an engine error
    retry_at: int = 0

    changed: bool = True  # since the last round
    urgent: bool = True
    was_calm: bool = False  # at the last round
    last_round: int = 0
    last_work: int = 0
    wake: int = 0


@dataclass
class Listing:
    """An epoch whose listing has not ended yet."""

    next_seq: int
    ts: int
    config: dict[str, Any]


@dataclass
class Heard:
    """Enough of what one role has signed to know a copy. Its times are by that role's clock."""

    epochs: dict[str, tuple[int, int]] = field(default_factory=dict)  # each one's highest sequence number and time
    forgotten_until: int = 0  # the latest time of an epoch that is no longer among them


@dataclass
class Trust:
    """Who may write a cluster's log."""

    keys: list[str] = field(default_factory=list)  # pinned; none while the cluster has never signed
    watcher: Heard = field(default_factory=Heard)
    actuator: Heard = field(default_factory=Heard)
    reported: list[str] = field(default_factory=list)  # the latest refusals' epochs and codes
    refused_at: int | None = None  # on the cluster's clock


@dataclass
class Link:
    """Which watcher the engine follows."""

    uid: str | None = None
    recording: bool = False
    epoch: str = ""
    next_seq: int = 0
    ts: int = 0
    whole: bool = False  # the tables hold a full listing and every change since
    down: list[str] = field(default_factory=list)
    version: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)
    rivals: dict[str, int] = field(default_factory=dict)  # other epochs: first heard since ours last was
    complaints: dict[str, int] = field(default_factory=dict)  # by epoch and code: when last made
    configs: dict[str, str] = field(default_factory=dict)  # by epoch: a digest of its watcher's config
    live_pools: dict[str, list[str]] = field(default_factory=dict)  # by epoch
    rival_heard: int | None = None  # when a watcher with another config last was, on the cluster's clock
    trips: int = 0  # how often the tables were dropped for an error, of late
    tripped_at: int = 0
    fresh_at: int = 0  # the watcher's time when the view was last whole and healthy
    trouble: str = ""  # why the watcher cannot watch, in its own words
    trust: Trust = field(default_factory=Trust)
