"""What sizing knows of the past. Every time here is on the cluster's clock of healthy watcher time."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.model.objects import Node
from pipeline.model.times import MINUTE
from pipeline.sizing.cluster.drain_history import Consolidation

NEVER = 2**62
FIRST_BACKOFF = 5 * MINUTE
LONGEST_BACKOFF = 30 * MINUTE
UNANSWERED_AFTER = MINUTE
LONG_DOWN = 20 * MINUTE  # a node that is down for this long is not expected back


class Clock:
    """Answers whether timers have run out, and notes when the first of the others will."""

    def __init__(self, now: int, wall: int) -> None:
        self.now = now
        self.wall = wall  # only for the age of objects' own timestamps
        self.wake = NEVER

    def passed(self, since: int | None, duration: int = 0) -> bool:
        """A timer that was never started has run out."""
        if since is None or self.now >= since + duration:
            return True
        self.wake = min(self.wake, since + duration)
        return False

    def moment_of(self, timestamp: int) -> int:
        return self.now - max(0, self.wall - timestamp)


@dataclass(slots=True)
class NodePast:
    uid: str
    born: int
    ready: str
    changed: int  # when `ready` last changed
    was_ready: bool
    pool: str = ""  # the pool that it counts towards
    adopted: bool = False  # that pool is inferred, as the node has no label for one
    asked_at: int | None = None  # when the ask was made that it met
    from_birth: bool = False  # it has been watched since it registered
    own_taints: list[tuple[str, str, str]] = field(default_factory=list)  # not those that came after it had started
    edited_labels: dict[str, str | None] = field(default_factory=dict)  # each with the value that it had at first
    used: bool = False  # it has run a pod that keeps a node busy
    fault: str = ""
    closed_at: int | None = None  # since when it is cordoned, or has a taint that is not its own
    awaited: bool = False  # it counted as upcoming in the last round
    started: int | None = None
    tainted: int | None = None  # since when it has our removal taint
    removed: bool = False  # the provider has been told to delete it
    kept_until: int | None = None  # the actuator would not remove it
    kept_why: str = ""
    was_drained: bool = False  # its pods were moved off, and none has come since
    bought_by: tuple[str, str] | None = None  # a decision's id and code
    removed_by: tuple[str, str] | None = None

    @classmethod
    def first_seen(cls, node: Node, clock: Clock, just_registered: bool, in_snapshot: bool) -> NodePast:
        born = clock.now if just_registered else clock.moment_of(node.created)
        was_ready = node.ready == "True" or node.ready_changed - node.created > MINUTE
        past = cls(node.uid, born, node.ready, max(born, clock.moment_of(node.ready_changed)), was_ready)
        past.from_birth = not in_snapshot and clock.now - born < MINUTE
        return past

    def see(self, node: Node, now: int) -> None:
        if node.ready != self.ready:
            self.ready, self.changed = node.ready, now
            self.was_ready |= node.ready == "True"


@dataclass
class Fittings:
    """A pool's hardware, as it is stored."""

    devices: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)  # by driver and name
    attach_limits: dict[str, int] = field(default_factory=dict)


@dataclass
class Learnt:
    """What a pool's nodes have shown of it. It is kept for when the pool is empty."""

    node: dict[str, Any]  # the newest started node, with the labels, taints and size that the pool agrees on
    mirrors: list[dict[str, Any]]
    daemons: dict[str, dict[str, Any]]  # those without a DaemonSet
    zones: list[str]
    disks: dict[str, tuple[int, int]] = field(default_factory=dict)
    fittings: Fittings = field(default_factory=Fittings)
    doubted: list[str] = field(default_factory=list)  # keys of taints that may be one node's own
    former: list[dict[str, Any]] = field(default_factory=list)  # earlier values of `node` that offered more
    former_zones: list[str] = field(default_factory=list)
    migrated: bool = False  # it is a plain copy of one node, from a checkpoint of format 1


@dataclass
class LabelFacts:
    """What label keys have been seen to stand for. It outlasts the nodes that showed it."""

    per_node: dict[str, bool] = field(default_factory=dict)
    shared: dict[str, bool] = field(default_factory=dict)  # two nodes have had one value
    by_zone: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Purchase:
    """Nodes that a pool was asked for, for one group."""

    like: str  # the likeness of the group's pods
    first: int  # when the first and the last were asked for
    last: int
    open_since: int | None  # None once it has been judged
    is_trial: bool = False  # a single node, to see how it turns out
    is_guess: bool = False  # the pool's template does not take the group


