"""Workloads of topology-aware queues, which get no quota until Kueue sees nodes with room for them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from pipeline.diagnose.workload_cause import flavors_short_of_quota, waits_for_topology
from pipeline.diagnose.workload_fields import Conditions, field, string
from pipeline.model.base import Json
from pipeline.model.names import KUEUE_ONLY_FLAVOR
from pipeline.model.queues import Queues
from pipeline.model.tables import Tables
from pipeline.sizing.demand.workload_pods import assignments_of, total_requests, usage_of

# By ClusterQueue, flavor and resource.
Usage = Counter[tuple[str, str, str]]


def _reserved(workloads: Iterable[tuple[Json, Conditions]], queues: Queues) -> Usage:
    usage: Usage = Counter()
    for workload, _ in workloads:
        for assignment in assignments_of(workload):
            amounts = usage_of(assignment)
            for resource, flavor in (assignment.get("flavors") or {}).items():
                usage[queues.name_for(workload), flavor, resource] += amounts.get(resource, 0)
    return usage


def _queue_order(workload: Json) -> tuple[int, int, str]:
    return -(field(int, workload["object"], "spec", "priority") or 0), workload["created"], workload["key"]


def awaiting_domains(
    unfinished: list[tuple[Json, Conditions]], tables: Tables, was_held: Callable[[Json], bool]
) -> Iterator[tuple[Json, list[str]]]:
    """Each with the flavors that it could have.

    Kueue has found that each alone would get quota. Beyond a queue's first, they count only while its nominal quota
    holds them all. One that cannot get nodes takes none of it.
    """
    aware = {name for name, flavor in tables.objects["ResourceFlavor"].items() if flavor.get("topology")}
    waiting = [entry for entry in unfinished if waits_for_topology(entry[1])] if aware else []
    queues, served = Queues(tables), set[str]()
    usage = _reserved(unfinished if waiting else (), queues)
    for workload, conditions in sorted(waiting, key=lambda entry: _queue_order(entry[0])):
        queue, totals = queues.name_for(workload), total_requests(workload)
        only = string(workload["object"], "metadata", "annotations", KUEUE_ONLY_FLAVOR)
        possible = (aware & {only} if only else aware) - flavors_short_of_quota(conditions)
        quotas = [quota for group in queues.quota_groups(queue) for quota in group if quota["flavor"] in possible]
        if queue in served:
            quotas = [
                quota
                for quota in quotas
                if all(
                    usage[queue, quota["flavor"], name] + totals[name] <= most
                    for name, most in quota["amounts"].items()
                )
            ]
        if quotas and workload["object"]["spec"].get("active") is not False:
            if not was_held(workload):
                served.add(queue)
                usage.update({(queue, quotas[0]["flavor"], name): amount for name, amount in totals.items()})
            yield workload, [quota["flavor"] for quota in quotas]
