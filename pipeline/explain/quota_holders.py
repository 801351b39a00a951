"""Names the Workloads that hold the quota for which another waits."""

from pipeline.model.base import Json
from pipeline.model.quantity import format_amount
from pipeline.model.queues import Queues, local_queue
from pipeline.model.tables import Tables
from pipeline.sizing.demand.workload_pods import assignments_of, usage_of


def job_of(workload: Json) -> str:
    owner, namespace = workload["owner"], workload["key"].partition("/")[0]
    return f"{owner['kind'].lower()}/{namespace}/{owner['name']}" if owner else f"workload/{workload['key']}"


class Holders:
    def __init__(self, tables: Tables, unfinished: list[Json]) -> None:
        self._queues = queues = Queues(tables)
        # Without the LocalQueues, admitted Workloads still show which ClusterQueue is behind theirs.
        self._seen_behind = {local_queue(own): name for own in unfinished if (name := queues.name_for(own))}
        self._held: dict[tuple[str, str, str], dict[tuple[str, str], int]] = {}
        for workload in unfinished:
            queue = queues.name_for(workload)
            for assignment in assignments_of(workload):
                usage, holder = usage_of(assignment), (job_of(workload), queue)
                for resource, flavor in (assignment.get("flavors") or {}).items():
                    held = self._held.setdefault((queues.family(queue), flavor, resource), {})
                    held[holder] = held.get(holder, 0) + usage.get(resource, 0)

    def of(self, workload: Json, flavor: str, resource: str) -> list[str]:
        """In its queue and that queue's cohort, the largest first."""
        own = self._queues.name_for(workload) or self._seen_behind.get(local_queue(workload), "")
        held = self._held.get((self._queues.family(own), flavor, resource), {})
        return [
            f"{job} ({format_amount(resource, amount)}{'' if queue == own else f' in {queue}'})"
            for (job, queue), amount in sorted(held.items(), key=lambda entry: (-entry[1], entry[0]))
        ]
