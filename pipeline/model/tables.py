"""One cluster's objects, with indexes that every change keeps up to date."""

import sys
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from pipeline.model.base import MALFORMED, Json, bump, clip, describe_malformed
from pipeline.model.hardware import HARDWARE_KINDS, HardwareIndex
from pipeline.model.objects import Cohort, Node, PodTerm, Port, Shape, WaitingPod
from pipeline.model.selectors import LabelIndex
from pipeline.model.slim_objects import SLIMMERS
from pipeline.model.storage import STORAGE_KINDS, Storage
from pipeline.model.usage import Load, Usage

# uid, shape, node ("" if unbound) and state ("", "deleting" or "finished")
PodRow = tuple[str, Shape, str, str]

# Index entries that are no labels. No real label key has a space.
OWNER = "owner uid"
WORKLOAD = "kueue workload"
GANG = "pod gang"
ROLE = "pod role"


def _index_entries(shape: Shape) -> dict[str, str]:
    extra = {OWNER: shape.owner and shape.owner["uid"], WORKLOAD: shape.workload, GANG: shape.gang, ROLE: shape.role}
    return shape.labels | {key: value for key, value in extra.items() if value}


def _read_shape(change: Json) -> Shape:
    """A record's schema does not look inside a shape's rules."""
    try:
        return Shape(change)
    except MALFORMED as error:
        kept = {field: change[field] for field in ("key", "namespace", "owner", "requests") if field in change}
        return Shape({"namespace": "", "requests": {"pods": 1}} | kept | {"broken": clip(describe_malformed(error))})


