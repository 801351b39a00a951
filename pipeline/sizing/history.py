"""What sizing knows of the past. Every time here is on the cluster's clock of healthy watcher time."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.model.objects import Node
from pipeline.model.times import MINUTE

NEVER = 2**62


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
    pool: str = ""  # the pool whose asks it met
    awaited: bool = False  # it counted as upcoming in the last round
    started: int | None = None
    tainted: int | None = None  # since when it has our removal taint
    removed: bool = False  # the provider has been told to delete it

    @classmethod
    def first_seen(cls, node: Node, clock: Clock, just_registered: bool) -> "NodePast":
        born = clock.now if just_registered else clock.moment_of(node.created)
        was_ready = node.ready == "True" or node.ready_changed - node.created > MINUTE
        return cls(node.uid, born, node.ready, max(born, clock.moment_of(node.ready_changed)), was_ready)

    def see(self, node: Node, now: int) -> None:
        if node.ready != self.ready:
            self.ready, self.changed = node.ready, now
            self.was_ready |= node.ready == "True"


@dataclass
class Learnt:
    """A pool's newest fully started node, kept for when the pool is empty."""

    node: dict[str, Any]
    mirrors: list[dict[str, Any]]
    daemons: dict[str, dict[str, Any]]
    zones: list[str]


@dataclass
class Ask:
    """Nodes asked of a live pool that have not registered."""

    count: int
    at: int
    confirmed: bool = False


@dataclass
class PoolPast:
    config: str = ""  # a digest; refusals end when it changes
    learnt: Learnt | None = None
    seen_at: int = 0
    asks: list[Ask] = field(default_factory=list)
    ask_code: str = "pending_pods"
    grew_at: int | None = None
    backoff_until: int | None = None
    backoff: int = 0
    backoff_reason: str = ""
    withdraw: int = 0
    withdraw_tries: int = 0
    no_removal_until: int | None = None
    purchases: dict[str, int] = field(default_factory=dict)  # group -> when nodes were asked for it
    refusals: dict[str, int] = field(default_factory=dict)  # group -> when its purchase failed

    @property
    def asked(self) -> int:
        return sum(ask.count for ask in self.asks)


# By pool and zone: how many pods of which groups each upcoming node is meant for.
Seats = dict[str, dict[str, list[dict[str, int]]]]


@dataclass
class PutOff:
    """A group whose last nodes wait for those of another pool."""

    pool: str
    pods: int  # how many wait
    since: int


@dataclass
class History:
    is_snapshot: bool = False
    budget_factor: int = 1
    nodes: dict[str, NodePast] = field(default_factory=dict)
    pools: dict[str, PoolPast] = field(default_factory=dict)
    empty_since: dict[str, int] = field(default_factory=dict)  # by node
    stuck_since: dict[str, int] = field(default_factory=dict)  # by pod: it fits, yet stays refused
    seats: Seats = field(default_factory=dict)
    unseated: list[str] = field(default_factory=list)  # groups with pods that got no seat
    put_off: dict[str, PutOff] = field(default_factory=dict)  # by group

    def pool(self, name: str) -> PoolPast:
        return self.pools.get(name) or PoolPast()
