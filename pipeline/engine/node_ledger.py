"""Keeps each node's history: how it was born, what was done to it since, and which pool it belongs to."""

from collections.abc import Mapping

from pipeline.model.config import LoggedConfig
from pipeline.model.names import INSTANCE_TYPE, REMOVAL
from pipeline.model.objects import Node
from pipeline.model.tables import Tables
from pipeline.model.times import MINUTE
from pipeline.sizing.cluster.history import Clock, History, NodePast, PoolPast
from pipeline.sizing.cluster.pools import pool_of
from pipeline.sizing.cluster.taints import taints_of
from pipeline.sizing.cluster.templates import declared_allocatable

_MOST_STARTUP_TAINTS = 32
_MOST_EDITED_LABELS = 64
# Some providers label a node only after it has registered.
_LABELLED_WITHIN = 2 * MINUTE


def see_nodes(
    history: History,
    tables: Tables,
    config: LoggedConfig,
    changed: Mapping[str, Node | None],
    clock: Clock,
    watched: bool,
) -> None:
    """`changed` has each node as it was before.

    `watched`: the news is fresh, so a new node's age need not come from another machine's clock.
    """
    for name, before in sorted(changed.items()):
        node, past = tables.nodes.get(name), history.nodes.get(name)
        if past and (node is None or node.uid != past.uid):
            _forget(history, name, clock.now, config)
            past = None
        if node is None:
            continue
        if past is None:
            past = history.nodes[name] = NodePast.first_seen(node, clock, watched, history.is_snapshot)
            past.used = name in tables.loads and tables.loads[name].busy > 0
            past.own_taints, before = taints_of(node), None
        past.see(node, clock.now)
        # The actuator gives a node back if the provider never deletes it.
        tainted = any(taint.key == REMOVAL for taint in node.taints)
        past.removed = past.removed and (node.ready != "True" or tainted)
        past.tainted = (clock.now if past.tainted is None else past.tainted) if tainted else None
        young = clock.now - past.born < config.policy.provision_timeout
        _see_pool_label(history, past, pool_of(node.labels, config) or "", config, young)
        _see_taints(history, past, node, young, clock.now)
        if before and before.labels != node.labels:
            _see_labels(past, before, node, young)


def see_occupied(history: History, names: set[str]) -> bool:
    """Returns whether a node has its first pod."""
    first = [past for name in names if (past := history.nodes.get(name)) and not past.used]
    for past in first:
        past.used = True
    for name in names:
        history.empty_since.pop(name, None)
        if name in history.nodes:
            history.nodes[name].was_drained = False
    return bool(first)


def _forget(history: History, name: str, now: int, config: LoggedConfig) -> None:
    node = history.nodes.pop(name)
    history.empty_since.pop(name, None)
    was_short_lived = node.asked_at is not None and now - node.born < config.policy.provision_timeout
    if was_short_lived and not (node.used or node.removed or node.fault or node.tainted) and node.pool in history.pools:
        past = history.pools[node.pool]
        # One may be chance; the provider will have another.
        if past.vanished_at is not None and node.asked_at is not None and node.asked_at >= past.vanished_at:
            past.back_off(now, f"{name} was deleted before it ran a pod, as was the node before it")
        past.vanished_at = now


def _see_taints(history: History, past: NodePast, node: Node, young: bool, now: int) -> None:
    """A node's own taints are those that it had when it turned Ready, less those that it shed."""
    taints = taints_of(node)
    if young and past.started is None and not past.used and (not past.was_ready or now == past.changed):
        past.own_taints += [taint for taint in taints if taint not in past.own_taints]
    is_closed = node.cordoned or any(taint not in past.own_taints and taint[0] != REMOVAL for taint in taints)
    past.closed_at = (now if past.closed_at is None else past.closed_at) if is_closed else None
    shed = [taint for taint in past.own_taints if taint not in taints]
    # Once a node has served with the taints that it was born with, taking one off is a change by hand.
    if not shed or (past.from_birth and past.used and not young):
        return
    past.own_taints = [taint for taint in past.own_taints if taint in taints]
    if past.pool and (young or past.from_birth):
        pool = history.pools.setdefault(past.pool, PoolPast())
        learnt = pool.learnt
        proven = {t["key"] for t in learnt.node["taints"] if t["key"] not in learnt.doubted} if learnt else set()
        keys = {taint[0] for taint in shed} - proven - {taint[0] for taint in taints} - {REMOVAL}
        pool.startup_taints = [*pool.startup_taints, *sorted(keys - {*pool.startup_taints})][-_MOST_STARTUP_TAINTS:]


