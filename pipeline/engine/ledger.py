"""Keeps each pool's history: nodes asked for, results, failed purchases and backoffs."""

from collections import Counter
from dataclasses import replace

from pipeline.engine.node_ledger import match_provider
from pipeline.model.base import plural
from pipeline.model.config import LoggedConfig
from pipeline.model.events import Actuation
from pipeline.model.slim import digest
from pipeline.model.tables import Tables
from pipeline.model.times import DAY, MINUTE, format_duration
from pipeline.sizing import Plan, budget
from pipeline.sizing.cluster.history import Ask, Clock, History, NodePast, PoolPast
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.cluster.templates import Host

REMOVAL_RETRY = 5 * MINUTE
MOST_WITHDRAW_TRIES = 12
MOST_BUDGET_FACTOR = 16
FRUITLESS_REST = 5 * MINUTE
# After this many failed guesses in a row, which takes about three days, a pool's template counts as right.
MOST_GUESSES = 7
# Results that settle nothing: the decision is issued again if it is still wanted.
PASSING = ("superseded", "too_old", "paused", "already_gone")
# An empty pool that is not in the config has probably been deleted.
FORGET_POOL_AFTER = 30 * DAY


def _past(history: History, pool: str) -> PoolPast:
    return history.pools.setdefault(pool, PoolPast())


def see_config(history: History, config: LoggedConfig) -> None:
    for gang in history.gangs.values():
        gang.room_since = None
    for name in sorted({*history.pools, *config.pools}):
        past, rules = _past(history, name), config.pools.get(name)
        if (own := digest(rules.model_dump(exclude={"paused"})) if rules else "") != past.config:
            past.config, past.failures, past.purchases = own, {}, {}
        if rules is None or not rules.live or rules.paused:
            past.asks, past.withdraw = [ask for ask in past.asks if ask.confirmed], 0


def see_inventory(history: History, inventory: Inventory, now: int) -> bool:
    """Notes what a newly built inventory shows. Returns whether that changes what the next one would."""
    changed = history.labels != inventory.label_facts
    history.labels = inventory.label_facts
    for name, pool in inventory.pools.items():
        past = _past(history, name)
        changed |= past.learnt != pool.learnt
        past.learnt = pool.learnt
        changed |= _unlearn_startup_taints(history, past, pool.hosts)
    for host in inventory.hosts:
        node = history.nodes[host.name]
        changed |= node.fault != host.fault or node.awaited != (host.state == "upcoming")
        if host.pool and (host.fault or node.fault or history.pools[host.pool].backoff):
            _see_health(history.pools[host.pool], host, node, now)
        if host.started and node.started is None:
            node.started, changed = now, changed or node.from_birth
        node.awaited, node.fault = host.state == "upcoming", host.fault
    return changed


def _unlearn_startup_taints(history: History, past: PoolPast, hosts: list[Host]) -> bool:
    """A taint that two nodes keep while they serve pods was only lifted by hand."""
    serving = [host for host in hosts if host.mature and history.nodes[host.name].used] if past.startup_taints else []
    kept = Counter(t.key for host in serving for t in host.taints if t in history.nodes[host.name].own_taints)
    before, past.startup_taints = past.startup_taints, [key for key in past.startup_taints if kept[key] < 2]
    return before != past.startup_taints


def _see_health(past: PoolPast, host: Host, node: NodePast, now: int) -> None:
    timed_out = node.awaited and host.mature
    if host.fault and not node.fault and (node.asked_at is not None or timed_out):
        past.back_off(now, host.fault, host.name)
    elif host.started and not host.fault:
        if node.fault and past.backoff_node == host.name:
            past.backoff_until, past.backoff_node = now, ""
        if host.mature and node.born >= (past.backoff_until or 0):
            past.backoff = 0


def expire_asks(history: History, config: LoggedConfig, clock: Clock) -> None:
    timeout = config.policy.provision_timeout
    for name, past in history.pools.items():
        if late := sum(ask.count for ask in past.asks if clock.passed(ask.at, timeout)):
            past.take_asks(late)
            past.back_off(clock.now, f"{plural(late, 'node')} did not register within {format_duration(timeout)}")
            if name in config.pools and config.pools[name].live and not config.pools[name].paused:
                past.withdraw += late


def _see_purchases(history: History, plan: Plan, now: int) -> bool:
    """Returns whether a template has changed."""
    review, changed = plan.purchases, False
    for name, purchases in review.purchases.items():
        history.pools[name].purchases, history.pools[name].failures = purchases, review.failures[name]
    for name, failure in review.lifted_now:
        if (past := history.pools[name]).backoff_node in failure.nodes:
            past.backoff_until, past.backoff_node = now, ""
    for name, failure in review.failed_now:
        past = history.pools[name]
        # A guess that fails says nothing against the pool. A faulty node has backed it off already.
        if not (failure.is_guess or failure.node_was_faulty):
            past.back_off(now, failure.reason.replace("for it", "for a pod", 1), failure.nodes[-1])
        elif failure.is_guess and failure.strikes >= MOST_GUESSES and past.learnt:
            past.learnt, changed = replace(past.learnt, doubted=[], former=[], former_zones=[]), True
    return changed


