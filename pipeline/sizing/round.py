"""One round of sizing: a pure function of a cluster's tables, its config, its history and the time."""

from pipeline.model.config import Policy
from pipeline.model.tables import Tables
from pipeline.sizing import budget
from pipeline.sizing.cluster.history import NEVER, Clock, History
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.demand.pending import find_demand
from pipeline.sizing.grow.purchases import review_purchases
from pipeline.sizing.grow.supply import Supply
from pipeline.sizing.phases import counted, gangs, leftovers, placing, pool_sizes, refused
from pipeline.sizing.phases.draft import Draft
from pipeline.sizing.report.plan import Plan
from pipeline.sizing.simulate.simulation import Simulation


def size_cluster(tables: Tables, inventory: Inventory, policy: Policy, history: History, clock: Clock) -> Plan:
    # 1. Sort the pending pods into groups, and set up a cluster to try them on.
    work = budget.Budget(NEVER if history.is_snapshot else budget.WORK_BUDGET * history.budget_factor)
    sim = Simulation(tables, inventory, history.unwatched, work)
    demand = find_demand(tables, inventory, sim.find_needs, policy, history, clock)
    sim.prepare(demand.groups + [probe for gang in demand.gangs for probe in gang.probes] + list(demand.leaving))
    supply = Supply(sim, {group.nominated for group in demand.groups}, policy, history, clock)

    # 2. See whether earlier purchases helped. A pool that failed a group is not simply asked again.
    purchases = review_purchases(sim, supply, demand.to_buy_for, policy, history, clock)
    draft = Draft(sim, supply, demand, purchases, policy, history, clock)

    # 3. Place the pods.
    placing.seat_on_ready_nodes(draft)
    gangs.seat_gangs(draft)
    placing.let_the_scheduler_finish(draft)
    placing.buy_nodes(draft)

    # 4. Say what stops the rest. That shows whether a limit binds, which the second wave must know.
    leftovers.explain_leftovers(draft)
    placing.put_off_doubtful_nodes(draft)
    placing.note_placements(draft)

    # 5. Add nodes that no placement stands behind. These cannot be undone, so they come after all placing.
    leftovers.try_single_nodes(draft)
    refused.believe_the_scheduler(draft)
    counted.size_counting_pools(draft)
    pool_sizes.keep_minimums(draft)
    pool_sizes.buy_replacements(draft)

    # 6. Give up the nodes that nothing above has a use for.
    pool_sizes.remove_idle_nodes(draft)
    return draft.finish()
