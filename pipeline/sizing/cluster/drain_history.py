"""What consolidation remembers from round to round. Times are on the cluster's clock of healthy watcher time."""

from dataclasses import dataclass, field


@dataclass
class Saving:
    """Nodes that could go, and what that takes."""

    go: list[str] = field(default_factory=list)  # in the order of draining
    buy: dict[str, int] = field(default_factory=dict)  # by pool: cheaper nodes in their place
    moves: int = 0
    blocked: dict[str, tuple[str, str]] = field(default_factory=dict)  # further nodes that would, but for this cause
    reserve: int = 0  # if not 0, the plan counts on steering pods by marking some of the nodes that stay

    def add(self, other: Saving) -> None:
        self.go += other.go
        self.buy |= {pool: self.buy.get(pool, 0) + count for pool, count in other.buy.items()}
        self.moves += other.moves
        self.reserve += other.reserve
        self.blocked |= other.blocked


@dataclass
class Findings:
    acted: Saving = field(default_factory=Saving)  # in pools that consolidate
    advised: Saving = field(default_factory=Saving)  # in the others

    @property
    def both(self) -> Saving:
        total = Saving()
        total.add(self.acted)
        total.add(self.advised)
        return total


@dataclass
class Cell:
    """Nodes that are planned together."""

    nodes: list[str]
    acts: bool  # whether the nodes to go are sought in pools that consolidate, or in the others


@dataclass
class Search:
    """A search for savings that is under way. Each round takes it a little further."""

    cells: list[Cell]  # those still to do
    is_thorough: bool
    found: Findings = field(default_factory=Findings)
    tries: int = 0  # on the first cell
    best: Saving = field(default_factory=Saving)
    gain: float = 0
    work: int = 0
    held: list[float] = field(
        default_factory=list
    )  # for the last cells, the share of a proposal that its rehearsal kept


@dataclass
class Move:
    """An eviction whose pod has not been replaced yet."""

    pod: str
    uid: str
    node: str
    room_on: str
    owner: str  # its controller's uid; empty if no pod will follow
    replicas: int  # how many the owner had
    at: int
    gone_at: int | None = None


@dataclass
class Run:
    """A saving that is being made."""

    go: dict[str, int]  # the marked nodes, in order, each with the pods that are still to leave it
    buy: dict[str, int]
    pods_before: dict[str, int]  # on the nodes that stay
    since: int
    load: int  # the cluster's requested CPU, when it began
    wants_reserve: int = 0  # if not 0, pods are steered
    reserve: list[str] = field(default_factory=list)  # nodes that stay, and are marked for this step
    evictions_left: dict[str, int] = field(default_factory=dict)  # by node: a pod that comes back gets no more
    sizes: dict[str, int] = field(default_factory=dict)  # of the pools in `buy`, once their nodes are ordered
    draining: dict[str, int] = field(default_factory=dict)  # each with when a pod last left it
    no_room: dict[str, str] = field(default_factory=dict)  # nodes that will be given back at the end, and why
    moves: list[Move] = field(default_factory=list)
    order: str = ""  # the id of the event that asked for them
    progress_at: int = 0
    refusals: int = 0
    retry_at: int = 0
    evicted: int = 0
    emptied: int = 0

    @property
    def marks(self) -> set[str]:
        return {*self.go, *self.reserve}


@dataclass
class Consolidation:
    found: Findings | None = None  # by the last search that ended
    search: Search | None = None
    is_stale: bool = True  # the cluster has changed since the last search began
    searched_at: int | None = None
    cost: int = 0  # of the last search, in the budget's units
    # The least that could be saved ever since each of these times.
    possible: list[tuple[int, int]] = field(default_factory=list)
    run: Run | None = None
    not_before: int = 0
    failed_at: int | None = None  # when a run ended that emptied no node
    failures: int = 0  # such runs in a row
    load_when_failed: int = 0
    replaced_at: int = -1  # pools that grew until then did so for a run, and not for their load
    resting: dict[str, tuple[int, str]] = field(default_factory=dict)  # nodes that were given back: until when, and why
    filled: dict[str, int] = field(default_factory=dict)  # nodes that took moved pods, and until when those stay
    load_when_filled: int = 0
    winding_down: dict[str, int] = field(default_factory=dict)  # nodes that wait for their Jobs to end, and since when
    marks: list[str] = field(default_factory=list)  # as last ordered
    marked_at: int | None = None

    def forget_findings(self) -> None:
        """What they rest on has changed."""
        self.is_stale, self.search, self.found, self.possible = True, None, None, []
