"""Slim pods and nodes as the engine holds them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

import orjson

from pipeline.model.base import Json, clip
from pipeline.model.names import HOSTNAME, INSTANCE_TYPE, LEGACY_ZONE, NODE_NAME, ZONE
from pipeline.model.selectors import Labels, Requirement, Selector, Taint, Toleration, read_selector, selects

Alternatives = tuple[Selector, ...]

_NOTHING: Json = {}
_CONTROL_ROLES = ("control-plane", "controlplane", "master", "etcd", "api-server", "arbiter")


def read_alternatives(terms: list[list[Json]]) -> Alternatives:
    return tuple(map(read_selector, terms))


class NodeRule(NamedTuple):
    """What a pod asks of a node's labels and taints."""

    selector: Selector = ()
    choices: tuple[Alternatives, ...] = ()  # node affinity, and each volume's
    tolerations: tuple[Toleration, ...] = ()

    def unmet(self, labels: Labels, taints: tuple[Taint, ...]) -> Iterator[Requirement | Alternatives | Taint]:
        yield from (r for r in self.selector if not r.accepts(labels.get(r.key)))
        yield from (terms for terms in self.choices if not any(selects(term, labels) for term in terms))
        yield from (taint for taint in taints if not any(t.tolerates(taint) for t in self.tolerations))

    def admits(self, labels: Labels, taints: tuple[Taint, ...]) -> bool:
        return next(self.unmet(labels, taints), None) is None

    def might_hold(self, is_possible: Callable[[Requirement], bool]) -> bool:
        """For a node whose labels are known only in part. Taints are left to the caller."""
        return all(map(is_possible, self.selector)) and all(
            any(all(map(is_possible, term)) for term in terms) for terms in self.choices
        )

    def requirements(self) -> Iterator[Requirement]:
        yield from self.selector
        yield from (r for terms in self.choices for term in terms for r in term)


class PodTerm(NamedTuple):
    topology_key: str
    selector: Selector | None
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None

    def matches(self, shape: Shape, namespaces: Mapping[str, Json]) -> bool:
        if shape.namespace not in self.namespaces:
            known = namespaces.get(shape.namespace)
            labels = {"kubernetes.io/metadata.name": shape.namespace} | (known["labels"] if known else {})
            if not selects(self.namespace_selector, labels):
                return False
        return selects(self.selector, shape.labels)

    def __str__(self) -> str:
        pods = clip(",".join(map(str, self.selector or ()))) or "any pod"
        return f"{pods} per {'node' if self.topology_key == HOSTNAME else self.topology_key}"


class Spread(NamedTuple):
    term: PodTerm
    max_skew: int
    min_domains: int
    honours_affinity: bool
    honours_taints: bool
    is_soft: bool = False  # only preferred, and made a rule for a move


class Port(NamedTuple):
    protocol: str
    port: int
    ip: str

    def clashes(self, other: Port) -> bool:
        return self[:2] == other[:2] and (self.ip == other.ip or "0.0.0.0" in (self.ip, other.ip))

    def __str__(self) -> str:
        return f"{self.port}/{self.protocol}"


def read_term(term: Json) -> PodTerm:
    selector, namespace_selector = (
        None if term[part] is None else read_selector(term[part]) for part in ("selector", "namespace_selector")
    )
    return PodTerm(term["topology_key"], selector, tuple(term["namespaces"]), namespace_selector)


class Rules:
    """A shape's scheduling fields, shared by all the shapes that have the same ones."""

    def __init__(self, source: bytes) -> None:
        rules = orjson.loads(source)
        self.source, self.digest = source, blake2b(source, digest_size=16).hexdigest()
        self.node = NodeRule(
            read_selector(rules.get("node_selector", ())),
            (read_alternatives(rules["node_affinity"]),) if "node_affinity" in rules else (),
            tuple(Toleration(**toleration) for toleration in rules.get("tolerations", ())),
        )
        self.ports = tuple(Port(**port) for port in rules.get("ports", ()))
        self.affinity = tuple(map(read_term, rules.get("affinity", ())))
        self.anti_affinity = tuple(dict.fromkeys(map(read_term, rules.get("anti_affinity", ()))))
        self.spread = tuple(Spread(**rule | {"term": read_term(rule["term"])}) for rule in rules.get("spread", ()))
        self.priority: int | None = rules.get("priority")
        self.never_preempts: bool = rules.get("never_preempts", False)
        self.dra: bool = rules.get("dra", False)

    def is_expendable(self, cutoff: int) -> bool:
        return self.priority is not None and self.priority < cutoff and not self.never_preempts


_shared_rules = lru_cache(maxsize=8192)(Rules)


