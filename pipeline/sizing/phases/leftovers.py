"""The phases for pods that packing did not place: they say why, and try a single node where a doubt remains."""

from collections import Counter

from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.supply import Limit, Reach
from pipeline.sizing.grow.trials import Trials
from pipeline.sizing.phases.draft import OUT_OF_TIME, Draft, incomplete
from pipeline.sizing.report import verdicts
from pipeline.sizing.report.wording import PoolWording


def explain_leftovers(draft: Draft) -> None:
    """Places what is left as if there were no limits: that tells limited pods from unfixable ones."""
    sim, supply = draft.sim, draft.supply
    limits = {name: supply.binding_limit(stock) for name, stock in supply.stocks.items()} if draft.leftovers else {}
    tight = {name for name in limits if supply.is_tight(supply.stocks[name])}
    had_run_out, words, mark = sim.budget.is_spent, PoolWording(sim), supply.mark()
    draft.buyer.buy(draft.leftovers, Reach.UNLIMITED)
    for pool in draft.pools.values():
        pool.wanted = pool.stock.size
    placed = verdicts.tally_placements(sim, supply, sim.placements[mark[0] :])
    hopeless = {gang for gang in draft.blocked if gang.has_unfixable or any(map(sim.left.get, gang.groups))}
    for group in draft.leftovers:
        if group in placed:
            _blame_limits(draft, group, placed[group], limits, tight, is_hopeless=group.gang in hopeless)
        if not (left := sim.left[group]):
            continue
        has_options = draft.buyer.has_options(group)
        if sim.budget.is_spent and (had_run_out or has_options):
            draft.run_out_on(group)
            draft.unfinished = True
        elif not supply.imaginable and (stocks := draft.choice.worth_buying(group)):
            draft.limit(group, left, limits[stocks[0].pool.name], stocks[0].pool.name)
        else:
            verdict = verdicts.beyond_packing(sim, group) or verdicts.unfixable(sim, words, group, has_options)
            draft.verdicts[group].append((verdict, left))
    supply.undo(mark)
    if draft.unfinished:
        draft.notes.fruitless.extend(group.name for group in draft.leftovers if _was_fruitless(draft, group))


def _blame_limits(
    draft: Draft, group: Group, placed: verdicts.Placed, limits: dict[str, Limit], tight: set[str], is_hopeless: bool
) -> None:
    by_pool: Counter[str | None] = Counter()
    for (_, pool), (_, count) in placed.items():
        by_pool[pool] += count
    refused = draft.purchases.refused.get(group, {})
    for pool, count in by_pool.items():
        stock = draft.supply.stocks.get(pool or "")
        # Under spread, one zone's limit holds the other zones back too.
        culprit = next((name for name in (pool, *by_pool) if name in tight), pool)
        limit = refused[stock] if stock in refused else limits.get(culprit or "", OUT_OF_TIME)
        if group.gang and group.gang in draft.blocked:
            cause = limit.reason if stock else "a limit stops the rest"
            if stock and not is_hopeless:
                group.gang.stopped_by = limit.code
            limit = incomplete(group.gang, "some of its pods fit no pool" if is_hopeless else cause)
        draft.limit(group, count, limit, pool)


def _was_fruitless(draft: Draft, group: Group) -> bool:
    """It was tried everywhere and took no room, so to leave it out changes nothing for the others."""
    was_tried = group in draft.buyer.tried or not draft.buyer.has_options(group)
    return was_tried and draft.sim.left[group] == group.count and not group.gang


def try_single_nodes(draft: Draft) -> None:
    """Looks again at the pods that no template takes, and at those whose purchases have failed."""
    trials = Trials(draft.sim, draft.supply, draft.choice, draft.purchases, draft.clock)
    for group in draft.leftovers:
        before, count = draft.verdicts[group][-1]
        verdict = None
        if before.code == "no_pool_fits":
            verdict = trials.guess(group)
        elif before.name == "limited" and group in draft.purchases.may_try:
            verdict = trials.retry(group)
        if verdict and verdict.pool:
            draft.verdicts[group][-1] = verdict, count
            if before.pool:
                draft.pools[before.pool].release(Limit(before.code, before.reason), group)
            pool = draft.pools[verdict.pool]
            pool.wanted = max(pool.wanted, pool.stock.size)
            if verdict.name == "limited":
                pool.hold(Limit(verdict.code, verdict.reason), group, count)
    for pool in draft.pools.values():
        if pool.stock.new:
            pool.grow_code = "pending_pods"
