"""Whether a gang that has no nodes now could ever have them. An answer that ends a job rests on this."""

from collections import Counter
from dataclasses import replace

from pipeline.model.names import names_an_area
from pipeline.model.objects import NodeRule
from pipeline.model.selectors import Toleration
from pipeline.sizing.cluster.pools import Pool
from pipeline.sizing.cluster.templates import Host, declared_allocatable
from pipeline.sizing.demand.groups import Group
from pipeline.sizing.grow.guesses import Guesser
from pipeline.sizing.simulate.simulation import Simulation


def _whatever_the_taints(group: Group) -> NodeRule:
    """A taint proves nothing: it may pass, and admission plugins add tolerations."""
    return group.rule._replace(tolerations=(Toleration(operator="Exists"),))


def _is_too_small(group: Group, host: Host) -> bool:
    """A resource that a node lacks altogether may still come, or be served through DRA."""
    return any(0 < host.allocatable.get(name, 0) < amount for name, amount in group.requests)


def _rules_out(pool: Pool, group: Group, guesser: Guesser, trusts_config: bool) -> bool:
    rule = _whatever_the_taints(group)
    if not pool.might_admit(rule):
        return True
    if not (pool.packs and pool.templates) or guesser.guess(pool, group):
        return False
    if pool.learnt is None:
        return trusts_config and all(_is_too_small(group, host) for host in pool.templates)
    declared = declared_allocatable(pool.rules)

    def rules_out(host: Host) -> bool:
        # The config may tell of larger machines than were seen, and the pool may have zones that were not.
        largest = {name: max(amount, declared.get(name, 0)) for name, amount in host.allocatable.items()}
        has_labels = rule.might_hold(lambda own: names_an_area(own.key) or own.accepts(host.labels.get(own.key)))
        return not has_labels or _is_too_small(group, replace(host, allocatable=largest))

    return all(map(rules_out, pool.templates))


def fits_no_node(sim: Simulation, group: Group, trusts_config: bool) -> bool:
    """Whether labels and sizes rule out every node and pool. A declared size counts if it `trusts_config`."""
    inventory, guesser = sim.inventory, Guesser(sim)
    hosts = (inventory.hosts[row] for row in inventory.admitting(_whatever_the_taints(group)).nonzero()[0])
    return all(_is_too_small(group, host) for host in hosts) and all(
        _rules_out(pool, group, guesser, trusts_config) for pool in inventory.pools.values()
    )


def _fleet_at_max(sim: Simulation, groups: list[Group]) -> Counter[Host] | None:
    """The nodes that could take any of the pods if every pool were at its `max`. None if there is no bound."""
    unpooled = (
        host for host in sim.inventory.hosts if not host.pool and not (host.node and host.node.is_control_plane)
    )
    hosts, guesser = Counter(replace(sim.as_if_empty(host), taints=()) for host in unpooled), Guesser(sim)
    for pool in sim.inventory.pools.values():
        if not (pool.packs and pool.templates):
            if any(pool.might_admit(group.rule) for group in groups):
                return None
        elif useful := [host for host in pool.templates if any(sim.holds(group, host) for group in groups)]:
            if pool.rules.limit is None:
                return None
            in_each_zone = -(-max(pool.rules.limit, len(pool.hosts)) // len(pool.templates))
            hosts.update(dict.fromkeys(useful, in_each_zone))
        elif any(guesser.guess(pool, group) for group in groups):
            return None
    return Counter({host: count for host, count in hosts.items() if any(sim.holds(group, host) for group in groups)})


def exceeds_max(sim: Simulation, groups: list[Group]) -> bool:
    """Whether the pods would not fit even if their pools were at `max`, and ran nothing else."""
    if (hosts := _fleet_at_max(sim, groups)) is None:
        return False
    totals: Counter[str] = Counter()
    for group in groups:
        if sum(sim.holds(group, host) * count for host, count in hosts.items()) < group.count:
            return True
        totals.update({name: amount * group.count for name, amount in group.requests})
    return any(
        total > sum(host.room.get(name, 0) * count for host, count in hosts.items()) for name, total in totals.items()
    )
