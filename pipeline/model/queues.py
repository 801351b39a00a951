"""Answers questions about Kueue's set-up from a cluster's tables. Any of its objects may be missing."""

from pipeline.model.base import Json
from pipeline.model.config import Policy
from pipeline.model.names import is_our_controller
from pipeline.model.tables import Tables

_DEEPEST_COHORT = 20  # Kueue stores cycles too.


def local_queue(workload: Json) -> str:
    return f"{workload['key'].partition('/')[0]}/{workload['object']['spec'].get('queueName', '')}"


class Queues:
    def __init__(self, tables: Tables) -> None:
        self._objects = tables.objects

    def name_for(self, workload: Json) -> str:
        """Its ClusterQueue."""
        admitted_to: str = (workload["object"]["status"].get("admission") or {}).get("clusterQueue", "")
        return admitted_to or self._parent("LocalQueue", local_queue(workload))

    def _parent(self, kind: str, name: str) -> str:
        return str(self._objects[kind].get(name, {}).get("parent", ""))

    def family(self, queue: str) -> str:
        """The same for ClusterQueues that can borrow from each other."""
        cohort = self._parent("ClusterQueue", queue)
        for _ in range(_DEEPEST_COHORT):
            cohort = self._parent("Cohort", cohort) or cohort
        return f"cohort/{cohort}" if cohort else queue

    def quota_groups(self, queue: str) -> list[list[Json]]:
        """For each set of resources, its flavors' quotas in the order in which Kueue tries them."""
        return list(self._objects["ClusterQueue"].get(queue, {}).get("quotas", ()))

    def flavors(self, queue: str) -> list[str]:
        return [quota["flavor"] for group in self.quota_groups(queue) for quota in group]

    def controller(self, check: str) -> str | None:
        known = self._objects["AdmissionCheck"].get(check)
        return known["controller"] if known else None

    def our_checks(self, policy: Policy) -> set[str]:
        """Those in the config, unless they belong to another controller."""
        controllers = {check: self.controller(check) for check in policy.admission_checks}
        return {check for check, own in controllers.items() if own is None or is_our_controller(own)}

    def setup(self, queue: str) -> list[Json | None]:
        """The objects that decide which flavor a Workload of this queue gets."""
        return [
            self._objects["ClusterQueue"].get(queue),
            *map(self._objects["ResourceFlavor"].get, self.flavors(queue)),
        ]
