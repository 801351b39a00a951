"""Explains waiting Kueue Workloads, and sums up the queues."""

from collections.abc import Iterator

from pipeline.diagnose.workload_fields import entries
from pipeline.diagnose.workloads import summarise_workload
from pipeline.explain.items import Item
from pipeline.model.base import Json, some
from pipeline.model.tables import Tables

_HELP = {
    "waiting_for_quota": "no node helps: quota is {short} short",
    "exceeds_quota": "no node helps: it can never fit; raise the quota by {short}, or ask for less",
    "no_matching_flavor": (
        "no node helps: add a matching flavor to its ClusterQueue, or change its selector or tolerations"
    ),
    "topology": "free or add nodes within one topology domain, or relax its topology request",
    "queue_missing": "no node helps: create the queue {queue}, or fix the queue-name label",
    "queue_stopped": "no node helps: make the queue {queue} active again",
    "admission_check": "the controller of admission check {check} must answer Ready",
    "preempted": "no node helps: it is queued again, behind work of higher priority",
    "deactivated": "no node helps: set spec.active to true on the Workload",
    "gated": "no node helps: whoever holds it must release it",
    "misconfigured": "no node helps: fix the job, or its queue's rules",
    "pods_not_ready": "find why admitted pods do not become ready",
    "not_evaluated": "check that Kueue is running",
}


def _summaries(tables: Tables) -> list[tuple[Json, Json]]:
    found = (
        (workload, summarise_workload(workload["object"])) for _, workload in sorted(tables.objects["Workload"].items())
    )
    return [(workload, summary) for workload, summary in found if summary]


def _subject(workload: Json) -> str:
    owner, namespace = workload["owner"], workload["key"].partition("/")[0]
    return f"{owner['kind'].lower()}/{namespace}/{owner['name']}" if owner else f"workload/{workload['key']}"


def _local_queue(workload: Json) -> str:
    return f"{workload['key'].partition('/')[0]}/{workload['object']['spec'].get('queueName', '')}"


class _Holders:
    """A waiting Workload names only its LocalQueue; admitted ones show which ClusterQueue is behind that."""

    def __init__(self, summaries: list[tuple[Json, Json]]) -> None:
        self._cluster_queue: dict[str, str] = {}
        self._holding: dict[tuple[str | None, str, str], list[str]] = {}
        for workload, summary in summaries:
            admission = workload["object"]["status"].get("admission") or {}
            if queue := admission.get("clusterQueue"):
                self._cluster_queue[_local_queue(workload)] = queue
            for assignment in entries(admission, "podSetAssignments") if summary["phase"] != "finished" else ():
                for resource, flavor in (assignment.get("flavors") or {}).items():
                    holder = f"{_subject(workload)} ({(assignment.get('resourceUsage') or {}).get(resource, '?')})"
                    for scope in {queue, None}:
                        self._holding.setdefault((scope, flavor, resource), []).append(holder)

    def of(self, workload: Json, cause: Json) -> list[str]:
        queue = self._cluster_queue.get(_local_queue(workload))
        return self._holding.get((queue, cause["flavor"], cause["resource"])) or self._holding.get(
            (None, cause["flavor"], cause["resource"]), []
        )


def workload_items(tables: Tables) -> Iterator[Item]:
    summaries = _summaries(tables)
    holders = _Holders(summaries)
    for workload, summary in summaries:
        if not (cause := summary["cause"]):
            continue
        short = " ".join(filter(None, (cause["amount"] or "some", cause["resource"])))
        text = cause["reason"]
        if cause["code"] == "waiting_for_quota" and cause["amount"]:
            text = f"queue {cause['queue']} needs {short} more in flavor {cause['flavor']}"
        if held := holders.of(workload, cause) if cause["code"] == "waiting_for_quota" else None:
            text += f"; held by {some(held)}"
        advice = _HELP.get(cause["code"], "read the Workload's conditions").format(**cause, short=short)
        if summary["active"] is False and cause["code"] != "deactivated":
            advice = _HELP["deactivated"]
        details = [
            f"workload {workload['key']}: {cause['reason']}",
            *(f"held by {holder}" for holder in (held or ())[:20]),
        ]
        yield Item(
            _subject(workload),
            "queued",
            cause["code"],
            text,
            advice,
            since=workload["created"],
            details=details,
            also_known_as=[f"workload/{workload['key']}"],
        )


def queue_rows(tables: Tables) -> list[Json]:
    rows: dict[str, Json] = {}
    for workload, summary in _summaries(tables):
        name = _local_queue(workload)
        row = rows.setdefault(name, {"queue": name, "admitted": 0, "waiting": 0, "causes": {}})
        row["admitted"] += summary["phase"] == "admitted"
        if cause := summary["cause"]:
            row["waiting"] += 1
            row["causes"][cause["code"]] = row["causes"].get(cause["code"], 0) + 1
    return [row for _, row in sorted(rows.items())]
