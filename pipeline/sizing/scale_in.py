"""Finds idle nodes, and those of them that may go."""

from collections import Counter

from pipeline.model.config import Policy
from pipeline.model.tables import Tables
from pipeline.sizing.guards import LONG_DOWN
from pipeline.sizing.history import Clock, History
from pipeline.sizing.pools import Pool
from pipeline.sizing.templates import Host

MOST_REMOVALS = 10


def empty_hosts(pool: Pool, tables: Tables) -> list[Host]:
    """Ready or down nodes that run nothing which a removal would harm."""
    loads = tables.loads
    return [h for h in pool.hosts if not ((load := loads.get(h.name)) and load.busy) and h.state in ("ready", "down")]


def _is_protected(host: Host, tables: Tables) -> bool:
    load = tables.loads.get(host.name)
    by_pod = load is not None and any(shape.protected for shape in load.shapes)
    return by_pod or host.node is None or host.node.cordoned or host.node.protected


def choose_removals(
    pool: Pool, unused: list[Host], floor: int, tables: Tables, policy: Policy, history: History, clock: Clock
) -> list[str]:
    """`unused`: the empty nodes on which the plan places nothing."""
    past = history.pool(pool.name)
    most = min(MOST_REMOVALS, len(pool.hosts) - pool.states["removed"] - floor)
    if not unused or most <= 0 or history.is_snapshot or not pool.rules.scale_in:
        return []
    newest = max(history.nodes[host.name].born for host in pool.hosts)
    timers = [(newest, policy.idle_after), (past.grew_at, policy.idle_after), (past.no_removal_until, 0)]
    if not all(clock.passed(*timer) for timer in timers):
        return []

    def is_due(host: Host) -> bool:
        since = max(history.empty_since.get(host.name, clock.now), history.nodes[host.name].changed)
        return clock.passed(since, policy.idle_after if host.state == "ready" else LONG_DOWN)

    due = [host for host in unused if is_due(host) and not _is_protected(host, tables)]
    sizes = Counter(host.zone for host in pool.hosts if host.state != "removed")
    chosen: list[str] = []
    while due and len(chosen) < most:
        # Dead nodes first, then from the largest zone, since cloud groups rebalance by killing nodes.
        host = min(due, key=lambda host: (host.state != "down", -sizes[host.zone]))
        due.remove(host)
        sizes[host.zone] -= 1
        chosen.append(host.name)
    return sorted(chosen)
