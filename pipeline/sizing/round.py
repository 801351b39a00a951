"""One round of sizing: a pure function of a cluster's tables, its config, its history and the time."""

from collections import Counter
from functools import partial

from pipeline.model.base import plural
from pipeline.model.config import Policy
from pipeline.model.objects import Shape
from pipeline.model.tables import Tables
from pipeline.sizing import verdicts, wording
from pipeline.sizing.board import Board
from pipeline.sizing.buying import Buyer
from pipeline.sizing.choice import Choice
from pipeline.sizing.counting import count_nodes
from pipeline.sizing.demand import find_demand
from pipeline.sizing.fleet import Fleet
from pipeline.sizing.groups import Group, Verdict
from pipeline.sizing.guards import PATIENCE, Guards, could_be_cured
from pipeline.sizing.history import NEVER, Clock, History
from pipeline.sizing.outcome import Plan, PoolPlan
from pipeline.sizing.scale_in import choose_removals, empty_hosts
from pipeline.sizing.strategy import Strategy, seat_on_ready_nodes
from pipeline.sizing.supply import Limit, Reach, Supply

# For each pass of a round, in the board's units of work. A snapshot has no next round, and so no budget.
WORK_BUDGET = 1_000_000

_OUT_OF_TIME = Limit("work_budget", "the round ran out of its budget of work; it goes into the next round")


def size_cluster(tables: Tables, fleet: Fleet, policy: Policy, history: History, clock: Clock) -> Plan:
    return _Round(tables, fleet, policy, history, clock).run()


