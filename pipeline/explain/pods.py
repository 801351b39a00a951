"""Explains unbound pods from our own tables: the scheduler names only each node's first failed check."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.diagnose.messages import classify_message
from pipeline.explain.items import Item
from pipeline.model.base import plural
from pipeline.model.objects import WaitingPod
from pipeline.model.quantity import format_amount, format_resource
from pipeline.sizing import Plan
from pipeline.sizing.checks.base import Refusal
from pipeline.sizing.checks.node_rules import rule_refusals
from pipeline.sizing.demand.groups import Group, Verdict
from pipeline.sizing.report.pool_plan import verdict_runs
from pipeline.sizing.report.wording import missing_label
from pipeline.sizing.simulate.simulation import Simulation

POD_HELP = {
    "scheduling_gates": "no node helps: whoever set the gate must remove it",
    "queue_quota": "no node helps: raise the queue's quota, or wait",
    "not_tried": "check that its schedulerName is running",
    "expendable": "raise its priority, or lower expendable_cutoff",
    "nominated": "nothing: it starts when the preempted pods have ended",
    "room_being_freed": "nothing: it starts when the pods that are ending are gone",
    "workload_stopped": "nothing: Kueue deletes it",
    "room_exists": "nothing: the scheduler will retry it",
    "room_after_scale_up": "nothing more: it follows the pods that are getting nodes",
    "node_upcoming": "nothing: a node is on its way",
    "nodes_filling": "nothing: more nodes are bought within seconds, if it is left over",
    "no_template": "declare the pool's template in the config",
    "template_incomplete": "add what is missing to the pool's template",
    "external_pool": "ask that pool's provisioner",
    "max": "raise the pool's max",
    "max_nodes_total": "raise max_nodes_total",
    "backoff": "check the pool's provider; it is tried again after the backoff",
    "purchase_failed": "mend or delete the nodes that were bought for it, and check the pool's template",
    "checking_purchase": "nothing yet: a new node is being tried",
    "unreadable_pod": "make its spec smaller, or correct it; fleetscale buys no node for it",
    "engine_error": "report this as a bug; fleetscale buys no node for it",
    "kind_unwatched": "read the watcher's log, which has the API server's answer",
    "dra_claim": "give fleetscale the DRA objects, or declare the pool's devices in its template",
    "dra_unmodelled": "size its pool by hand, or with strategy: count; fleetscale buys no node for it",
    "dra_too_costly": "simplify its claims; fleetscale buys no node for it",
    "cel_error": "correct the selector, as the scheduler fails on it too",
    "cel_unsupported": "write the selector another way; fleetscale buys no node for it",
    "cel_too_costly": "simplify the selector; fleetscale buys no node for it",
    "no_free_volume": "no node helps: create a volume for the claim",
    "barred_by_pods": "no node helps: loosen its affinity or spread, or add a pool in another zone",
}
_HELP_BY_VERDICT = {
    "unfixable": "no node helps: change what it asks for, or mend what the cause names",
    "limited": "lift that limit, or wait until it passes",
    "needs_node": "nothing: a node is being added",
    "waiting_for_node": "nothing: a node is on its way",
}
GENERAL_HELP = "mend what the cause names"


@dataclass
class _PoolSurvey:
    """On how many of a pool's nodes each cause applies."""

    nodes: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    shortages: dict[str, Refusal] = field(default_factory=dict)  # by resource: that of the node with the most

    def see(self, refusals: list[Refusal]) -> None:
        for refusal in refusals:
            self.causes[refusal.about] += 1
            if refusal.code == "shortage":
                self.shortages[refusal.about] = max(refusal, self.shortages.get(refusal.about, refusal))

    def __str__(self) -> str:
        parts = []
        for text, count in self.causes.most_common():
            if short := self.shortages.get(text):
                text = (
                    f"needs {format_resource(text, short.needed)}, at most {format_amount(text, short.available)} free"
                )
            parts.append(text if count == self.nodes else f"{text} on {count}")
        return "; ".join(parts) or "has room"


