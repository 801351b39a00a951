"""One answer for each pending pod group or job of a cluster, and what would help."""

from dataclasses import asdict
from typing import NamedTuple

from pipeline.engine.cluster import Cluster
from pipeline.engine.problems import problems_of
from pipeline.explain.daemons import daemon_items
from pipeline.explain.guess import guess_note, with_guessed_pools
from pipeline.explain.items import Item
from pipeline.explain.pods import add_cause, pod_items
from pipeline.explain.savings import node_items
from pipeline.explain.startup import StartupTrouble
from pipeline.explain.workloads import request_items, workload_items
from pipeline.model.base import InputError, Json
from pipeline.model.times import SECOND, format_time
from pipeline.sizing import Plan
from pipeline.sizing.report.standing import Standing, standing_of

MOST_ITEMS = 200
# Checking every node for a group is the costly part, so only the first groups get it.
_MOST_NODE_CHECKS = 100_000
_MOST_POD_NAMES = 20
_SHORT_KINDS = {
    "po": "pod",
    "no": "node",
    "wl": "workload",
    "provreq": "provisioningrequest",
    "deploy": "deployment",
    "sts": "statefulset",
    "rs": "replicaset",
}


class Subject(NamedTuple):
    kind: str | None = None
    name: str | None = None
    namespace: str | None = None

    @classmethod
    def parse(cls, text: str | None, namespace: str | None) -> Subject:
        """`NAME`, `KIND/NAME` or `KIND/NAMESPACE/NAME`."""
        parts = text.split("/") if text else []
        if len(parts) > 3 or not all(parts):
            raise InputError(f"{text!r} is not a subject; write it like pod/NAME, job/NAME or workload/NAME")
        if len(parts) < 2:
            return cls(None, text or None, namespace)
        kind = parts[0].lower().partition(".")[0]
        return cls(
            _SHORT_KINDS.get(kind) or kind.removesuffix("s"), parts[-1], parts[1] if len(parts) == 3 else namespace
        )


def _standings(cluster: Cluster, plan: Plan) -> dict[str, Standing]:
    return {gang.subject: standing_of(plan, gang, cluster.memory.history) for gang in plan.gangs if gang.is_asking}


def plan_document(cluster: Cluster, plan: Plan) -> Json:
    pods = [
        {"pod": pod.key, "verdict": verdict.name, "pool": verdict.pool, "code": verdict.code, "reason": verdict.reason}
        for verdict, own in plan.verdicts()
        for pod in own
    ]
    return {
        "cluster": cluster.name,
        "now": format_time(cluster.link.ts),
        "pools": [pool.entry() | {"groups": pool.group_entries()} for pool in plan.pools.values()],
        "pods": sorted(pods, key=lambda pod: pod["pod"] or ""),
        "notes": [f"{gang.name} adds nothing: {gang.problem}" for gang in plan.gangs if gang.problem]
        + [
            f"{subject} gets no nodes: {own.reason}"
            for subject, own in _standings(cluster, plan).items()
            if own.is_held
        ]
        + [problem.reason for problem in problems_of(cluster) if problem.code != "gangs_held"],
    }


def _exists(cluster: Cluster, subject: Subject) -> bool:
    tables = cluster.tables
    names = {f"pod/{key}" for key in tables.pods} | {
        shape.owner_name for shape in tables.shapes.values() if shape.owner_name
    }
    names |= {f"workload/{key}" for key in tables.objects["Workload"]}
    return Item("//", "", "", "", "", also_known_as=list(names)).is_about(*subject)


def _pod_items(cluster: Cluster, plan: Plan, subject: Subject, most: int) -> list[Item]:
    """Largest first. Only those that will be shown get their cause."""
    plan.simulation.undo_to(0)
    pods = [entry for entry in list(pod_items(plan)) if entry[0].is_about(*subject)]
    pods.sort(key=lambda entry: (-entry[0].count, entry[0].since, entry[0].subject))
    for position, (item, group, verdict) in enumerate(pods[:most]):
        add_cause(
            item,
            plan,
            group,
            verdict,
            thorough=position < MOST_ITEMS and position * plan.simulation.registered <= _MOST_NODE_CHECKS,
        )
        past = cluster.memory.history.pool(item.pool or "")
        if verdict.name in ("needs_node", "waiting_for_node") and past.is_unanswered(cluster.memory.now):
            item.verdict, item.code = "limited", "actuator_missing"
            item.cause = f"it needs a new node of {item.pool}, and no actuator answers that decision"
            item.help = "start the cluster's actuator, or read its log"
    return [item for item, _, _ in pods]


def _items(
    cluster: Cluster, subject: Subject, startup: StartupTrouble | None, most: int
) -> tuple[list[Item], list[Item]]:
    """Those of pods, and the others."""
    if subject.kind == "node":
        return [], [] if cluster.memory.failure else node_items(cluster, subject.name or "")
    plan = None if cluster.memory.failure else cluster.plan()
    standings = _standings(cluster, plan) if plan else {}
    pods = _pod_items(cluster, plan, subject, most) if plan else []
    daemons = () if cluster.memory.failure else daemon_items(cluster.tables, cluster.inventory())
    others = [*daemons, *workload_items(cluster.tables, standings), *request_items(standings)]
    others += startup.items({item.subject for item in others}) if startup else []
    return pods, [item for item in others if item.is_about(*subject)]


def explain(cluster: Cluster, subject: Subject, startup: StartupTrouble | None = None, most: int = MOST_ITEMS) -> Json:
    cluster, guessed = with_guessed_pools(cluster)
    pods, others = _items(cluster, subject, startup, most)
    items = pods[:most] + others[:most]
    advice: dict[str, dict[str, None]] = {}
    for item in sorted(items, key=lambda item: (item.verdict != "needs_node", item.help.startswith("nothing"))):
        advice.setdefault(item.help, {})[item.subject] = None
    now = cluster.link.ts
    return {
        "cluster": cluster.name,
        "as_of": format_time(now),
        "stale": None if cluster.can_decide else ", ".join(cluster.link.down) or "waiting for a listing",
        "problems": [problem._asdict() for problem in problems_of(cluster)],
        "note": guessed and guess_note(guessed),
        "found": bool(items) or not subject.name or _exists(cluster, subject),
        "items": [
            {k: v for k, v in asdict(item).items() if k != "also_known_as"}
            | {
                "since": format_time(item.since) if item.since else None,
                "waited_seconds": max(0, now - item.since) // SECOND if item.since else None,
                "pods": item.pods[:_MOST_POD_NAMES],
            }
            for item in items
        ],
        "omitted": len(pods) + len(others) - len(items),
        "help": [{"what": what, "for": list(subjects)} for what, subjects in advice.items()],
    }