@dataclass(frozen=True)
class FailedPurchases:
    """A pool's failed purchases for one group."""

    like: str
    strikes: int = 0
    at: int = 0
    until: int = 0
    reason: str = ""
    tries: list[list[str]] = field(default_factory=list)  # the useless nodes that are still there, by purchase
    node_was_faulty: bool = False  # it was of no use to any other group either
    is_guess: bool = False
    outlive: int = 0  # nodes died after they had started, so the next proves nothing until it is this old
    lifted: bool = False  # a pod of the group has bound in the pool since
    excused: bool = False  # another pool has served the group since

    @property
    def nodes(self) -> list[str]:
        return [name for nodes in self.tries for name in nodes]


@dataclass
class Ask:
    """Nodes asked of a live pool that have not registered."""

    count: int
    at: int
    confirmed: bool = False


@dataclass
class PoolPast:
    config: str = ""  # a digest; failures are forgotten when it changes
    learnt: Learnt | None = None
    seen_at: int = 0
    asks: list[Ask] = field(default_factory=list)
    ask_code: str = "pending_pods"
    asked_by: tuple[str, str] | None = None  # the id and code of the last decision that bought nodes
    grew_at: int | None = None
    backoff_until: int | None = None
    backoff: int = 0
    backoff_reason: str = ""
    backoff_node: str = ""  # the backoff ends if this node turns out well
    vanished_at: int | None = None  # when a new node was last deleted unused
    startup_taints: list[str] = field(default_factory=list)  # keys that its nodes were born with, and shed
    withdraw: int = 0
    withdraw_tries: int = 0
    no_removal_until: int | None = None
    no_removal_why: str = ""
    unanswered_since: int | None = None  # since when its decisions have had no result
    purchases: dict[str, Purchase] = field(default_factory=dict)  # by group
    failures: dict[str, FailedPurchases] = field(default_factory=dict)

    @property
    def asked(self) -> int:
        return sum(ask.count for ask in self.asks)

    def is_unanswered(self, now: int) -> bool:
        return self.unanswered_since is not None and now - self.unanswered_since >= UNANSWERED_AFTER

    def take_asks(self, count: int) -> int | None:
        """The oldest are the first to be met. Returns when the oldest was made."""
        oldest = self.asks[0].at if self.asks else None
        for ask in self.asks:
            taken = min(ask.count, count)
            ask.count, count = ask.count - taken, count - taken
        self.asks = [ask for ask in self.asks if ask.count]
        return oldest

    def back_off(self, now: int, reason: str, node: str = "") -> None:
        if self.backoff_until is None or now >= self.backoff_until:
            self.backoff = min(LONGEST_BACKOFF, self.backoff * 2 or FIRST_BACKOFF)
            self.backoff_until = now + self.backoff
        self.backoff_reason, self.backoff_node = reason, node


# By pool and zone: how many pods of which groups each upcoming node is meant for.
Seats = dict[str, dict[str, list[dict[str, int]]]]


@dataclass
class PutOff:
    """A group whose last nodes wait for those of another pool."""

    pool: str
    pods: int  # how many wait
    since: int


@dataclass
class Parked:
    """A Workload that gave up its quota, and that our check keeps from taking it again."""

    at: int
    assignments: list[dict[str, Any]]  # the flavors and counts that Kueue had given it
    setup: str  # a digest of its queue and the live pools; it may return when they change
    is_lasting: bool  # otherwise it also returns after a while
    code: str
    reason: str


@dataclass
class GangPast:
    uid: str
    promised_at: int | None = None  # when it was told that its room is there
    room_since: int | None = None  # since when it has room in which Kueue finds no topology domain
    held_at: int | None = None  # when it last could not get nodes
    parked: Parked | None = None
    times_parked: int = 0


@dataclass
class History:
    is_snapshot: bool = False
    budget_factor: int = 1
    fruitless: list[str] = field(default_factory=list)  # groups that rest, so that the budget reaches the others
    fruitless_until: int | None = None
    unwatched: list[str] = field(default_factory=list)  # kinds whose tables may be out of date
    excluded: dict[str, str] = field(default_factory=dict)  # nodes, Workloads and shapes that make a round raise
    nodes: dict[str, NodePast] = field(default_factory=dict)
    pools: dict[str, PoolPast] = field(default_factory=dict)
    labels: LabelFacts = field(default_factory=LabelFacts)
    empty_since: dict[str, int] = field(default_factory=dict)  # by node
    stuck_since: dict[str, int] = field(default_factory=dict)  # by pod: it fits, yet stays refused
    freeing_since: dict[str, int] = field(default_factory=dict)  # by node: a gang counts on its pods to end
    gangs: dict[str, GangPast] = field(default_factory=dict)  # by subject
    seats: Seats = field(default_factory=dict)
    unseated: list[str] = field(default_factory=list)  # groups with pods that got no seat
    put_off: dict[str, PutOff] = field(default_factory=dict)  # by group
    consolidation: Consolidation = field(default_factory=Consolidation)

    def pool(self, name: str) -> PoolPast:
        return self.pools.get(name) or PoolPast()
