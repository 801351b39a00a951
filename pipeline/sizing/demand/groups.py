"""Groups of pods that the scheduler cannot tell apart, and the verdicts that they get."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from pipeline.model.base import Json, clip
from pipeline.model.events import MOST_REASON_CHARS, VerdictName
from pipeline.model.objects import Alternatives, NodeRule, Shape, WaitingPod
from pipeline.model.selectors import Selector
from pipeline.model.slim import digest


def likeness(shape: Shape, rule: NodeRule | None = None) -> str:
    """Equal for pods with the same scheduling fields. `rule` adds what their volumes ask for."""
    fields: list[object] = [
        shape.namespace,
        shape.requests,
        shape.rules.source.decode(),
        repr(rule or shape.rules.node),
    ]
    fields += [len(shape.claims)] if shape.claims else []
    fields += [own.get("template") for own in shape.device_claims]
    return digest(fields)


Words = str | Callable[[], str]


class Verdict:
    """What becomes of some pods. It is worded only when read, as most rounds repeat the last one's verdicts."""

    __slots__ = ("_brief", "_reason", "code", "name", "pool")

    def __init__(self, name: VerdictName, code: str, reason: Words, pool: str | None = None, brief: Words = "") -> None:
        self.name, self.code, self.pool = name, code, pool
        self._reason, self._brief = reason, brief

    @property
    def reason(self) -> str:
        self._reason = _spell_out(self._reason)
        return self._reason

    @property
    def brief(self) -> str:
        """The main point of a long reason."""
        return _spell_out(self._brief) or self.reason


def _spell_out(words: Words) -> str:
    return clip(words if isinstance(words, str) else words(), MOST_REASON_CHARS)


class Need(NamedTuple):
    """What a pod asks of its node through other objects, such as claims. Pods with equal needs are interchangeable."""

    selector: Selector = ()  # labels that the node must have
    choices: tuple[Alternatives, ...] = ()  # node affinities, each of which it must meet
    resources: tuple[tuple[str, int], ...] = ()  # these replace the pod's own requests of the same name
    detail: Any = None  # anything hashable, for the check that found the need


# By the name of the check that found each.
Needs = tuple[tuple[str, Need], ...]
# Takes a pod's shape and the scheduler's message. A verdict makes the needs moot.
FindNeeds = Callable[[Shape, str], Needs | Verdict]


class Obstacle(NamedTuple):
    code: str
    reason: str


@dataclass(eq=False)
class Gang:
    """Pods that get all of their nodes or none: a Kueue Workload, a ProvisioningRequest or a native pod group."""

    subject: str  # as in workload/shop/train
    uid: str = ""
    workload: Json | None = None

    # Who waits for an answer.
    pending_checks: list[str] = field(default_factory=list)
    reserved_at: str | None = None
    parked_checks: list[str] = field(default_factory=list)  # ours that say Retry
    requests: list[Json] = field(default_factory=list)  # Kueue makes one for each provisioning check
    retrying_checks: list[str] = field(default_factory=list)  # its request has failed, and it still holds its quota
    awaits_domain: bool = False  # Kueue gives it no quota until it finds a topology domain with room

    # Its pods that are still to come, once for each topology domain or flavor that they could go to.
    variants: list[list[Group]] = field(default_factory=list)
    domain: str = ""  # the label whose value they must share
    problem: str = ""  # why they cannot be sized
    obstacle: Obstacle | None = None  # why they get no nodes yet
    is_promised: bool = False  # it was told that its room is there
    may_buy: bool = True
    optional_pods: int = 0  # how many it can do without
    # Pods that are no demand yet, but must have room before anything is bought for the others.
    probes: list[Group] = field(default_factory=list)

    # What the round finds.
    groups: list[Group] = field(default_factory=list)
    has_unfixable: bool = False
    could_start: bool = False  # its nodes are there, or can be had
    stopped_by: str = ""  # the code of the limit that leaves it incomplete

    @property
    def name(self) -> str:
        return self.subject.replace("/", " ", 1)

    @property
    def is_asking(self) -> bool:
        has_open_request = any("Provisioned" not in request["true_since"] for request in self.requests)
        return bool(self.pending_checks or self.parked_checks) or self.awaits_domain or has_open_request


@dataclass(eq=False, slots=True)
class Group:
    """Pods that the scheduler cannot tell apart. Where they go is the simulation's to know.

    Its fields are `Final`, as a frozen dataclass takes five times as long to make, and a round may have thousands.
    """

    shape: Final[Shape]
    rule: Final[NodeRule]  # the shape's, narrowed by the needs
    requests: Final[tuple[tuple[str, int], ...]]
    needs: Final[Needs]
    count: Final[int]
    created: Final[int]
    pods: Final[list[WaitingPod]]  # oldest first; none for pods that do not wait
    gang: Final[Gang | None]
    nominated: Final[str]
    _identity: str = ""

    @classmethod
    def of(cls, shape: Shape, needs: Needs, count: int, created: int = 0, gang: Gang | None = None) -> Group:
        """Pods that do not wait: they are still to come, or they run."""
        return cls(shape, *_asked_for(shape, needs), needs, count, created, [], gang, "")

    @classmethod
    def waiting(cls, pods: list[WaitingPod], needs: Needs = (), gang: Gang | None = None, nominated: str = "") -> Group:
        oldest = pods[0]
        shape = oldest.shape
        rule, requests = _asked_for(shape, needs) if needs else (shape.rules.node, shape.requests)
        return cls(shape, rule, requests, needs, len(pods), oldest.created, pods, gang, nominated)

    @property
    def priority(self) -> int:
        return self.shape.rules.priority or 0

    @property
    def owner(self) -> str:
        if not self.pods and self.gang:
            return self.gang.subject
        return self.shape.owner_name or (f"pod/{self.pods[0].key}" if self.pods else f"shape/{self.shape.id}")

    @property
    def identity(self) -> str:
        """Stays the same from round to round while the scheduling fields do."""
        self._identity = self._identity or likeness(self.shape, self.rule)
        return self._identity

    @property
    def name(self) -> str:
        """What the history knows it by."""
        return f"{self.owner} {self.identity}"


def _asked_for(shape: Shape, needs: Needs) -> tuple[NodeRule, tuple[tuple[str, int], ...]]:
    rule, requests = shape.rules.node, shape.requests
    for _, need in needs:
        rule = rule._replace(selector=rule.selector + need.selector, choices=rule.choices + need.choices)
        requests = tuple(entry for entry in dict(requests + need.resources).items() if entry[1])
    return rule, requests
