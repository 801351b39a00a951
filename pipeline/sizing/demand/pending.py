"""Sorts unbound pods into groups, and settles those whose verdict needs no packing."""

from dataclasses import dataclass
from functools import cached_property

from pipeline.diagnose.messages import classify_message
from pipeline.model.base import some
from pipeline.model.config import Policy
from pipeline.model.names import KUEUE_POD_SET
from pipeline.model.objects import Cohort, Shape, WaitingPod
from pipeline.model.tables import Tables
from pipeline.sizing.cluster.history import Clock, History
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.demand.future_pods import FuturePods
from pipeline.sizing.demand.gangs import Gangs
from pipeline.sizing.demand.groups import FindNeeds, Gang, Group, Verdict


@dataclass(frozen=True)
class Demand:
    groups: list[Group]  # to be placed: highest priority first, then oldest
    settled: dict[Group, Verdict]  # their verdict is known already
    gangs: list[Gang]
    leaving: dict[Group, dict[str, int]]  # by node: running pods whose room a gang may count on

    @cached_property
    def to_buy_for(self) -> list[Group]:
        """A pod that is preempting only takes up room."""
        return [group for group in self.groups if not group.nominated]


def unwatched(kind: str) -> Verdict:
    return Verdict("unknown", "kind_unwatched", f"it depends on objects of the kind {kind}, which cannot be watched")


def _kinds_needed(shape: Shape) -> list[str]:
    rules = shape.rules
    return [
        *["Workload"] * bool(shape.workload or KUEUE_POD_SET in shape.labels),
        *["Namespace"] * any(term.namespace_selector for term in (*rules.affinity, *rules.anti_affinity)),
    ]


def _early_verdict(cohort: Cohort, tables: Tables, history: History, gangs: Gangs) -> Verdict | None:
    shape, gates, message, nominated = cohort
    if shape.broken:
        return Verdict("unknown", "unreadable_pod", f"it is set aside: {shape.broken}")
    if history.excluded and (cause := history.excluded.get(f"shape/{shape.id}")):
        return Verdict("unknown", "engine_error", f"it is set aside: {cause}")
    if gates:
        return Verdict("gated", "scheduling_gates", f"it waits on the scheduling gate {some(list(gates), 5)}")
    if gangs.has_workloads and gangs.is_stopped(shape):
        return Verdict(
            "gated", "workload_stopped", "its Workload is evicted, deactivated or over, so it will be deleted"
        )
    if message is None:
        return Verdict("not_tried", "not_tried", "no scheduler has reported on it yet")
    if classify_message(message).classes == ("QueueQuota",):
        return Verdict("gated", "queue_quota", "its scheduler holds it back for a queue's quota")
    if shape in tables.expendable:
        return Verdict(
            "expendable",
            "expendable",
            f"its priority {shape.rules.priority} is below the cutoff of {tables.expendable_cutoff}",
        )
    if nominated in tables.nodes:
        return Verdict("waiting_for_preemption", "nominated", f"the scheduler is preempting pods on {nominated} for it")
    if history.unwatched and (kind := next((k for k in _kinds_needed(shape) if k in history.unwatched), None)):
        return unwatched(kind)
    return None


def _selected_label_keys(tables: Tables, future: list[Group]) -> list[str]:
    """Labels that no rule looks at do not tell pods apart."""
    rules = {shape.rules for shape, *_ in tables.cohorts} | {group.shape.rules for group in future}
    terms = [
        *tables.repelling,
        *(t for r in rules for t in (*r.affinity, *r.anti_affinity, *(s.term for s in r.spread))),
    ]
    return sorted({requirement.key for term in terms for requirement in term.selector or ()})


def _rank(group: Group) -> tuple[int, bool, int, str]:
    priority = group.shape.rules.priority or 0
    return (-priority, not group.nominated, group.created, group.pods[0].key if group.pods else group.owner)


def _leaving(gangs: Gangs, find_needs: FindNeeds) -> dict[Group, dict[str, int]]:
    found = ((shape, nodes, find_needs(shape, "")) for shape, nodes in gangs.leaving() if nodes)
    return {Group.of(shape, () if isinstance(needs, Verdict) else needs, 0): nodes for shape, nodes, needs in found}


def find_demand(
    tables: Tables, inventory: Inventory, find_needs: FindNeeds, policy: Policy, history: History, clock: Clock
) -> Demand:
    gangs = Gangs(tables, FuturePods(tables, inventory, find_needs), policy, history, clock)
    future = gangs.future
    label_keys = _selected_label_keys(tables, future) if tables.cohorts else []
    alike: dict[object, Group] = {}  # each made of its first cohort
    further: dict[object, list[WaitingPod]] = {}
    settled: dict[Group, Verdict] = {}
    cohorts = list(tables.cohorts.items())
    if any(map(tables.storage.is_static, tables.storage.classes)):
        cohorts.sort(key=lambda entry: entry[1][0])  # The oldest pod gets the last free volume.
    for cohort, pods in cohorts:
        shape, _, message, nominated = cohort
        if shape.role:
            continue
        found = _early_verdict(cohort, tables, history, gangs) or find_needs(shape, message or "")
        if isinstance(found, Verdict):
            if found.name == "unfixable" and (gang := gangs.of(shape)):
                gang.has_unfixable = True
            reserved = nominated if found.name == "waiting_for_preemption" else ""
            settled[Group.waiting(pods.copy(), nominated=reserved)] = found
            continue
        gang = gangs.of(shape) if gangs.has_workloads or shape.gang else None
        labels = tuple(map(shape.labels.get, label_keys)) if label_keys else ()
        key: object = (
            (shape.scheduling_fields, found, gang, labels) if found or gang or labels else shape.scheduling_fields
        )
        if key in alike:
            further.setdefault(key, []).extend(pods)
        else:
            alike[key] = Group.waiting(pods.copy(), found, gang)
    for key, more in further.items():
        alike[key] = Group.waiting(sorted(alike[key].pods + more), alike[key].needs, alike[key].gang)
    groups = sorted([*alike.values(), *future, *(group for group in settled if group.nominated)], key=_rank)
    for group in groups:
        if group.gang:
            group.gang.groups.append(group)
    in_order = {group: settled[group] for group in sorted(settled, key=_rank)}
    found_gangs = [gang for _, gang in sorted(gangs.by_subject.items())]
    leaving = _leaving(gangs, find_needs) if any(gang.groups for gang in found_gangs) else {}
    return Demand(groups, in_order, found_gangs, leaving)
