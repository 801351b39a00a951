"""The phase in which the scheduler overrules our model: a pod that fits, yet stays refused, earns its pool one node."""

from pipeline.sizing.demand.groups import Group, Verdict
from pipeline.sizing.grow.choice import tier
from pipeline.sizing.grow.guards import PATIENCE, could_be_cured
from pipeline.sizing.grow.supply import Reach, Stock
from pipeline.sizing.phases.draft import Draft, PoolDraft
from pipeline.sizing.report import wording


def believe_the_scheduler(draft: Draft) -> None:
    for group in draft.groups if draft.on_ready_nodes else ():
        verdicts = draft.verdicts[group]
        if not (verdicts and verdicts[0][0].code == "room_exists" and group.pods and could_be_cured(group)):
            continue
        if group.gang in draft.blocked or not (stocks := _stocks_for(draft, group)):
            continue
        pod, count = group.pods[0].key, verdicts[0][1]
        since = draft.notes.stuck_since[pod] = draft.history.stuck_since.get(pod, draft.clock.now)
        if draft.clock.passed(since, PATIENCE):
            earned = earn_node(draft, _pool_to_grow(draft, group, stocks), group, count)
            if earned.name != "limited":
                verdicts[0] = earned, count


def _stocks_for(draft: Draft, group: Group) -> list[Stock]:
    """Those that have nodes to judge by, the preferred first."""
    counting = [pool.stock for pool in draft.counting if pool.stock.pool.declares(group.rule)]
    return [s for s in (*sorted(draft.choice.worth_buying(group), key=tier), *counting) if s.pool.hosts]


def _pool_to_grow(draft: Draft, group: Group, stocks: list[Stock]) -> PoolDraft:
    """The first that may grow, or is growing already."""
    refused = draft.purchases.refused.get(group, {})

    def is_stopped(stock: Stock) -> bool:
        if stock in refused:
            return refused[stock].code == "purchase_failed"
        is_growing = stock.new or stock.pool.states["upcoming"] or stock.asked
        return not (is_growing or draft.supply.available(stock, Reach.ALLOWED))

    return draft.pools[min(stocks, key=is_stopped).pool.name]


def earn_node(draft: Draft, pool: PoolDraft, group: Group, count: int) -> Verdict:
    stock, name = pool.stock, pool.stock.pool.name
    limit = draft.purchases.bar(stock, group) or draft.guards.objection(stock, group)
    if limit and limit.code == "fresh_node_refused":
        pool.hold(limit, group, count)
        return Verdict("unfixable", limit.code, limit.reason, name)
    if limit is None:
        pool.wanted = max(pool.wanted, len(stock.pool.hosts) + 1)
        if not stock.new and draft.supply.grant(stock, 1):
            pool.grow_code = "scheduler_refuses"
        if stock.new:
            reason = f"the scheduler keeps refusing {wording.pods_of(group, count)} on every node of {name}"
            return Verdict("needs_node", "scheduler_refuses", reason, name)
        limit = draft.supply.binding_limit(stock)
    pool.hold(limit, group, count)
    return Verdict("limited", limit.code, limit.reason, name)