def see_plan(history: History, plan: Plan, config: LoggedConfig, now: int) -> bool:
    """Returns whether that changes what the next inventory would show."""
    notes = plan.notes
    history.empty_since, history.stuck_since, history.seats = notes.empty_since, notes.stuck_since, notes.seats
    history.unseated, history.put_off, history.freeing_since = notes.unseated, notes.put_off, notes.freeing_since
    # Otherwise the groups at the front would use up every round's budget.
    if history.fruitless and now >= (history.fruitless_until or 0):
        history.fruitless = []
    if notes.fruitless:
        history.fruitless_until = history.fruitless_until if history.fruitless else now + FRUITLESS_REST
        history.fruitless = [*history.fruitless, *notes.fruitless]
    if plan.unfinished:
        history.budget_factor = min(2 * history.budget_factor, MOST_BUDGET_FACTOR)
    elif plan.work < budget.WORK_BUDGET:
        history.budget_factor = 1
    changed = _see_purchases(history, plan, now)
    for name, pool_plan in plan.pools.items():
        past = _past(history, name)
        if pool_plan.pool.hosts or name in config.pools:
            past.seen_at = now
        elif now > past.seen_at + FORGET_POOL_AFTER:
            del history.pools[name]
            changed = True
    return changed


def see_result(
    history: History, tables: Tables, config: LoggedConfig, result: Actuation, latest: bool, now: int
) -> None:
    """`latest`: it answers the pool's last decision, so no later ask is still on its way to the actuator."""
    pool = result["pool"] or ""
    past = _past(history, pool)
    past.unanswered_since = None
    for name in result["removed"]:
        if name in history.nodes:
            history.nodes[name].removed = True
    if result["code"] in PASSING:
        return
    if result["action"] == "withdraw":
        _see_withdrawal(history, tables, config, result, latest, now)
    elif result["action"] == "scale_down":
        _see_removal(history, past, result, now)
    elif result["outcome"] == "failed" and result["code"] != "capped":
        past.asks = [ask for ask in past.asks if ask.confirmed]
        if result["code"] == "no_capacity":
            lost = min(past.asked, max(0, result["lost"] or past.asked))
            past.take_asks(lost)
            past.withdraw += lost
        past.back_off(now, result["reason"])
    elif result["after"] is not None:
        if result["before"] is not None:
            match_provider(history, tables, config, pool, result["before"], proven=False)
        _confirm(past, max(0, result["after"] - _staying(history, pool)), latest or result["code"] == "capped", now)
        if result["code"] == "capped":
            past.back_off(now, result["reason"])


def _staying(history: History, pool: str) -> int:
    return sum(node.pool == pool and not node.removed for node in history.nodes.values())


def _see_withdrawal(
    history: History, tables: Tables, config: LoggedConfig, result: Actuation, latest: bool, now: int
) -> None:
    pool, after = result["pool"] or "", result["after"] or 0
    past = history.pools[pool]
    if result["outcome"] != "applied":
        past.withdraw_tries += 1
        past.no_removal_until, past.no_removal_why = now + REMOVAL_RETRY, result["reason"]
        if past.withdraw_tries >= MOST_WITHDRAW_TRIES:
            past.withdraw = past.withdraw_tries = 0
    elif not latest or after != result["before"]:
        # More may have timed out since the decision. What the provider has beyond those, someone else has asked for.
        left = past.withdraw - ((result["before"] or 0) - after)
        past.withdraw, past.withdraw_tries = max(0, min(left, after - _staying(history, pool) - past.asked)), 0
    else:
        past.withdraw = past.withdraw_tries = 0
        # The provider would have dropped any machine that is no node, unless it is at the pool's min.
        if pool in config.pools and after > config.pools[pool].min and not past.asks:
            match_provider(history, tables, config, pool, after, proven=True)


def _see_removal(history: History, past: PoolPast, result: Actuation, now: int) -> None:
    """A node that the actuator kept holds back no other."""
    kept = [entry for entry in result.get("kept", ()) if entry["node"] in history.nodes]
    for entry in kept:
        node = history.nodes[entry["node"]]
        node.kept_until, node.kept_why = now + REMOVAL_RETRY, entry["reason"]
    if result["outcome"] == "failed" or not (result["removed"] or result.get("kept")):
        past.no_removal_until, past.no_removal_why = now + REMOVAL_RETRY, result["reason"]


def _confirm(past: PoolPast, accepted: int, final: bool, now: int) -> None:
    """The provider's size says how many nodes are on their way, whatever was asked."""
    asks = []
    for ask in past.asks:
        covered = min(ask.count, accepted)
        accepted -= covered
        asks += [Ask(covered, ask.at, True), Ask(0 if final else ask.count - covered, ask.at, ask.confirmed)]
    past.asks = [ask for ask in (*asks, Ask(accepted, now, True)) if ask.count]
