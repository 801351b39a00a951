"""Where a gang stands, in the words that `explain`, `status`, its check and its request all use."""

from itertools import pairwise
from typing import Literal, NamedTuple

from pipeline.model.base import plural, some
from pipeline.model.queues import Queues
from pipeline.sizing.cluster.history import History
from pipeline.sizing.demand.groups import Gang, Verdict
from pipeline.sizing.demand.workload_pods import flavors_of
from pipeline.sizing.report import proof
from pipeline.sizing.report.plan import Plan

# These limits lift by themselves within moments.
_BRIEF = ("max_nodes_per_scale_up", "work_budget", "checking_purchase", "nodes_filling")


class Standing(NamedTuple):
    """`unserved`: it is not for fleetscale to get its nodes. `impossible`: waiting will not help."""

    state: Literal["ready", "waiting", "held", "impossible", "unserved"]
    code: str
    reason: str
    pool: str | None = None

    @property
    def is_held(self) -> bool:
        """Whether a person may have to act."""
        return self.state in ("held", "impossible") or self.code in ("paused", "actuator_missing")


def verdicts_of(plan: Plan, gang: Gang) -> list[Verdict]:
    return [verdict for group in gang.groups for verdict, _ in plan.groups[group]]


def standing_of(plan: Plan, gang: Gang, history: History) -> Standing:
    past = history.gangs.get(gang.subject)
    if gang.parked_checks:
        if past and past.parked:
            return Standing("impossible" if past.parked.is_lasting else "held", past.parked.code, past.parked.reason)
        return Standing("held", "parked", f"the admission check {some(gang.parked_checks)} keeps it out of its queue")
    if gang.problem:
        return Standing("unserved", "not_modelled", f"fleetscale cannot size it: {gang.problem}")
    if gang.obstacle:
        return Standing(
            "held" if gang.obstacle.code in ("no_domain", "template_missing") else "waiting", *gang.obstacle
        )
    standing = _by_verdicts(plan, gang)
    if gang.domain and standing.state in ("held", "impossible"):
        code = "no_domain" if standing.code == "no_pool_fits" else standing.code
        standing = standing._replace(
            code=code, reason=f"no pool gives it nodes within one {gang.domain}: {standing.reason}"
        )
    if standing.state in ("held", "impossible"):
        standing = standing._replace(reason="; ".join([standing.reason, *_remedies(plan, gang, standing)]))
    return standing


def _by_verdicts(plan: Plan, gang: Gang) -> Standing:
    lacking = [verdict for verdict in verdicts_of(plan, gang) if verdict.name != "fits_existing"]
    if not lacking:
        return Standing("ready", "capacity_ready", "Ready nodes have room for all of its pods")
    if unfixable := next((verdict for verdict in lacking if verdict.name == "unfixable"), None):
        return Standing("impossible", unfixable.code, unfixable.brief)
    for verdict in lacking:
        if verdict.name == "unknown" and verdict.pool and is_ours(plan, verdict.pool):
            return Standing("held", verdict.code, verdict.reason, verdict.pool)
    ours = [
        verdict
        for verdict in lacking
        if verdict.code in ("work_budget", "no_room", "room_being_freed")
        or (verdict.pool and is_ours(plan, verdict.pool))
    ]
    if not ours:
        reason = f"the nodes that it lacks would not come from a live pool: {lacking[0].reason}"
        return Standing("unserved", "no_live_pool", reason, lacking[0].pool)
    for verdict in ours:
        code = gang.stopped_by or verdict.code
        if verdict.name == "limited" and code not in _BRIEF:
            is_hopeless = code == "max" and all(
                proof.exceeds_max(plan.simulation, own) for own in gang.variants or [[]]
            )
            return Standing("impossible" if is_hopeless else "held", code, verdict.reason, verdict.pool)
    return _on_its_way(plan, ours[-1])


def is_ours(plan: Plan, pool: str) -> bool:
    """A paused pool is still ours."""
    own = plan.pools[pool].pool
    return own.rules.live and not own.external


def _on_its_way(plan: Plan, verdict: Verdict) -> Standing:
    if not verdict.pool or verdict.name not in ("needs_node", "waiting_for_node"):
        return Standing("waiting", verdict.code, verdict.reason, verdict.pool)
    pool = plan.pools[verdict.pool]
    if any(limit.code == "actuator_missing" for limit in pool.held):
        reason = f"it needs new nodes of {verdict.pool}, and no actuator answers that decision"
        return Standing("waiting", "actuator_missing", reason, verdict.pool)
    if pool.pool.rules.paused and verdict.name == "needs_node":
        return Standing("waiting", "paused", f"it needs new nodes of {verdict.pool}, which is paused", verdict.pool)
    nodes = plural(pool.new + pool.asked + pool.pool.states["upcoming"], "node")
    return Standing(
        "waiting", "nodes_booting", f"it waits for nodes of {verdict.pool}, which has {nodes} on the way", verdict.pool
    )


def _remedies(plan: Plan, gang: Gang, standing: Standing) -> list[str]:
    """What could be changed in Kueue."""
    if gang.workload is None:
        return []
    tables, remedies = plan.simulation.tables, []
    queues = Queues(tables)
    queue = queues.name_for(gang.workload)
    given = flavors_of(gang.workload)
    if not tables.objects["ClusterQueue"].get(queue, {}).get("concurrent"):
        for flavors in ([quota["flavor"] for quota in group] for group in queues.quota_groups(queue)):
            remedies += [
                f"Kueue gives it the flavor {flavor} for as long as that has quota. To use {following}, list it first "
                f"in ClusterQueue {queue}, lower the quota of {flavor}, or set the queue's concurrentAdmissionPolicy"
                for flavor, following in pairwise(flavors)
                if flavor in given
            ]
    if standing.code == "max" and any("min_count" in own for own in gang.workload["pod_sets"]):
        remedies.append(
            f"Kueue admits it with fewer pods only if the quota of {queue} is no more than the pool can hold"
        )
    return remedies
