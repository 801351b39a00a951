"""Emits a `diagnosis` when what is known of a pod or Workload changes."""

from collections.abc import Iterable

from pipeline.diagnose.messages import classify_message
from pipeline.diagnose.workloads import summarise_workload
from pipeline.engine.containment import describe
from pipeline.engine.memory import Memory, Told
from pipeline.engine.output import Output
from pipeline.model.base import MALFORMED, Json
from pipeline.model.events import Diagnosis, Ending
from pipeline.model.objects import WaitingPod
from pipeline.model.slim import digest
from pipeline.model.tables import Tables
from pipeline.model.teams import team_of
from pipeline.model.times import SECOND, format_time
from pipeline.sizing import Plan
from pipeline.sizing.cluster.history import Clock
from pipeline.sizing.demand.groups import Verdict
from pipeline.sizing.demand.workload_pods import total_requests

# Every pod is unbound for a moment; only one that no scheduler picks up is news.
UNTRIED_GRACE = 10 * SECOND


def _diagnosis(out: Output, kind: str, key: str, told: Told, ended: Ending | None = None) -> Diagnosis:
    """With the fields that pods and Workloads share. One that has ended keeps its code, to sum time waited by cause."""
    return {
        **out.envelope(),
        "kind": "diagnosis",
        "subject": f"{kind}/{key}",
        "namespace": key.partition("/")[0],
        "uid": told.uid,
        "owner": told.owner,
        "source": "scheduler" if kind == "pod" else "kueue",
        "pending": told.since is not None and not ended,
        "since": format_time(told.since) if told.since else None,
        "waited_seconds": max(0, out.ts - told.since) / SECOND if ended and told.since else None,
        "ended": ended,
        "code": told.code,
        "reason": None,
        "verdict": None,
        "pool": told.pool,
        "total_nodes": None,
        "reasons": [],
        "queue": None,
        "cause": None,
        "workload": None,
        "requests": told.requests,
        "labels": told.labels,
    }


def _pod_ending(key: str, told: Told, tables: Tables) -> Ending:
    uid, _, node, state = tables.pods.get(key) or (None, None, "", "")
    return "deleted" if uid != told.uid else "bound" if node else "finished" if state == "finished" else "deleted"


def _tell_pod(memory: Memory, out: Output, pod: WaitingPod, team: dict[str, str], verdict: Verdict, key: str) -> None:
    message = classify_message(pod.message or "")
    told = memory.pods[pod.key] = Told(pod.uid, key, pod.created or out.ts, pod.shape.owner_name, verdict.code)
    told.pool, told.requests, told.labels = verdict.pool, pod.shape.amounts, team
    event = _diagnosis(out, "pod", pod.key, told)
    event["verdict"], event["reason"] = verdict.name, verdict.reason
    event["total_nodes"], event["reasons"] = message.total_nodes, list(message.reasons)
    out.emit(event)


def diagnose_pods(
    memory: Memory, tables: Tables, team_labels: list[str], plan: Plan, clock: Clock, most: int, out: Output
) -> bool:
    """Returns whether all were told. The rest wait for the next round, so that a burst holds up no other cluster."""
    most += len(out.events)
    waiting = tables.waiting
    for key in sorted(key for key, told in memory.pods.items() if key not in waiting or waiting[key].uid != told.uid):
        if len(out.events) >= most:
            return False
        told = memory.pods.pop(key)
        out.emit(_diagnosis(out, "pod", key, told, _pod_ending(key, told, tables)))
    for verdict, pods in plan.verdicts():
        keys: dict[str | None, str] = {}
        for pod in pods:
            if pod.message not in keys:
                keys[pod.message] = " ".join((verdict.name, verdict.code, *classify_message(pod.message or "").classes))
            last = memory.pods.get(pod.key)
            # A round that had no time for a pod has learnt nothing new of it.
            if last and (last.key == keys[pod.message] or verdict.code == "work_budget"):
                continue
            if (
                not last
                and verdict.name == "not_tried"
                and not clock.passed(clock.moment_of(pod.created), UNTRIED_GRACE)
            ):
                continue
            if len(out.events) >= most:
                return False
            team = team_of(pod.shape.namespace, pod.shape.labels, team_labels, tables)
            _tell_pod(memory, out, pod, team, verdict, keys[pod.message])
    return True


def diagnose_workloads(
    memory: Memory, tables: Tables, team_labels: list[str], keys: Iterable[str], out: Output
) -> None:
    for key in sorted(keys):
        workload, last = tables.objects["Workload"].get(key), memory.workloads.get(key)
        if last and (workload is None or workload["uid"] != last.uid):
            del memory.workloads[key]
            if last.since is not None:
                out.emit(_diagnosis(out, "workload", key, last, "deleted"))
            last = None
        try:
            summary = workload and summarise_workload(workload["object"])
            if workload and summary and not (last and last.key == digest(summary)):
                shape: Json = next((own["shape"] for own in workload["pod_sets"] if own["shape"]), {})
                team = team_of(key.partition("/")[0], shape.get("labels", {}), team_labels, tables)
                _tell_workload(memory, out, workload, team, summary, last)
        except MALFORMED as error:
            out.reject("engine_error", describe(error), f"workload/{key}")


def _tell_workload(
    memory: Memory, out: Output, workload: Json, team: dict[str, str], summary: Json, last: Told | None
) -> None:
    key, cause, owner = workload["key"], summary["cause"], workload["owner"]
    # A Workload that was admitted before starts a new wait when it is evicted.
    since = (last.since or out.ts if last else workload["created"] or out.ts) if cause else None
    owner_name = owner and f"{owner['kind'].lower()}/{key.partition('/')[0]}/{owner['name']}"
    code = cause and cause["code"]
    if code == "not_evaluated" and last and last.since is not None:
        code = last.code  # Between its last check and its admission, Kueue gives no cause.
    told = memory.workloads[key] = Told(workload["uid"], digest(summary), since, owner_name, code)
    told.requests, told.labels = dict(total_requests(workload)), team
    if not cause and last and last.since is not None:
        event = _diagnosis(out, "workload", key, last, summary["phase"])
    else:
        event = _diagnosis(out, "workload", key, told)
    event["workload"], event["queue"] = summary, workload["object"]["spec"].get("queueName")
    event["cause"], event["reason"] = cause, cause and cause["reason"]
    out.emit(event)


def close_all(memory: Memory, out: Output) -> None:
    for kind, subjects in (("pod", memory.pods), ("workload", memory.workloads)):
        for key, told in sorted(subjects.items()):
            if told.since is not None:
                out.emit(_diagnosis(out, kind, key, told, "retired"))
