"""Which pods a Kueue Workload has, and which it will have."""

from collections import Counter
from contextlib import suppress

from pipeline.diagnose.workload_fields import Conditions, entries, field, string
from pipeline.model.base import MALFORMED, Json
from pipeline.model.names import KUEUE_GROUP, KUEUE_REPLACES, KUEUE_SLICE
from pipeline.model.objects import Shape
from pipeline.model.quantity import MAX_AMOUNT, parse_resources, to_amounts
from pipeline.model.tables import OWNER, WORKLOAD, Tables
from pipeline.sizing.demand.future_pods import PodSet, with_rules

# Kueue's count of these includes LimitRange defaults and RuntimeClass overhead. It may rename or leave out others.
_ADJUSTED = ("cpu", "memory", "ephemeral-storage")


class MissingFlavor(LookupError):
    pass


def owner_uids(workload: Json) -> list[str]:
    return [owner["uid"] for owner in workload["object"]["metadata"]["ownerReferences"] if owner.get("uid")]


def parent_of(workload: Json, tables: Tables) -> Json | None:
    """Under concurrent admission, a job's Workload has one child for each flavor."""
    for owner in workload["object"]["metadata"]["ownerReferences"]:
        if owner.get("kind") == "Workload" and str(owner.get("apiVersion")).startswith(f"{KUEUE_GROUP}/"):
            return tables.objects["Workload"].get(f"{workload['key'].partition('/')[0]}/{owner.get('name')}")
    return None


def shapes_of(workload: Json, tables: Tables) -> set[Shape]:
    """An elastic job gets a new Workload when it grows, and its pods go on naming the first."""
    workload = parent_of(workload, tables) or workload
    namespace, name = workload["key"].split("/", 1)
    earlier = (string(workload["object"], "metadata", "annotations", key) for key in (KUEUE_REPLACES, KUEUE_SLICE))
    names = {name, *(own.rpartition("/")[2] for own in earlier if own)}
    index = tables.shape_index
    named = {shape for own in names for shape in index.having(WORKLOAD, own) if shape.namespace == namespace}
    return named.union(*(index.having(OWNER, uid) for uid in owner_uids(workload)))


def is_stopped(workload: Json, conditions: Conditions) -> bool:
    """Whether Kueue, or the job's own end, is taking its pods away."""
    has_ended = conditions.is_true("Finished") and conditions.text("Finished", "reason") in ("Succeeded", "Failed")
    return has_ended or conditions.is_true("Evicted") or workload["object"]["spec"].get("active") is False


def total_requests(workload: Json) -> Counter[str]:
    totals: Counter[str] = Counter()
    for pod_set in filter(lambda own: own["shape"], workload["pod_sets"]):
        for name, amount in pod_set["shape"]["requests"].items():
            totals[name] = min(totals[name] + amount * max(0, pod_set["count"]), MAX_AMOUNT)
    return totals


def assignments_of(workload: Json) -> list[Json]:
    return entries(workload["object"], "status", "admission", "podSetAssignments")


def flavors_of(workload: Json) -> set[str]:
    """Those that Kueue has given to any of its pod sets."""
    return {name for own in assignments_of(workload) for name in (own.get("flavors") or {}).values()}


def usage_of(assignment: Json) -> dict[str, int]:
    with suppress(*MALFORMED):
        return to_amounts(parse_resources(assignment.get("resourceUsage")))
    return {}


def pod_sets_of(workload: Json, assignments: list[Json], tables: Tables) -> list[PodSet]:
    """With what Kueue adds for these assignments. Raises `MissingFlavor`."""
    by_name = {assignment["name"]: assignment for assignment in assignments}
    return [_pod_set(own, by_name.get(own["name"], {}), tables) for own in workload["pod_sets"]]


def _pod_set(pod_set: Json, assignment: Json, tables: Tables) -> PodSet:
    assigned = field(int, assignment, "count")
    count = max(0, pod_set["count"] if assigned is None else min(assigned, pod_set["count"]))
    shape = pod_set["shape"]
    if shape is not None and count:
        requests, usage = shape["requests"], usage_of(assignment)
        each = {name: usage.get(name, 0) // (assigned or count) for name in _ADJUSTED}
        shape = shape | {"requests": requests | {k: v for k, v in each.items() if v > requests.get(k, 0)}}
        for name in sorted(set((assignment.get("flavors") or {}).values())):
            if (flavor := tables.objects["ResourceFlavor"].get(name)) is None:
                raise MissingFlavor(f"ResourceFlavor {name} is not in the input")
            shape = with_rules(shape, node_selector=flavor["node_selector"], tolerations=flavor["tolerations"])
    # Unless it puts that off, Kueue has chosen the nodes by the time that it reserves quota.
    is_placed = assignment.get("delayedTopologyRequest") == "Ready"
    return PodSet(pod_set["name"], shape, count, "" if is_placed else pod_set.get("domain", ""))