class Shape:
    """What replicas share, and where the pods that have it run."""

    __slots__ = (
        "amounts", "broken", "busy", "claims", "device_claims", "ended", "gang", "id", "labels", "leaving", "moving",
        "namespace", "nodes", "number", "owner", "pods", "protected", "requests", "role", "rules", "scheduling_fields",
        "unready", "workload",
    )  # fmt: skip

    def __init__(self, slim: Json) -> None:
        self.id: str = slim.get("key", "")
        self.namespace: str = slim["namespace"]
        self.labels: dict[str, str] = slim.get("labels", {})
        self.owner: Json | None = slim.get("owner")
        self.role: str = slim.get("role", "")
        self.workload: str = slim.get("workload", "")
        self.gang: str = slim.get("gang", "")
        self.protected: bool = slim.get("protected", False)
        self.claims = tuple(slim.get("claims", ()))
        self.device_claims: tuple[dict[str, str], ...] = tuple(slim.get("device_claims", ()))
        self.moving: Json = slim.get("moving", _NOTHING)
        self.broken: str = slim.get("broken", "")
        self.amounts = {sys.intern(name): int(amount) for name, amount in sorted(slim["requests"].items())}
        self.requests = tuple(self.amounts.items())
        self.rules = _shared_rules(orjson.dumps(slim.get("rules", {}), option=orjson.OPT_SORT_KEYS))
        # Equal for pods that only their labels and claims could tell apart. Text keeps its hash, unlike a tuple.
        self.scheduling_fields = sys.intern(f"{self.namespace} {self.requests} {len(self.claims)} {self.rules.digest}")
        self.busy = False  # whether such a pod keeps its node from being idle
        self.number = 0  # its place in the arrays of `Usage`
        self.pods = self.ended = 0  # all of them, and those finished or being deleted
        self.unready = 0  # of the others, those that are unbound or not Ready
        self.nodes: dict[str, int] = {}  # node -> pods there that hold resources
        self.leaving: dict[str, int] = {}  # those of them that are being deleted

    def keeps_node_busy(self, cutoff: int) -> bool:
        return not self.role and not self.rules.is_expendable(cutoff)

    def slim(self) -> Json:
        fields = (
            "labels",
            "owner",
            "role",
            "workload",
            "gang",
            "protected",
            "claims",
            "device_claims",
            "moving",
            "broken",
        )
        return {name: value for name in fields if (value := getattr(self, name))} | {
            "namespace": self.namespace,
            "requests": dict(self.requests),
            "rules": orjson.loads(self.rules.source),
        }

    @property
    def owner_name(self) -> str | None:
        return (self.owner and f"{self.owner['kind'].lower()}/{self.namespace}/{self.owner['name']}") or None


# Waiting pods that differ only in name and age: shape, gates, message, nominated node.
Cohort = tuple[Shape, tuple[str, ...], str | None, str]


class WaitingPod(NamedTuple):
    """An unbound pod. The field order sorts the oldest first."""

    created: int
    key: str
    uid: str
    for_node: str  # the node that a daemon's pod was made for
    shape: Shape
    gates: tuple[str, ...]
    message: str | None  # None until the scheduler has refused it
    nominated: str

    @property
    def cohort(self) -> Cohort:
        return self[4:]


@dataclass(slots=True)
class Node:
    name: str
    uid: str
    created: int
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    allocatable: dict[str, int]
    ready: str
    ready_changed: int
    cordoned: bool
    protected: bool
    installed: dict[str, int] = field(default_factory=dict)  # devices, where not all of them are healthy
    broken: str = ""  # why it is set aside
    marked: bool = False  # it has our taint for nodes that are to be emptied

    @classmethod
    def read(cls, slim: Json) -> Node:
        fields = {name: value for name, value in slim.items() if name not in ("kind", "key")}
        fields["labels"] = slim["labels"] | {NODE_NAME: slim["key"]}
        fields["taints"] = tuple(Taint(**taint) for taint in slim["taints"])
        return cls(slim["key"], **fields)

    def slim(self) -> Json:
        fields = {name: getattr(self, name) for name in self.__slots__ if name != "name"}
        return fields | {"kind": "Node", "key": self.name, "taints": [taint._asdict() for taint in self.taints]}

    def set_aside(self, cause: str, keep: Iterable[str | None]) -> Node:
        labels = {key: self.labels[key] for key in (NODE_NAME, HOSTNAME, *keep) if key and key in self.labels}
        return replace(self, labels=labels, taints=(), allocatable={}, installed={}, cordoned=True, broken=cause)

    @property
    def zone(self) -> str:
        return self.labels.get(ZONE) or self.labels.get(LEGACY_ZONE, "")

    @property
    def is_control_plane(self) -> bool:
        marks = [*self.labels.items(), *(taint[:2] for taint in self.taints)]
        return any(_is_control_role(key, value) for key, value in marks if "role" in key or "controlplane" in key)

    def is_same_machine(self, other: Node) -> bool:
        """Machines of one type report slightly different memory."""
        types = self.labels.get(INSTANCE_TYPE), other.labels.get(INSTANCE_TYPE)
        if all(types):
            return types[0] == types[1]
        sizes = ((self.allocatable.get(name, 0), other.allocatable.get(name, 0)) for name in ("cpu", "memory"))
        return all(abs(own - theirs) <= 0.15 * own for own, theirs in sizes)


def _is_control_role(key: str, value: str) -> bool:
    """As in `node-role.kubernetes.io/control-plane`, or the older `kubernetes.io/role=master`."""
    domain, _, name = key.rpartition("/")
    if not domain.endswith("kubernetes.io") or value == "false":
        return False
    return (value if name == "role" else name) in _CONTROL_ROLES or name.endswith("-controlplane")