class _Round:
    def __init__(self, tables: Tables, fleet: Fleet, policy: Policy, history: History, clock: Clock) -> None:
        self._policy, self._history, self._clock = policy, history, clock
        self._demand = demand = find_demand(tables, policy, clock)
        self._groups = [group for group in demand.groups if not group.nominated]
        self._board = board = Board(tables, fleet, demand.groups)
        self._supply = supply = Supply(board, policy, history, clock)
        self._choice = Choice(board, supply)
        self._guards = Guards(board, supply, policy, history, clock)
        purchases = self._guards.review_purchases(self._groups)
        self._buyer = Buyer(
            board,
            supply,
            self._choice,
            purchases.refused,
            NEVER if history.is_snapshot else WORK_BUDGET * history.budget_factor,
        )
        self._pools = {
            name: PoolPlan(stock, stock.size, history.pool(name).ask_code) for name, stock in supply.stocks.items()
        }
        self._counting = sorted(
            (p for p in self._pools.values() if p.stock.pool.counts), key=lambda p: -p.stock.pool.rules.priority
        )
        self._plan = Plan(board, self._pools, self._groups + demand.settled, demand.gangs, purchases)

    def run(self) -> Plan:
        board, supply = self._board, self._supply
        seat_on_ready_nodes(board, self._demand.groups, self._buyer)
        on_ready_at_once = len(board.placements)
        elsewhere = {
            g
            for g in self._groups
            if g.gang
            and not self._buyer.has_options(g)
            and (self._counting_pool(g) or verdicts.beyond_packing(board, g))
        }
        strategy = Strategy(board, supply, self._buyer, self._groups, elsewhere)
        strategy.run()
        placed = verdicts.tally_placements(board, supply, board.placements, on_ready_at_once)
        for group in self._groups:
            group.verdicts = verdicts.placed_verdicts(group, placed.get(group, {}))
        counted = {g: pool for g in self._groups if g.left and (pool := self._counting_pool(g))}
        self._explain_leftovers([g for g in self._groups if g.left and g not in counted], strategy)
        for plan in self._pools.values():
            if plan.stock.new:
                plan.grow_code = "pending_pods"
        self._overrule_model()
        for plan in self._counting:
            self._count(plan, [group for group, pool in counted.items() if pool is plan])
        for group in self._groups:
            for verdict, _ in group.verdicts:
                if verdict.pool and verdict.name != "fits_existing":
                    self._pools[verdict.pool].groups[group] = None
        used = {
            board.hosts[row].name for placement in board.placements for row in placement.rows if row < board.registered
        }
        for plan in self._pools.values():
            self._finish(plan, used)
        self._mention_fillers()
        return self._plan

    def _counting_pool(self, group: Group) -> PoolPlan | None:
        return next((plan for plan in self._counting if plan.stock.pool.declares(group.rule)), None)

    def _explain_leftovers(self, groups: list[Group], strategy: Strategy) -> None:
        """Place what is left as if there were no limits: that tells limited pods from unfixable ones."""
        board, supply = self._board, self._supply
        limits = {name: supply.binding_limit(stock) for name, stock in supply.stocks.items()} if groups else {}
        ran_out = self._buyer.out_of_time
        mark = supply.mark()
        self._buyer.buy(groups, Reach.UNLIMITED)
        for plan in self._pools.values():
            plan.wanted = plan.stock.size
        placed = verdicts.tally_placements(board, supply, board.placements[mark[0] :])
        hopeless = {group.gang for group in groups if group.left and group.gang in strategy.blocked}
        for group in groups:
            by_pool: Counter[str | None] = Counter()
            for (_, pool), (_, count) in placed.get(group, {}).items():
                by_pool[pool] += count
            for pool, count in by_pool.items():
                stock = supply.stocks.get(pool or "")
                refusals = self._plan.purchases.refused.get(group, {})
                limit = refusals[stock] if stock in refusals else limits.get(pool or "", _OUT_OF_TIME)
                if group.gang and group.gang in strategy.blocked:
                    cause = (
                        "some of its pods fit no pool"
                        if group.gang in hopeless
                        else limit.reason
                        if stock
                        else "a limit stops the rest"
                    )
                    limit = Limit(
                        "gang_incomplete", f"workload {group.gang.key} needs all of its pods placed, and {cause}"
                    )
                self._limit(group, count, limit, pool)
            if group.left and self._buyer.out_of_time and (ran_out or self._buyer.has_options(group)):
                self._limit(group, group.left, _OUT_OF_TIME, None)
                self._plan.unfinished = True
            elif group.left:
                verdict = verdicts.beyond_packing(board, group) or verdicts.unfixable(
                    board, group, self._buyer.has_options(group)
                )
                group.verdicts.append((verdict, group.left))
        supply.undo(mark)

    def _limit(self, group: Group, count: int, limit: Limit, pool: str | None) -> None:
        group.verdicts.append((Verdict("limited", limit.code, limit.reason, pool), count))
        if pool:
            self._pools[pool].hold(limit, group, count)

    def _overrule_model(self) -> None:
        """A pod that fits and stays refused earns its pool one node, if the guards agree."""
        for group in self._groups:
            verdict = group.verdicts[0][0] if group.verdicts and group.pods else None
            if not verdict or verdict.code != "room_exists" or not verdict.pool or not could_be_cured(group):
                continue
            plan = self._pools[verdict.pool]
            if plan.stock not in self._choice.options(group) and not plan.stock.pool.counts:
                continue
            pod = group.pods[0].key
            since = self._plan.stuck_since[pod] = self._history.stuck_since.get(pod, self._clock.now)
            if self._clock.passed(since, PATIENCE):
                count = group.verdicts[0][1]
                earned = self._earn_node(plan, group, count)
                if earned.name != "limited":
                    group.verdicts[0] = earned, count

    def _earn_node(self, plan: PoolPlan, group: Group, count: int) -> Verdict:
        stock, name = plan.stock, plan.stock.pool.name
        limit = self._plan.purchases.refused.get(group, {}).get(stock) or self._guards.objection(stock, group)
        if limit and limit.code == "fresh_node_refused":
            plan.hold(limit, group, count)
            return Verdict("unfixable", limit.code, limit.reason, name)
        if limit is None:
            plan.wanted = max(plan.wanted, len(stock.pool.hosts) + 1)
            if not stock.new and self._supply.grant(stock, 1):
                plan.grow_code = "scheduler_refuses"
            if stock.new:
                reason = f"the scheduler keeps refusing {wording.pods_of(group, count)} on every node of {name}"
                return Verdict("needs_node", "scheduler_refuses", reason, name)
            limit = self._supply.binding_limit(stock)
        plan.hold(limit, group, count)
        return Verdict("limited", limit.code, limit.reason, name)

    def _count(self, plan: PoolPlan, leftovers: list[Group]) -> None:
        stock, pool = plan.stock, plan.stock.pool
        unbound: Counter[Shape] = Counter()
        for group in self._groups:
            unbound[group.shape] += sum(n for verdict, n in group.verdicts if verdict.pool == pool.name)
        for group in leftovers:
            unbound[group.shape] += group.left
        for group in self._demand.settled:
            if group.verdicts[0][0].name not in ("gated", "expendable") and self._counting_pool(group) is plan:
                group.size = self._board.vector(dict(group.shape.requests))
                unbound[group.shape] += 0 if self._buyer.has_options(group) else group.count
        count = count_nodes(pool, unbound, self._board.tables)
        plan.wanted = max(count.nodes, plan.wanted if plan.wanted > len(pool.hosts) + stock.asked else 0)
        if self._supply.grant(stock, count.nodes - stock.size):
            plan.grow_code, plan.grow_reason = "pod_count", f"{count.reason}: {plural(count.nodes, 'node')}"
        if count.nodes > stock.size:
            plan.hold(self._supply.binding_limit(stock))
        for group in leftovers:
            if stock.new:
                verdict = Verdict("needs_node", "new_node", partial(wording.need, group, group.left, None), pool.name)
            elif stock.asked or pool.states["upcoming"]:
                verdict = Verdict("waiting_for_node", "node_upcoming", f"{pool.name} has nodes on the way", pool.name)
            elif count.nodes > stock.size:
                self._limit(group, group.left, self._supply.binding_limit(stock), pool.name)
                continue
            else:
                verdict = self._earn_node(plan, group, group.left)
            group.verdicts.append((verdict, group.left))

    def _finish(self, plan: PoolPlan, used: set[str]) -> None:
        stock, pool, tables = plan.stock, plan.stock.pool, self._board.tables
        empty = empty_hosts(pool, tables)
        plan.idle = sorted(host.name for host in empty if host.state == "ready")
        self._plan.empty_since |= {h.name: self._history.empty_since.get(h.name, self._clock.now) for h in empty}
        if pool.external:
            return
        if self._supply.outage:
            plan.held = {self._supply.outage: [entry for entries in plan.held.values() for entry in entries]}
            return
        had_grown = stock.new
        if (short := pool.rules.min - stock.size + pool.states["removed"]) > 0:
            granted = self._supply.grant(stock, short)
            if granted and not had_grown:
                plan.grow_code, plan.grow_reason = (
                    "below_min",
                    f"{pool.name} must have at least {plural(pool.rules.min, 'node')} (min)",
                )
            if granted < short:
                plan.hold(self._supply.binding_limit(stock))
        if stock.size == len(pool.hosts) and not self._plan.unfinished:
            floor = max(pool.rules.min, plan.wanted if pool.counts else 0)
            unused = [host for host in empty if host.name not in used]
            plan.remove = choose_removals(pool, unused, floor, tables, self._policy, self._history, self._clock)

    def _mention_fillers(self) -> None:
        fillers = self._supply.fillers & self._supply.new_rows
        filled = {row for placement in self._board.placements for row in placement.rows} if fillers else set()
        for row in fillers:
            plan = self._pools[self._board.hosts[row].pool or ""]
            plan.zone_fillers += 1
            plan.empty_fillers += row not in filled
