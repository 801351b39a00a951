"""Reads each group's verdicts off the simulation."""

from dataclasses import replace
from functools import partial

from pipeline.sizing.checks.base import Refusal
from pipeline.sizing.cluster.pools import Pool
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group, Verdict
from pipeline.sizing.grow.supply import Supply
from pipeline.sizing.report import wording
from pipeline.sizing.report.pool_plan import Verdicts
from pipeline.sizing.simulate.simulation import Placement, Simulation

# By code and pool: one of the hosts, and the number of pods.
Placed = dict[tuple[str, str | None], tuple[Host, int]]

_ORDER = ("room_exists", "room_after_scale_up", "room_being_freed", "node_upcoming", "new_node")
_UNIVERSAL = ("cpu", "memory", "ephemeral-storage")


def _takes_already(sim: Simulation, host: Host, group: Group) -> bool:
    """A gang that tolerates a new node's unfamiliar taint need not wait to see whether it is shed."""
    node = host.node
    if node is None or node.ready != "True" or not node.taints:
        return False
    return bool(sim.holds(group, replace(host, labels=node.labels, taints=node.taints, room=node.allocatable)))


def tally_placements(
    sim: Simulation, supply: Supply, placements: list[Placement], on_ready_at_once: int = 0
) -> dict[Group, Placed]:
    found: dict[Group, Placed] = {}
    for position, (group, rows, counts) in enumerate(placements):
        own = found.setdefault(group, {})
        if supply.new_rows.issuperset(rows) and (len(rows) == 1 or len({sim.hosts[row].pool for row in rows}) == 1):
            rows, counts = rows[:1], [sum(counts)]  # They all come to the same.
        # A real pod that took no Ready node at first was let in by other placements.
        on_ready = "room_exists" if position < on_ready_at_once or not group.pods else "room_after_scale_up"
        for row, count in zip(rows, counts, strict=True):
            host = sim.hosts[row]
            is_ready = host.state == "ready" or (not group.pods and _takes_already(sim, host, group))
            code = on_ready if is_ready else "new_node" if row in supply.new_rows else "node_upcoming"
            if row in supply.freeing and (group.gang or position >= on_ready_at_once):
                code = "room_being_freed"
            first, pods = own.get((code, host.pool)) or (host, 0)
            own[code, host.pool] = first, pods + count
    return found


class _NeedInWords:
    """As `partial` would, but in one object and not three. A round may make thousands."""

    __slots__ = ("_group", "_host", "_pods", "_sim")

    def __init__(self, sim: Simulation, group: Group, pods: int, host: Host) -> None:
        self._sim, self._group, self._pods, self._host = sim, group, pods, host

    def __call__(self) -> str:
        return wording.need(self._sim, self._group, self._pods, self._host)


def _needs_node(sim: Simulation, group: Group, count: int, host: Host) -> Verdict:
    return Verdict("needs_node", "new_node", _NeedInWords(sim, group, count, host), host.pool)


def note_placed(sim: Simulation, supply: Supply, on_ready_at_once: int, verdicts: dict[Group, Verdicts]) -> None:
    """Puts the verdicts of their placed pods first, for the groups in `verdicts`."""
    others, others_at_once = [], 0
    for position, placement in enumerate(sim.placements):
        group, rows, counts = placement
        if (own := verdicts.get(group)) is None:
            continue
        # Most groups of a large round are all on one new node.
        if counts[0] == group.count and rows[0] in supply.new_rows:
            own.insert(0, (_needs_node(sim, group, counts[0], sim.hosts[rows[0]]), counts[0]))
        else:
            others.append(placement)
            others_at_once += position < on_ready_at_once
    for group, placed in tally_placements(sim, supply, others, others_at_once).items():
        verdicts[group][:0] = placed_verdicts(sim, group, placed)


def placed_verdicts(sim: Simulation, group: Group, placed: Placed) -> list[tuple[Verdict, int]]:
    verdicts = []
    in_order = (
        sorted(placed.items(), key=lambda entry: _ORDER.index(entry[0][0])) if len(placed) > 1 else placed.items()
    )
    for (code, pool), (host, count) in in_order:
        if code == "new_node":
            verdict = _needs_node(sim, group, count, host)
        elif code == "room_being_freed":
            verdict = Verdict(
                "waiting_for_preemption",
                code,
                f"it fits {host.name} once the pods that are ending there are gone",
                pool,
            )
        elif code == "node_upcoming":
            verdict = Verdict(
                "waiting_for_node",
                code,
                f"it fits a node of {pool} that is on its way" if pool else f"it fits {host.name}, which is starting",
                pool,
            )
        else:
            when = (
                "; the scheduler has not retried it yet"
                if code == "room_exists" and group.pods
                else " once other pods are placed"
                if group.pods
                else ""
            )
            verdict = Verdict("fits_existing", code, f"it fits {host.name}{when}", pool)
        verdicts.append((verdict, count))
    return verdicts


def _left_unsaid(sim: Simulation, group: Group, pool: Pool) -> str | None:
    """What a declared template is silent on, if nothing else stands in the way."""

    def unsaid(refusal: Refusal) -> str | None:
        if refusal.about in _UNIVERSAL and refusal.about not in pool.rules.template.allocatable:
            return refusal.about
        return "devices" if refusal.code == "no_devices" else None

    for host in pool.templates if pool.learnt is None else ():
        if (found := list(map(unsaid, sim.refusals(group, host)))) and all(found):
            return found[0]
    return None


def beyond_packing(sim: Simulation, group: Group) -> Verdict | None:
    """The verdict if a pool that we cannot pack might take the group."""
    pools = sim.inventory.unpackable
    sim.budget.spent += 2 * len(pools)
    for pool in pools:
        if pool.external and pool.might_admit(group.rule):
            return Verdict("external", "external_pool", f"it is left to the provisioner of {pool.name}", pool.name)
    for pool in pools:
        if pool.packs and not pool.templates and pool.might_admit(group.rule):
            return Verdict(
                "unknown",
                "no_template",
                f"{pool.name} might take it, but has no started node and no template",
                pool.name,
            )
        if resource := _left_unsaid(sim, group, pool):
            return Verdict(
                "unknown", "template_incomplete", f"the template of {pool.name} does not state {resource}", pool.name
            )
    return None


def unfixable(sim: Simulation, words: wording.PoolWording, group: Group, fits_a_template: bool) -> Verdict:
    if not fits_a_template:
        return Verdict(
            "unfixable", "no_pool_fits", partial(words.why_no_pool, group, {}), brief=partial(words.main_cause, group)
        )
    # These depend on the placements, so they cannot be worded later.
    quotas = sim.quotas(group)
    templates = [host for pool in sim.inventory.pools.values() for host in pool.templates]
    sim.budget.spent += 3 * len(templates)
    refusals = {host: sorted(quotas.refusals(host), key=lambda own: own.about) for host in templates}
    return Verdict("unfixable", "barred_by_pods", partial(words.why_no_pool, group, refusals))
