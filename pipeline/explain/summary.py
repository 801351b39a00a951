"""Sums a cluster up for the fleet's table."""

from collections import Counter
from functools import reduce
from heapq import nsmallest

from pipeline.diagnose.messages import classify_message
from pipeline.engine.cluster import Cluster
from pipeline.engine.output import within_size
from pipeline.engine.problems import problems_of
from pipeline.explain.savings import figures
from pipeline.explain.workloads import queue_rows, workload_items
from pipeline.model import summary
from pipeline.model.base import clip
from pipeline.model.objects import WaitingPod
from pipeline.model.summary import Cause, Findings, PoolSummary, Summary, Waiter
from pipeline.model.times import SECOND, format_time
from pipeline.sizing import Plan
from pipeline.sizing.consolidate.worth import Worth, possible_savings
from pipeline.sizing.demand.groups import Verdict

STALE_AFTER = 15 * SECOND
MOST_WAITERS = 20
# Verdicts that do not mend by themselves, worst first.
NEEDS_A_PERSON = ("unfixable", "limited", "unknown")

NOTHING_FOUND: Findings = {
    "pools": [],
    "pending": [],
    "pending_by_class": {},
    "waiting": [],
    "queues": [],
    "gangs_held": {},
    "saving": None,
    "draining": 0,
    "given_back": 0,
}


def urgency(verdict: str) -> int:
    """Lower is worse."""
    return NEEDS_A_PERSON.index(verdict) if verdict in NEEDS_A_PERSON else len(NEEDS_A_PERSON)


def _waiting_pods(plan: Plan) -> list[Waiter]:
    by_owner: dict[tuple[str, str, object], tuple[Verdict, list[WaitingPod]]] = {}
    for verdict, pods in plan.verdicts():
        for pod in pods:
            key = pod.shape.owner_name or f"pod/{pod.key}", verdict.code, pod.shape.scheduling_fields
            by_owner.setdefault(key, (verdict, []))[1].append(pod)
    worst = nsmallest(MOST_WAITERS, by_owner.items(), lambda own: (urgency(own[1][0].name), -len(own[1][1]), own[0][0]))
    return [
        {
            "subject": subject,
            "verdict": verdict.name,
            "code": code,
            "reason": clip(verdict.reason),
            "pods": len(pods),
            "since": format_time(since) if (since := min(pod.created for pod in pods)) else None,
        }
        for (subject, code, _), (verdict, pods) in worst
    ]


def _waiting_jobs(cluster: Cluster) -> list[Waiter]:
    return [
        {
            "subject": item.subject,
            "verdict": item.verdict,
            "code": item.code,
            "reason": clip(item.cause),
            "pods": 0,
            "since": format_time(item.since) if item.since else None,
        }
        for item in workload_items(cluster.tables, {}, MOST_WAITERS)
    ]


def _causes(cluster: Cluster, plan: Plan) -> list[Cause]:
    pods: Counter[tuple[str, str]] = Counter()
    for verdict, own in plan.verdicts():
        pods[verdict.name, verdict.code] += len(own)
    jobs = Counter(("queued", told.code or "") for told in cluster.memory.workloads.values() if told.since is not None)
    counts = (*pods.most_common(), *jobs.most_common())
    return [{"verdict": verdict, "code": code, "count": count} for (verdict, code), count in counts]


def findings_of(cluster: Cluster, plan: Plan) -> Findings:
    inventory, state = plan.simulation.inventory, cluster.memory.history.consolidation
    savings = possible_savings(inventory, state)
    pools: list[PoolSummary] = [
        {
            **own.entry(),
            "price": own.pool.rules.price,
            "held_by": sorted({limit.code for limit in own.held}),
            "saving": figures(savings[name]) if name in savings else None,
        }
        for name, own in plan.pools.items()
    ]
    classes: Counter[str] = Counter()
    for (_, _, message, _), cohort in cluster.tables.cohorts.items():
        for name in classify_message(message or "").classes:
            classes[name] += len(cohort)
    return {
        "pools": pools,
        "pending": _causes(cluster, plan),
        "pending_by_class": classes,
        "waiting": [*_waiting_pods(plan), *_waiting_jobs(cluster)],
        "queues": queue_rows(cluster.tables),
        "gangs_held": Counter(held.code for held in cluster.memory.held_gangs.values()),
        "saving": figures(reduce(Worth.plus, savings.values(), Worth())) if state.found else None,
        "draining": len(state.run.go) if state.run else 0,
        "given_back": len(state.resting),
    }


def trouble_of(cluster: Cluster, now: int, is_behind: bool = False) -> str | None:
    link = cluster.link
    if not link.whole:
        return "cannot be watched" if link.trouble else "waiting for a listing"
    if not cluster.can_decide:
        return f"watch down: {', '.join(link.down)}"
    if not link.recording and now - link.ts > STALE_AFTER:
        return "agents behind" if is_behind else "cannot be watched" if link.trouble else "watcher silent"
    return None


def summary_of(cluster: Cluster, findings: Findings, now: int, trouble: str | None) -> Summary:
    link = cluster.link
    whole: Summary = {
        **findings,
        "truncated": False,
        "schema": summary.VERSION,
        "kind": "cluster",
        "cluster": cluster.name,
        "ts": format_time(now),
        "as_of": format_time(link.fresh_at) if link.fresh_at else None,
        "trouble": trouble,
        "trouble_detail": (trouble and link.trouble) or None,
        "problems": [{"code": code, "reason": reason} for code, reason in problems_of(cluster)],
        "watcher_version": "recording" if link.recording else link.version,
        "keys": link.trust.keys,
        "nodes": len(cluster.tables.nodes),
        "pods": len(cluster.tables.pods),
    }
    return within_size(whole)
