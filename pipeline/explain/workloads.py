"""Explains waiting Kueue Workloads, and sums up the queues."""

from collections.abc import Iterator
from heapq import nsmallest

from pipeline.diagnose.workload_fields import entries, string
from pipeline.diagnose.workloads import summarise_workload
from pipeline.explain.items import Item
from pipeline.explain.pods import GENERAL_HELP, POD_HELP
from pipeline.explain.quota_holders import Holders, job_of
from pipeline.model.base import Json, some
from pipeline.model.queues import Queues, local_queue
from pipeline.model.summary import Queue
from pipeline.model.tables import Tables
from pipeline.sizing.report.standing import Standing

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
_GANG_HELP = {
    "capacity_ready": "nothing: it is about to be admitted",
    "nodes_booting": "nothing: its nodes are on their way",
    "taking_turns": "nothing: it starts after a gang with larger pods",
    "paused": "run fleetscale resume",
    "actuator_missing": "start the cluster's actuator, or read its log",
    "no_pool_fits": "no node helps: change what it asks for, or add a pool that offers it",
    "no_domain": "relax its topology request, or add a pool whose nodes are all in one such domain",
    "no_room": "wait for room, or use the class best-effort-atomic-scale-up",
    "other_check": "the controller of that admission check must answer Ready",
    "other_flavor": "nothing: it is tried if the preferred flavor has no nodes",
    "provision_timeout": "check the pool's provider",
    "template_missing": "create the PodTemplate",
}


def _summaries(tables: Tables) -> list[tuple[Json, Json]]:
    found = (
        (workload, summarise_workload(workload["object"])) for _, workload in sorted(tables.objects["Workload"].items())
    )
    return [(workload, summary) for workload, summary in found if summary]


def _check_message(workload: Json, check: str | None) -> str:
    checks = entries(workload["object"], "status", "admissionChecks")
    return next((string(own, "message") or "" for own in checks if own["name"] == check), "")


def _follow(item: Item, standing: Standing) -> None:
    """Puts what fleetscale knows of a gang's nodes in place of what Kueue says."""
    if standing.state == "unserved" or standing.code == "parked":
        item.details.append(standing.reason)
    else:
        item.cause, item.pool = standing.reason, standing.pool
        item.help = _GANG_HELP.get(standing.code) or POD_HELP.get(standing.code) or GENERAL_HELP


def workload_items(tables: Tables, standings: dict[str, Standing], most: int | None = None) -> Iterator[Item]:
    """`standings` are by subject. With `most`, only those that have waited longest."""
    summaries = _summaries(tables)
    holders = Holders(tables, [workload for workload, summary in summaries if summary["phase"] != "finished"])
    waiting = [entry for entry in summaries if entry[1]["cause"]]
    for workload, summary in nsmallest(most, waiting, lambda entry: entry[0]["created"]) if most else waiting:
        cause = summary["cause"]
        short = " ".join(filter(None, (cause["amount"] or "some", cause["resource"])))
        text, held = cause["reason"], []
        advice = _HELP.get(cause["code"], "read the Workload's conditions").format(**cause, short=short)
        if cause["code"] == "waiting_for_quota":
            if cause["amount"]:
                text = f"queue {cause['queue']} needs {short} more in flavor {cause['flavor']}"
            if held := holders.of(workload, cause["flavor"], cause["resource"]):
                text += f"; held by {some(held)}"
        elif cause["code"] == "admission_check" and summary["active"] is False:
            advice = "mend what the admission check names, then set spec.active to true on the Workload"
        elif cause["code"] == "admission_check" and (message := _check_message(workload, cause["check"])):
            text = f"admission check {cause['check']} says: {message}"
        elif summary["active"] is False:
            advice = _HELP["deactivated"]
        subject = f"workload/{workload['key']}"
        details = [f"workload {workload['key']}: {cause['reason']}", *(f"held by {holder}" for holder in held[:20])]
        item = Item(job_of(workload), "queued", cause["code"], text, advice, since=workload["created"], details=details)
        item.also_known_as = [subject]
        if subject in standings:
            _follow(item, standings[subject])
        yield item


def request_items(standings: dict[str, Standing]) -> Iterator[Item]:
    """ProvisioningRequests that no Workload made."""
    for subject, standing in standings.items():
        if subject.startswith("provisioningrequest/"):
            item = Item(subject, "queued", standing.code, standing.reason, "ask the autoscaler of that pool")
            _follow(item, standing)
            yield item


def queue_rows(tables: Tables) -> list[Queue]:
    rows: dict[str, Queue] = {}
    queues = Queues(tables)
    for workload, summary in _summaries(tables):
        name = local_queue(workload)
        row = rows.setdefault(name, {"queue": name, "cluster_queue": None, "admitted": 0, "waiting": 0, "causes": {}})
        row["cluster_queue"] = row["cluster_queue"] or queues.name_for(workload) or None
        row["admitted"] += summary["phase"] == "admitted"
        if cause := summary["cause"]:
            row["waiting"] += 1
            row["causes"][cause["code"]] = row["causes"].get(cause["code"], 0) + 1
    return [row for _, row in sorted(rows.items())]
