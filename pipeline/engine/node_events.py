"""Emits a `node` event at each turn in a node's life."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple

from pipeline.engine.output import Output
from pipeline.model.config import LoggedConfig
from pipeline.model.events import NodeChange, NodeEvent
from pipeline.model.names import INSTANCE_TYPE
from pipeline.model.objects import Node
from pipeline.model.tables import Tables
from pipeline.model.times import SECOND
from pipeline.sizing.cluster.history import History, NodePast


class Seen(NamedTuple):
    node: Node | None  # None if the tables were dropped since
    past: NodePast


def before_change(changed: Mapping[str, Node | None], history: History) -> dict[str, Seen]:
    return {name: Seen(node, copy(history.nodes[name])) for name, node in changed.items() if name in history.nodes}


def _changes(before: NodePast | None, past: NodePast) -> Iterator[NodeChange]:
    if before is None:
        yield "registered"
    if (past.ready == "True") != (before is not None and before.ready == "True"):
        yield "ready" if past.ready == "True" else "down"
    if before and before.tainted is None and past.tainted is not None and past.was_drained:
        yield "drained"


def _emit(change: NodeChange, name: str, seen: Seen, config: LoggedConfig, boot: int | None, out: Output) -> None:
    node, past = seen
    has_ended, is_bought = change in ("drained", "gone"), change == "registered" or boot is not None
    decision = past.removed_by if has_ended else past.bought_by if is_bought else None
    event: NodeEvent = {
        **out.envelope(),
        "kind": "node",
        "change": change,
        "node": name,
        "uid": past.uid,
        "pool": past.pool or None,
        "zone": (node.zone or None) if node else None,
        "instance_type": node.labels.get(INSTANCE_TYPE) if node else None,
        "price": config.pools[past.pool].price if past.pool in config.pools else None,
        "boot_seconds": None if boot is None else boot / SECOND,
        "lifetime_seconds": max(0, out.ts - node.created) / SECOND if has_ended and node and node.created else None,
        "decision": decision[0] if decision else None,
        "decision_code": decision[1] if decision else None,
    }
    out.emit(event)


def emit_node_events(
    before: dict[str, Seen], tables: Tables, history: History, config: LoggedConfig, now: int, out: Output
) -> None:
    for name in sorted(tables.changed_nodes):
        was, past = before.get(name), history.nodes.get(name)
        if was and (past is None or past.uid != was.past.uid):
            _emit("gone", name, was, config, None, out)
            was = None
        if past is None:
            continue
        if was is None and past.asked_at is not None:
            past.bought_by = history.pool(past.pool).asked_by
        is_first_start = past.from_birth and not (was and was.past.was_ready)
        boot = now - (past.born if past.asked_at is None else past.asked_at) if is_first_start else None
        for change in _changes(was.past if was else None, past):
            _emit(change, name, Seen(tables.nodes[name], past), config, boot if change == "ready" else None, out)
