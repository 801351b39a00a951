"""Keeps sizing's history: nodes coming and going, nodes asked for, results and backoffs."""

from collections.abc import Iterable

from pipeline.model.base import Json, plural
from pipeline.model.config import LoggedConfig
from pipeline.model.names import REMOVAL
from pipeline.model.slim import digest
from pipeline.model.tables import Tables
from pipeline.model.times import DAY, MINUTE, format_duration
from pipeline.sizing import round as sizing_round
from pipeline.sizing.fleet import Fleet
from pipeline.sizing.guards import REFUSAL_MEMORY
from pipeline.sizing.history import Ask, Clock, History, NodePast, PoolPast
from pipeline.sizing.outcome import Plan
from pipeline.sizing.pools import pool_of

FIRST_BACKOFF = 5 * MINUTE
LONGEST_BACKOFF = 30 * MINUTE
REMOVAL_RETRY = 5 * MINUTE
MOST_WITHDRAW_TRIES = 12
MOST_BUDGET_FACTOR = 16
# Results that settle nothing: the decision is issued again if it is still wanted.
PASSING = ("superseded", "too_old", "paused")
# An empty pool that is not in the config has probably been deleted.
FORGET_POOL_AFTER = 30 * DAY


def _past(history: History, pool: str) -> PoolPast:
    return history.pools.setdefault(pool, PoolPast())


def back_off(past: PoolPast, now: int, reason: str) -> None:
    if past.backoff_until is None or now >= past.backoff_until:
        past.backoff = min(LONGEST_BACKOFF, past.backoff * 2 or FIRST_BACKOFF)
        past.backoff_until = now + past.backoff
    past.backoff_reason = reason


def _take_asks(past: PoolPast, count: int) -> None:
    """The oldest are the first to be met."""
    for ask in past.asks:
        taken = min(ask.count, count)
        ask.count, count = ask.count - taken, count - taken
    past.asks = [ask for ask in past.asks if ask.count]


def see_nodes(
    history: History, tables: Tables, config: LoggedConfig, names: Iterable[str], clock: Clock, watched: bool
) -> None:
    """`watched`: the news is fresh, so a new node's age need not come from another machine's clock."""
    for name in sorted(names):
        node, past = tables.nodes.get(name), history.nodes.get(name)
        if past and (node is None or node.uid != past.uid):
            del history.nodes[name]
            history.empty_since.pop(name, None)
            past = None
        if node is None:
            continue
        if past is None:
            past = history.nodes[name] = NodePast.first_seen(node, clock, watched)
        past.see(node, clock.now)
        # The actuator gives a node back if the provider never deletes it.
        tainted = any(taint.key == REMOVAL for taint in node.taints)
        past.removed = past.removed and (node.ready != "True" or tainted)
        past.tainted = (clock.now if past.tainted is None else past.tainted) if tainted else None
        # Some providers label a node only after it has registered.
        if not past.pool and (pool := pool_of(node.labels, config)):
            past.pool = pool
            if pool in history.pools:
                _take_asks(history.pools[pool], 1)


def see_config(history: History, config: LoggedConfig) -> None:
    for name in {*history.pools, *config.pools}:
        past, rules = _past(history, name), config.pools.get(name)
        if (own := digest(rules.model_dump(exclude={"paused"})) if rules else "") != past.config:
            past.config, past.refusals, past.purchases = own, {}, {}
        if rules is None or not rules.live or rules.paused:
            past.asks, past.withdraw = [ask for ask in past.asks if ask.confirmed], 0


def see_fleet(history: History, fleet: Fleet, config: LoggedConfig, now: int) -> bool:
    """Notes what a newly built fleet shows. Returns whether that changes what the next one would."""
    changed = False
    for name, pool in fleet.pools.items():
        past = _past(history, name)
        changed |= past.learnt != pool.learnt
        past.learnt = pool.learnt
        for host in pool.hosts:
            node = history.nodes[host.name]
            if host.started and node.started is None:
                node.started = now
                if node.born >= (past.backoff_until or 0):
                    past.backoff = 0
            overdue = now - node.born >= config.policy.provision_timeout
            if node.awaited and overdue and node.started is None and host.state != "removed":
                back_off(
                    past, now, f"{host.name} did not start within {format_duration(config.policy.provision_timeout)}"
                )
            node.awaited = host.state == "upcoming"
    return changed


