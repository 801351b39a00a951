"""A round that is under way: its inputs, its tools, and what the phases have found so far."""

from collections import Counter
from dataclasses import dataclass, field

from pipeline.model.config import Policy
from pipeline.sizing.cluster.history import Clock, History
from pipeline.sizing.demand.groups import Gang, Group, Verdict
from pipeline.sizing.demand.pending import Demand
from pipeline.sizing.grow.buying import Buyer
from pipeline.sizing.grow.choice import PoolChoice, tier
from pipeline.sizing.grow.guards import RefusalGuards
from pipeline.sizing.grow.purchases import PurchaseReview
from pipeline.sizing.grow.supply import Limit, Stock, Supply
from pipeline.sizing.report.plan import Notes, Plan
from pipeline.sizing.report.pool_plan import PoolPlan, Verdicts
from pipeline.sizing.shrink.anchors import Stay
from pipeline.sizing.simulate.simulation import Simulation

OUT_OF_TIME = Limit("work_budget", "the round ran out of its budget of work; it goes into the next round")


def incomplete(gang: Gang, cause: str) -> Limit:
    return Limit("gang_incomplete", f"{gang.name} needs all of its pods placed, and {cause}")


@dataclass
class PoolDraft:
    """It becomes a `PoolPlan`, which describes the fields."""

    stock: Stock
    wanted: int
    grow_code: str
    floor: int
    grow_reason: str = ""
    groups: dict[Group, Verdicts] = field(default_factory=dict)
    held: dict[Limit, list[tuple[Group, int]]] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    kept: dict[str, Stay] = field(default_factory=dict)

    def hold(self, limit: Limit, group: Group | None = None, pods: int = 0) -> None:
        self.held.setdefault(limit, []).extend([(group, pods)] if group else [])

    def release(self, limit: Limit, group: Group) -> None:
        if others := [entry for entry in self.held.pop(limit, ()) if entry[0] is not group]:
            self.held[limit] = others

    def finish(self, empty_fillers: int) -> PoolPlan:
        stock = self.stock
        return PoolPlan(
            stock.pool, stock.asked, stock.new, self.wanted, self.floor, stock.stop, self.grow_code, self.grow_reason,
            empty_fillers, self.groups, self.held, self.idle, self.remove, self.kept,
        )  # fmt: skip


class Draft:
    def __init__(
        self,
        sim: Simulation,
        supply: Supply,
        demand: Demand,
        purchases: PurchaseReview,
        policy: Policy,
        history: History,
        clock: Clock,
    ) -> None:
        self.sim, self.supply, self.demand, self.purchases = sim, supply, demand, purchases
        self.policy, self.history, self.clock = policy, history, clock
        self.groups = demand.to_buy_for  # less those that the budget does not reach
        self.choice = PoolChoice(sim, supply)
        self.buyer = Buyer(sim, supply, self.choice, self.groups, purchases.refused)
        self.guards = RefusalGuards(sim, policy, history, clock)
        self.pools = {
            name: PoolDraft(own, own.size, history.pool(name).ask_code, own.pool.rules.min)
            for name, own in supply.stocks.items()
        }
        counting = (pool for pool in self.pools.values() if pool.stock.pool.counts)
        self.counting = sorted(counting, key=lambda pool: -pool.stock.pool.rules.priority)

        self.verdicts: dict[Group, Verdicts] = {group: [] for group in self.groups}
        self.verdicts |= {group: [(verdict, group.count)] for group, verdict in demand.settled.items()}
        self.on_ready_nodes = 0  # the simulation's first placements, which needed no new node
        self.blocked: set[Gang] = set()
        self.leftovers: list[Group] = []  # groups with pods that packing did not place
        self.to_count: dict[Group, PoolDraft] = {}  # instead of those: groups that a counting pool is to take
        self.unfinished = False
        self.notes = Notes()

    def counting_pool(self, group: Group) -> PoolDraft | None:
        return next((pool for pool in self.counting if pool.stock.pool.declares(group.rule)), None)

    def limit(self, group: Group, count: int, limit: Limit, pool: str | None) -> None:
        self.verdicts[group].append((Verdict("limited", limit.code, limit.reason, pool), count))
        if pool:
            self.pools[pool].hold(limit, group, count)

    def run_out_on(self, group: Group) -> None:
        stocks = self.choice.worth_buying(group)
        self.limit(group, self.sim.left[group], OUT_OF_TIME, min(stocks, key=tier).pool.name if stocks else None)

    def finish(self) -> Plan:
        sim = self.sim
        for group in self.groups:
            for verdict, _ in (verdicts := self.verdicts[group]):
                if verdict.pool and verdict.name != "fits_existing":
                    self.pools[verdict.pool].groups[group] = verdicts
        empty_in = Counter(sim.hosts[row].pool for row in self.supply.empty_fillers())
        pools = {name: pool.finish(empty_in[name]) for name, pool in self.pools.items()}
        gangs, work = self.demand.gangs, sim.budget.spent
        return Plan(pools, self.verdicts, gangs, self.purchases, self.notes, self.unfinished, work, sim)