def survey(sim: Simulation, group: Group) -> tuple[list[str], list[str]]:
    """Why registered nodes refuse the group: on the pools that it selects, and on the others."""
    quotas = sim.quotas(group)
    codes, samples = sim.inventory.classes(requirement.key for requirement in group.rule.requirements())
    by_rule = [[refusal.about for refusal in rule_refusals(group.rule, host)] for host in samples]
    pools: dict[tuple[bool, str], _PoolSurvey] = defaultdict(_PoolSurvey)
    for row, (host, code) in enumerate(zip(sim.inventory.hosts, codes.tolist(), strict=True)):
        pool = pools[bool(by_rule[code]), host.pool or "no pool"]
        pool.nodes += 1
        if sim.inventory.ready[row]:
            pool.causes.update(by_rule[code])
            pool.see(quotas.refusals(host, row) + sim.refusals(group, host, row, beyond_node_rules=True))
        else:
            state = {"upcoming": "starting", "ready": "cordoned"}.get(host.state, host.state)
            pool.causes.update([state, *by_rule[code]])
    described = {key: f"{key[1]} ({plural(pool.nodes, 'node')}): {pool}" for key, pool in sorted(pools.items())}
    return [text for key, text in described.items() if not key[0]], [text for key, text in described.items() if key[0]]


def _help(plan: Plan, group: Group, verdict: Verdict) -> str:
    if verdict.name == "needs_node" and verdict.pool:
        return f"{plural(plan.pools[verdict.pool].new, 'more node')} in {verdict.pool}"
    if verdict.code == "no_pool_fits":
        label = missing_label(group.rule, list(plan.simulation.inventory.pools.values()))
        if label and label in verdict.brief:
            return "no node helps: correct its node selector, or give a pool that label"
        return label or "no node helps: change what it asks for, or add a pool that offers it"
    return POD_HELP.get(verdict.code) or _HELP_BY_VERDICT.get(verdict.name, GENERAL_HELP)


def pod_items(plan: Plan) -> Iterator[tuple[Item, Group, Verdict]]:
    """One item for each owner and cause. `add_causes` completes those that will be shown."""
    items: dict[tuple[str, str, str | None, object, object], Item] = {}
    for group, verdicts in plan.groups.items():
        for verdict, _, pods in verdict_runs(group, verdicts):
            by_owner: dict[str, list[WaitingPod]] = {}
            for pod in pods:
                by_owner.setdefault(pod.shape.owner_name or f"pod/{pod.key}", []).append(pod)
            for owner, own in by_owner.items():
                key = (owner, verdict.code, verdict.pool, group.shape.requests, group.rule)
                if key not in items:
                    items[key] = item = Item(owner, verdict.name, verdict.code, "", "", 0, own[0].created, verdict.pool)
                    item.also_known_as = [group.gang.subject] if group.gang else []
                    yield item, group, verdict
                items[key].count += len(own)
                items[key].since = min(items[key].since, own[0].created)
                items[key].pods += [pod.key for pod in own]


def add_cause(item: Item, plan: Plan, group: Group, verdict: Verdict, thorough: bool) -> None:
    item.help, item.cause = _help(plan, group, verdict), verdict.reason
    if group in plan.simulation.sizes and thorough:
        selected, others = survey(plan.simulation, group)
        item.details = [verdict.reason, *selected, *others]
        if verdict.name in ("needs_node", "waiting_for_node", "limited") and selected:
            item.cause = "; ".join(selected[:3]) + (f"; {verdict.reason}" if verdict.name == "limited" else "")
        elif not plan.pools and (selected or others):
            item.cause = "; ".join(selected or others)
            item.help = "a node that passes these checks; set pool_label to learn which pool would give one"
        elif verdict.code == "no_pool_fits":
            item.cause = verdict.brief
    if reasons := classify_message(group.pods[0].message or "").reasons:
        item.details.append("the scheduler said: " + ", ".join(reason["raw"] for reason in reasons))
        short = sorted({reason["resource"] for reason in reasons if reason["resource"]})
        if verdict.code == "nominated" and short:
            item.cause = f"short of {', '.join(short)}; {verdict.reason}"
