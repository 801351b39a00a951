"""Turns a plan into `decision` events, and what they ask for into upcoming nodes."""

from pipeline.engine.memory import Issued, Link, Memory
from pipeline.engine.output import Output
from pipeline.model.base import plural
from pipeline.model.events import Decision
from pipeline.model.slim import digest
from pipeline.model.times import SECOND
from pipeline.sizing import Plan, PoolPlan
from pipeline.sizing.cluster.history import UNANSWERED_AFTER, Ask, Clock, Purchase
from pipeline.sizing.demand.groups import likeness

REISSUE_AFTER = 30 * SECOND


def reopen_unanswered(memory: Memory, clock: Clock) -> dict[str, int]:
    """Forgets asks without a result, so that the round decides afresh. Returns when each pool's were first made."""
    reopened = {}
    for name, issued in memory.issued.items():
        past = memory.history.pools.get(name)
        if past and issued.awaits_result and clock.passed(issued.at, REISSUE_AFTER):
            reopened[name] = min((ask.at for ask in past.asks if not ask.confirmed), default=clock.now)
            past.asks = [ask for ask in past.asks if ask.confirmed]
    return reopened


def _note_purchase(memory: Memory, plan: PoolPlan, asked_at: int) -> None:
    past = memory.history.pools[plan.pool.name]
    past.asks.append(Ask(plan.new, asked_at))
    past.ask_code, past.grew_at, past.withdraw = plan.grow_code, memory.now, 0
    for group, verdicts in plan.groups.items():
        codes = [v.code for v, _ in verdicts if v.name == "needs_node" and v.pool == plan.pool.name]
        if codes:
            before = past.purchases.get(group.identity)
            first, since = (before.first, before.open_since) if before else (asked_at, None)
            since = memory.now if since is None else since
            is_guess = "trial_node" in codes
            is_trial = is_guess or "retry_node" in codes
            past.purchases[group.identity] = Purchase(
                likeness(group.shape), first, memory.now, since, is_trial, is_guess
            )


def _removal_in_view(plan: PoolPlan, last: Issued | None) -> list[str]:
    """It is no news that nodes leave the list as they are deleted, or as an earlier decision removes them."""
    if last is None or not plan.going:
        return plan.remove
    named: list[str] = last.key[3]
    if last.awaits_result:
        return named if plan.remove and set(plan.remove) < set(named) else plan.remove
    return plan.remove or named


def emit_decisions(memory: Memory, link: Link, plan: Plan, reopened: dict[str, int], clock: Clock, out: Output) -> None:
    memory.issued = {name: issued for name, issued in memory.issued.items() if name in plan.pools}
    for name, pool_plan in plan.pools.items():
        past = memory.history.pool(name)
        acts = pool_plan.pool.live and not link.recording
        buys = acts and pool_plan.new > 0
        if buys:
            _note_purchase(memory, pool_plan, reopened.get(name, clock.now))
        entry = pool_plan.entry()
        may_withdraw = past.withdraw and acts and not pool_plan.remove and clock.passed(past.no_removal_until)
        withdraw = past.withdraw if may_withdraw else 0
        if withdraw and entry["action"] != "scale_up":
            entry["action"], entry["code"] = "hold", "withdraw"
            entry["reason"] = f"withdrawing {plural(withdraw, 'node')}: {past.backoff_reason}"
        apply = acts and bool(pool_plan.remove or withdraw or not all(ask.confirmed for ask in past.asks))
        last = memory.issued.get(name)
        key = [
            entry["action"],
            entry["target"],
            entry["code"],
            _removal_in_view(pool_plan, last),
            entry["mode"],
            withdraw,
        ]
        kept = [f"{own['node']} {own['code']}" for own in pool_plan.kept_for_long]
        # A decision that is being applied is not superseded just to say why another node stays.
        is_news = last is None or last.key != key or (not last.awaits_result and (apply or last.kept != kept))
        if last is None or is_news or buys or name in reopened:
            event: Decision = {
                **out.envelope(),
                **out.order_fields(apply, link.uid),
                **entry,
                "kind": "decision",
                "provider_size": pool_plan.provider_size,
                "withdraw": withdraw,
                "groups": pool_plan.group_entries(),
                "config": digest(link.config),
            }
            out.emit(event)
            if buys:
                past.asked_by = event["id"], event["code"]
            for node in pool_plan.remove if acts else ():
                memory.history.nodes[node].removed_by = event["id"], event["code"]
            last = memory.issued[name] = Issued(event["id"], key, clock.now, apply, kept)
        if not last.awaits_result:
            past.unanswered_since = None
            continue
        clock.passed(last.at, REISSUE_AFTER)
        past.unanswered_since = clock.now if past.unanswered_since is None else past.unanswered_since
        clock.passed(past.unanswered_since, UNANSWERED_AFTER)