def _see_labels(past: NodePast, before: Node, node: Node, young: bool) -> None:
    """Drivers add labels to a young node, and may correct their own. Any other change is an edit."""
    for key in sorted({key for key, _ in before.labels.items() ^ node.labels.items()}):
        if (not young or key not in node.labels) and len(past.edited_labels) < _MOST_EDITED_LABELS:
            past.edited_labels.setdefault(key, before.labels.get(key))
        if key in past.edited_labels and past.edited_labels[key] == node.labels.get(key):
            del past.edited_labels[key]


def _see_pool_label(history: History, past: NodePast, label: str, config: LoggedConfig, young: bool) -> None:
    """The provider of a live pool counts a node whatever is done to its label, and so must we."""
    is_held = past.pool in config.pools and config.pools[past.pool].live
    # A late label corrects our inference. Much later, one that names no configured pool is an edit by hand.
    if past.adopted and label and (young or label in config.pools):
        past.adopted, is_held = False, False
    if label != past.pool and not is_held:
        past.pool = label
        if label in history.pools and past.asked_at is None:
            past.asked_at = history.pools[label].take_asks(1)


def see_membership(history: History, tables: Tables, config: LoggedConfig, label_changed: bool) -> None:
    """After a change of config."""
    for name, past in history.nodes.items():
        is_held = not label_changed and past.pool in config.pools and config.pools[past.pool].live
        if name in tables.nodes and not is_held:
            past.pool, past.adopted = pool_of(tables.nodes[name].labels, config) or "", False


def _strays(history: History, tables: Tables, config: LoggedConfig, pool: str, proven: bool) -> list[NodePast]:
    """Nodes that may be the pool's, the likeliest first. Without proof from the provider they must look the part."""
    learnt, rules = history.pool(pool).learnt, config.pools.get(pool)
    model = Node.read(learnt.node) if learnt else None
    cpu = (model.allocatable if model else declared_allocatable(rules) if rules else {}).get("cpu", 0)

    def looks_the_part(node: Node) -> bool:
        if model and INSTANCE_TYPE in model.labels:
            return node.labels.get(INSTANCE_TYPE) == model.labels[INSTANCE_TYPE]
        return abs(node.allocatable.get("cpu", 0) - cpu) <= 0.15 * cpu

    found = [
        (bool(past.pool), not looks_the_part(node), -past.born, name)
        for name, past in history.nodes.items()
        if (not past.pool or (proven and past.pool not in config.pools))
        and (node := tables.nodes.get(name))
        and not node.is_control_plane
    ]
    return [history.nodes[name] for _, unlike, _, name in sorted(found) if proven or not unlike]


def match_provider(history: History, tables: Tables, config: LoggedConfig, pool: str, size: int, proven: bool) -> None:
    """Explains a provider's size that differs from our count by nodes whose label is missing or wrong."""
    members = {name: past for name, past in history.nodes.items() if past.pool == pool and not past.removed}
    if not members.keys() <= tables.nodes.keys():
        return  # The tables were dropped, and a listing is awaited.
    surplus = size - len(members) - sum(ask.count for ask in history.pool(pool).asks if ask.confirmed)
    for past in _strays(history, tables, config, pool, proven)[:surplus] if surplus > 0 else ():
        past.pool, past.adopted = pool, not past.pool
    labels = {name: pool_of(tables.nodes[name].labels, config) or "" for name in members if size < len(members)}
    for name in [name for name, label in sorted(labels.items()) if label != pool][: max(0, len(members) - size)]:
        members[name].pool, members[name].adopted = labels[name], False


def adopt_unlabelled(history: History, tables: Tables, config: LoggedConfig, clock: Clock) -> bool:
    """Takes a node that came without a pool's label for one that was asked for. Returns whether there was one."""
    adopted = False
    for name, pool in sorted(history.pools.items()):
        for past in _strays(history, tables, config, name, proven=False) if pool.asks else ():
            if pool.asks and past.born >= pool.asks[0].at and clock.passed(past.born, _LABELLED_WITHIN):
                past.pool, past.adopted, past.asked_at, adopted = name, True, pool.take_asks(1), True
    return adopted