class Tables:
    def __init__(self, expendable_cutoff: int) -> None:
        self.expendable_cutoff = expendable_cutoff
        self.nodes: dict[str, Node] = {}
        self.pods: dict[str, PodRow] = {}
        self.shapes: dict[str, Shape] = {}
        self.objects: dict[str, dict[str, Json]] = {kind: {} for kind in SLIMMERS if kind != "Node"}

        self.waiting: dict[str, WaitingPod] = {}
        self.cohorts: dict[Cohort, list[WaitingPod]] = {}  # each with its oldest pod first
        self.loads: dict[str, Load] = {}
        self.usage = Usage(self.loads)
        self.unoccupied: set[str] = set()  # nodes without a pod that keeps them busy
        self.shape_index: LabelIndex[Shape] = LabelIndex()
        self.repelling: dict[PodTerm, set[Shape]] = {}
        self.attracting: dict[PodTerm, set[Shape]] = {}
        self.unready: set[str] = set()  # bound pods
        self.listening: dict[Port, set[Shape]] = {}
        self.expendable: set[Shape] = set()
        self.claim_users: dict[str, int] = {}  # by volume claim: pods that have not finished
        self.storage = Storage(self.objects)
        self.hardware = HardwareIndex(self.objects)
        self.set_aside: dict[str, str] = {}  # by subject, as in pod/shop/web: the cause
        self.stand_ins: dict[tuple[str, str], Json] = {}  # by kind and key, for kinds other than pods and nodes

        # What happened since the engine last looked.
        self.changed_nodes: dict[str, Node | None] = {}  # each as it was before
        self.changed_workloads: set[str] = set()
        self.occupied_nodes: set[str] = set()
        self.newly_set_aside: list[str] = []
        self.templates_changed = False
        self.gangs_changed = False
        self.newly_refused = False

    def apply(self, changes: Iterable[Json]) -> None:
        for change in changes:
            kind, key = change["kind"], change["key"]
            if kind == "Pod":
                self._apply_pod(key, change)
            elif kind == "Shape":
                self._apply_shape(key, change)
            else:
                self._apply_other(kind, key, change)

    def _apply_other(self, kind: str, key: str, change: Json) -> None:
        if "broken" in change or self.set_aside:
            self._note_set_aside(f"{kind.lower()}/{key}", change.get("broken", ""))
        if kind == "Node":
            self.changed_nodes.setdefault(key, self.nodes.get(key))
            if "gone" in change:
                self.nodes.pop(key, None)
                self.unoccupied.discard(key)
                if key not in self.loads:
                    self.usage.release(key)
            else:
                self.nodes[key] = Node.read(change)
                if key not in self.loads or not self.loads[key].busy:
                    self.unoccupied.add(key)
            return
        self.stand_ins.pop((kind, key), None)
        if "broken" in change:
            self.stand_ins[kind, key], change = change, {"kind": kind, "key": key, "gone": True}
        if kind in STORAGE_KINDS:
            self.templates_changed |= self.storage.apply(change)
            return
        if kind in HARDWARE_KINDS:
            self.templates_changed |= self.hardware.apply(change)
            return
        self.templates_changed |= kind == "DaemonSet"
        self.gangs_changed |= kind in ("Workload", "ProvisioningRequest")
        if kind == "Workload":
            self.changed_workloads.add(key)
        if "gone" in change:
            self.objects[kind].pop(key, None)
        else:
            self.objects[kind][key] = change

    def _note_set_aside(self, subject: str, cause: str) -> None:
        if not cause:
            self.set_aside.pop(subject, None)
        elif subject not in self.set_aside:
            self.newly_set_aside.append(subject)
        if cause:
            self.set_aside[subject] = cause

    def forget_news(self) -> None:
        self.changed_nodes, self.changed_workloads, self.occupied_nodes = {}, set(), set()
        self.newly_set_aside = []
        self.templates_changed = self.gangs_changed = self.newly_refused = False

    def as_changes(self) -> Iterator[Json]:
        """The changes that rebuild these tables."""
        yield from ({"kind": "Shape", "key": key, **shape.slim()} for key, shape in self.shapes.items())
        yield from (node.slim() for node in self.nodes.values())
        yield from self.stand_ins.values()
        for objects in self.objects.values():
            yield from objects.values()
        for key, (uid, shape, node, state) in self.pods.items():
            change: Json = {"kind": "Pod", "key": key, "uid": uid, "shape": shape.id, "node": node}
            if state:
                change["state"] = state
            elif key in self.unready:
                change["unready"] = True
            elif not node:
                pod = self.waiting[key]
                waiting: Json = {
                    "created": pod.created,
                    "gates": pod.gates,
                    "message": pod.message,
                    "nominated": pod.nominated,
                    "for_node": pod.for_node,
                }
                change |= waiting
            yield change

    def _apply_pod(self, key: str, change: Json) -> None:
        if before := self.pods.pop(key, None):
            self._count(before, -1)
            if self.unready and key in self.unready:
                self.unready.remove(key)
                before[1].unready -= 1
            elif not before[2] and (pod := self.waiting.pop(key, None)):
                before[1].unready -= 1
                cohort = self.cohorts[pod.cohort]
                del cohort[bisect_left(cohort, pod)]
                if not cohort:
                    del self.cohorts[pod.cohort]
        if "gone" in change:
            if self.set_aside:
                self._note_set_aside(f"pod/{key}", "")
            return
        shape, node, state = self.shapes[change["shape"]], change.get("node", ""), change.get("state", "")
        if load := self.loads.get(node):
            node = load.node  # All of a node's pods share one copy of its name.
        self.pods[key] = row = (change["uid"], shape, node, state)
        self._count(row, 1)
        if shape.broken or self.set_aside:
            self._note_set_aside(f"pod/{key}", "" if state == "finished" else shape.broken)
        if "unready" in change and node and not state:
            self.unready.add(key)
            shape.unready += 1
        elif not node and not state:
            shape.unready += 1
            message = change.get("message")
            pod = WaitingPod(
                change.get("created", 0),
                key,
                change["uid"],
                change.get("for_node", ""),
                shape,
                tuple(change.get("gates", ())),
                message and sys.intern(message),
                change.get("nominated", ""),
            )
            self.waiting[key] = pod
            insort(self.cohorts.setdefault(pod.cohort, []), pod)
            self.newly_refused |= message is not None

    def _count(self, row: PodRow, step: int) -> None:
        _, shape, node, state = row
        shape.pods += step
        if state:
            shape.ended += step
        if shape.claims and state != "finished":
            for name in shape.claims:
                bump(self.claim_users, f"{shape.namespace}/{name}", step)
        if not node or state == "finished":
            return
        if (load := self.loads.get(node)) is None:
            load = self.loads[node] = Load(node, self.usage.slot_of(node))
        self.usage.note(load.slot, shape, step)
        if count := load.shapes.get(shape, 0) + step:
            load.shapes[shape] = shape.nodes[node] = count
        else:
            del load.shapes[shape], shape.nodes[node]
            if not load.shapes:
                del self.loads[node]
                if node not in self.nodes:
                    self.usage.release(node)
        if state:
            bump(shape.leaving, node, step)
        if shape.busy or state:
            if not load.busy:
                self.occupied_nodes.add(node)
                self.unoccupied.discard(node)
            load.busy += step
            if not load.busy and node in self.nodes:
                self.unoccupied.add(node)
        if shape.role:
            self.templates_changed = True

    def _apply_shape(self, key: str, change: Json) -> None:
        if "gone" in change:
            shape = self.shapes.pop(key)
            self.usage.remove_shape(shape)
            self.shape_index.remove(shape, _index_entries(shape))
            self.expendable.discard(shape)
            _unlist(self.repelling, shape.rules.anti_affinity, shape)
            _unlist(self.attracting, shape.rules.affinity, shape)
            _unlist(self.listening, shape.rules.ports, shape)
        elif key not in self.shapes:
            self.shapes[key] = shape = _read_shape(change)
            self.usage.add_shape(shape)
            self.shape_index.add(shape, _index_entries(shape))
            shape.busy = shape.keeps_node_busy(self.expendable_cutoff)
            if not shape.role and not shape.busy:
                self.expendable.add(shape)
            for term in shape.rules.anti_affinity:
                self.repelling.setdefault(term, set()).add(shape)
            for term in shape.rules.affinity:
                self.attracting.setdefault(term, set()).add(shape)
            for port in shape.rules.ports:
                self.listening.setdefault(port, set()).add(shape)


def _unlist[K](index: dict[K, set[Shape]], keys: Iterable[K], shape: Shape) -> None:
    for key in set(keys):
        index[key].remove(shape)
        if not index[key]:
            del index[key]
