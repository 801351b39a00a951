"""What a pool's next node will look like."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pipeline.model.base import Json
from pipeline.model.config import LoggedPool, Policy
from pipeline.model.names import HOSTNAME, LEGACY_ZONE, NODE_NAME, REMOVAL, ZONE
from pipeline.model.objects import Node, Shape
from pipeline.model.quantity import parse_resources, to_amounts
from pipeline.model.selectors import Taint
from pipeline.model.tables import Tables
from pipeline.sizing.history import Learnt

NodeState = Literal["ready", "upcoming", "down", "removed", "planned"]

# No pod can select it, since no real label value has a space.
UNNAMED = "a new node"
DEFAULT_LABELS = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}

_STARTUP_TAINTS = ("karpenter.sh/unregistered", "node.cloudprovider.kubernetes.io/uninitialized")
_PASSING_PREFIXES = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
_PASSING_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "DeletionCandidateOfClusterAutoscaler",
    "karpenter.sh/disrupted",
    REMOVAL,
)


@dataclass(slots=True, eq=False)
class Host:
    """A node as packing sees it. One that is upcoming or planned looks as it will once started."""

    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    pool: str | None
    zone: str
    state: NodeState
    node: Node | None = None
    started: bool = False
    residents: tuple[Shape, ...] = ()  # the DaemonSet and mirror pods that will run on it
    room: dict[str, int] = field(default_factory=dict)  # allocatable less the residents
    name: str = UNNAMED

    @property
    def offers_room(self) -> bool:
        return self.state not in ("down", "removed") and not (self.node and self.node.cordoned)


def is_startup_taint(key: str, policy: Policy) -> bool:
    return key in _STARTUP_TAINTS or key.endswith("/agent-not-ready") or key in policy.startup_taints


def lasting_taints(taints: Iterable[Taint], policy: Policy) -> tuple[Taint, ...]:
    return tuple(
        taint
        for taint in taints
        if not (
            taint.key.startswith(_PASSING_PREFIXES)
            or taint.key in _PASSING_TAINTS
            or is_startup_taint(taint.key, policy)
        )
    )


def declared_allocatable(rules: LoggedPool) -> dict[str, int]:
    return to_amounts(parse_resources(rules.template.allocatable))


def with_declared_taints(taints: Iterable[Taint], rules: LoggedPool) -> tuple[Taint, ...]:
    declared = [Taint(t.key, t.value, t.effect) for t in rules.template.taints if t.effect != "PreferNoSchedule"]
    return tuple({(taint.key, taint.effect): taint for taint in [*taints, *declared]}.values())


def largest_daemons(pods: Iterable[Shape]) -> dict[str, Json]:
    """Each DaemonSet once, at the largest requests of its pods."""
    largest: dict[str, Json] = {}
    for shape in sorted(pods, key=lambda shape: shape.id):
        requests = largest.setdefault(shape.owner_name or "", shape.slim())["requests"]
        requests.update({name: max(amount, requests.get(name, 0)) for name, amount in shape.requests})
    return largest


def learn(source: Node, zones: list[str], daemons: dict[str, Json], tables: Tables, before: Learnt | None) -> Learnt:
    load = tables.loads.get(source.name)
    on_source = sorted(load.shapes if load else (), key=lambda shape: shape.id)
    mirrors = [shape.slim() for shape in on_source if shape.role == "mirror" for _ in range(shape.nodes[source.name])]
    if before and before.node["key"] == source.name and source.cordoned:
        # A node on its way out loses its pods first; the next one will have them again.
        mirrors, daemons = mirrors or before.mirrors, before.daemons | daemons
    return Learnt(source.slim(), mirrors, daemons, zones)


class Blueprint:
    """A pool's template, which gives one host for each zone."""

    def __init__(
        self,
        pool: str,
        rules: LoggedPool,
        learnt: Learnt | None,
        pool_key: str | None,
        policy: Policy,
        daemon_sets: list[Shape],
        daemons_seen: dict[str, Json],
    ) -> None:
        self.pool, self.learnt = pool, learnt
        self._daemon_sets = daemon_sets
        self._declared_labels = rules.template.labels | ({pool_key: pool} if pool_key else {})
        self._source = source = learnt and Node.read(learnt.node)
        self.allocatable = source.allocatable if source else {"pods": 110} | declared_allocatable(rules)
        self.taints = with_declared_taints(lasting_taints(source.taints if source else (), policy), rules)
        self._charged = [Shape(slim) for slim in learnt.mirrors] if learnt else []
        if not daemon_sets:
            seen = (learnt.daemons if learnt else {}) | daemons_seen
            self._charged += [Shape(slim) for _, slim in sorted(seen.items())]
        self._hosts: dict[str, Host] = {}

    def host(self, zone: str) -> Host:
        if zone not in self._hosts:
            self._hosts[zone] = self._build(zone)
        return self._hosts[zone]

    def _build(self, zone: str) -> Host:
        labels = dict(DEFAULT_LABELS)
        if source := self._source:
            # Storage drivers repeat the zone under keys of their own.
            labels = {k: zone if zone and v == source.zone and "zone" in k else v for k, v in source.labels.items()}
        labels |= self._declared_labels | {HOSTNAME: UNNAMED, NODE_NAME: UNNAMED}
        if zone:
            labels |= {ZONE: zone} | ({LEGACY_ZONE: zone} if LEGACY_ZONE in labels else {})
        residents = (*self._charged, *(d for d in self._daemon_sets if d.rules.node.admits(labels, self.taints)))
        room = dict(self.allocatable)
        for resident in residents:
            room.update({name: max(0, room.get(name, 0) - amount) for name, amount in resident.requests})
        return Host(labels, self.taints, self.allocatable, self.pool, zone, "planned", residents=residents, room=room)