def expire_asks(history: History, config: LoggedConfig, clock: Clock) -> None:
    timeout = config.policy.provision_timeout
    for name, past in history.pools.items():
        if late := sum(ask.count for ask in past.asks if clock.passed(ask.at, timeout)):
            _take_asks(past, late)
            back_off(past, clock.now, f"{plural(late, 'node')} did not register within {format_duration(timeout)}")
            if name in config.pools and config.pools[name].live and not config.pools[name].paused:
                past.withdraw += late


def see_plan(history: History, plan: Plan, config: LoggedConfig, now: int) -> bool:
    """Returns whether a pool was forgotten."""
    history.empty_since, history.stuck_since, history.seats = plan.empty_since, plan.stuck_since, plan.seats
    history.unseated, history.put_off = plan.unseated, plan.put_off
    # Otherwise the groups at the front would use up every round's budget.
    if plan.unfinished:
        history.budget_factor = min(2 * history.budget_factor, MOST_BUDGET_FACTOR)
    elif plan.board.work < sizing_round.WORK_BUDGET:
        history.budget_factor = 1
    still_open = set(plan.purchases.open) - set(plan.purchases.failed)
    for pool, group in plan.purchases.failed:
        history.pools[pool].refusals[group] = now
    pools = len(history.pools)
    for name, pool_plan in plan.pools.items():
        past = _past(history, name)
        past.purchases = {group: at for group, at in past.purchases.items() if (name, group) in still_open}
        past.refusals = {group: at for group, at in past.refusals.items() if now < at + REFUSAL_MEMORY}
        if pool_plan.stock.pool.hosts or name in config.pools:
            past.seen_at = now
        elif now > past.seen_at + FORGET_POOL_AFTER:
            del history.pools[name]
    return len(history.pools) < pools


def see_result(history: History, result: Json, latest: bool, now: int) -> None:
    """`latest`: it answers the pool's last decision, so no later ask is still on its way to the actuator."""
    past = _past(history, result["pool"])
    for name in result["removed"]:
        if name in history.nodes:
            history.nodes[name].removed = True
    passing = result["code"] in PASSING
    if result["action"] == "withdraw":
        if not passing:
            past.withdraw_tries += 1
            if result["outcome"] == "applied" or past.withdraw_tries >= MOST_WITHDRAW_TRIES:
                past.withdraw = past.withdraw_tries = 0
            else:
                past.no_removal_until = now + REMOVAL_RETRY
    elif result["action"] == "scale_down":
        if result["code"] != "removed" and not passing:
            past.no_removal_until = now + REMOVAL_RETRY
    elif result["outcome"] == "failed" and result["code"] != "capped":
        past.asks = [ask for ask in past.asks if ask.confirmed]
        if result["code"] == "no_capacity":
            lost = min(past.asked, max(0, result["lost"] or past.asked))
            _take_asks(past, lost)
            past.withdraw += lost
        back_off(past, now, result["reason"])
    elif result["after"] is not None and not passing:
        staying = sum(node.pool == result["pool"] and not node.removed for node in history.nodes.values())
        _confirm(past, max(0, result["after"] - staying), latest or result["code"] == "capped", now)
        if result["code"] == "capped":
            back_off(past, now, result["reason"])


def _confirm(past: PoolPast, accepted: int, final: bool, now: int) -> None:
    """The provider's size says how many nodes are on their way, whatever was asked."""
    asks = []
    for ask in past.asks:
        covered = min(ask.count, accepted)
        accepted -= covered
        asks += [Ask(covered, ask.at, True), Ask(0 if final else ask.count - covered, ask.at, ask.confirmed)]
    past.asks = [ask for ask in (*asks, Ask(accepted, now, True)) if ask.count]
