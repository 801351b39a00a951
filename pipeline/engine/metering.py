"""Meters what nodes cost, and shares that out among those who requested them.

Node time is counted exactly, as nodes come and go. Who used it is only sampled, so that a pod's change costs
nothing here.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.memory import Memory, Meter, Share
from pipeline.engine.output import Output
from pipeline.model.config import LoggedConfig
from pipeline.model.events import Usage
from pipeline.model.objects import Shape
from pipeline.model.quantity import count_accelerators
from pipeline.model.tables import Tables
from pipeline.model.teams import team_of
from pipeline.model.times import HOUR, MINUTE, SECOND, format_time
from pipeline.sizing.cluster.history import History

INTERVAL = HOUR
_SAMPLE_EVERY = MINUTE
_REST_FOR_EACH_POD = 2  # milliseconds, as a sample of a large cluster is costly
_LONGEST_SILENCE = MINUTE  # over a shorter one, such as a new listing, the nodes are taken to have stayed

Amounts = NDArray[np.float64]  # CPUs, GiB of memory and accelerators
Payer = tuple[str | None, tuple[tuple[str, str], ...]]  # a namespace, and its team's labels
_NOBODY: Payer = None, ()


def _amounts(resources: Iterable[tuple[str, int]]) -> tuple[float, float, float]:
    own = dict(resources)
    return own.get("cpu", 0) / 1000, own.get("memory", 0) / 2**30, count_accelerators(own.items())


def _requests(nodes: list[str], tables: Tables, team_labels: list[str]) -> dict[Payer, Amounts]:
    pods: dict[Shape, int] = {}
    for name in nodes:
        for shape, count in tables.loads[name].shapes.items() if name in tables.loads else ():
            pods[shape] = pods.get(shape, 0) + count
    by_payer: dict[Payer, Counter[str]] = {}
    for shape, count in pods.items():
        team = tuple(team_of(shape.namespace, shape.labels, team_labels, tables).items())
        totals = by_payer.setdefault((shape.namespace, team), Counter())
        for resource, amount in shape.requests:
            totals[resource] += amount * count
    return {payer: np.array(_amounts(by_payer[payer].items())) for payer in sorted(by_payer)}


def shares_of(nodes: list[str], tables: Tables, team_labels: list[str]) -> Iterator[tuple[Payer, float, Amounts]]:
    """Each payer's part of these nodes, and what it requests on an average one. The parts add up to one."""
    offered: Counter[str] = Counter()
    for name in nodes:
        offered.update(tables.nodes[name].allocatable)
    allocatable, requests = np.array(_amounts(offered.items())), _requests(nodes, tables, team_labels)
    requested = sum(requests.values(), np.zeros(3))
    # Pods that name their node can ask for more than it has.
    whole, is_offered, rest = np.maximum(allocatable, requested), allocatable > 0, 1.0
    for payer, own in requests.items() if is_offered.any() else ():
        part = float(np.mean(own[is_offered] / whole[is_offered]))
        rest -= part
        yield payer, part, own / len(nodes)
    yield _NOBODY, max(rest, 0), (whole - requested) / max(len(nodes), 1)


def nodes_by_pool(tables: Tables, history: History) -> dict[str, list[str]]:
    by_pool: dict[str, list[str]] = {}
    for name in tables.nodes.keys() & history.nodes.keys():
        by_pool.setdefault(history.nodes[name].pool, []).append(name)
    return by_pool


def count_nodes(meter: Meter, history: History) -> None:
    meter.nodes = dict(Counter(past.pool for past in history.nodes.values()))


def pass_time(memory: Memory, now: int, is_seen: bool, is_recording: bool) -> None:
    """Call before the nodes change."""
    meter = memory.meter
    elapsed = now - meter.counted_to
    if meter.start is None:
        count_nodes(meter, memory.history)
        meter.start = meter.sampled_at = now
    elif not is_seen:
        return
    elif elapsed > 0 and (elapsed <= _LONGEST_SILENCE or is_recording):
        meter.counted += elapsed
        for pool, nodes in meter.nodes.items():
            meter.unshared[pool] = meter.unshared.get(pool, 0) + nodes * elapsed
    meter.counted_to = now


def sample(meter: Meter, tables: Tables, history: History, config: LoggedConfig) -> None:
    """Shares out the node time since the last sample, as the pools are used now."""
    by_pool = nodes_by_pool(tables, history)
    for pool, milliseconds in sorted(meter.unshared.items()):
        hours, price = milliseconds / HOUR, config.pools[pool].price if pool in config.pools else None
        for (namespace, team), part, amounts in shares_of(by_pool.get(pool, []), tables, config.policy.team_labels):
            share = meter.shares.setdefault(repr((pool, namespace, team)), Share(pool, namespace, dict(team)))
            share.node_hours += part * hours
            share.cost = share.cost if price is None else (share.cost or 0) + part * hours * price
            share.resource_hours = (amounts * hours + share.resource_hours).tolist()
    meter.unshared, meter.sampled_at = {}, meter.counted_to
    count_nodes(meter, history)  # A node without a label may have been given a pool since.


def is_sample_due(meter: Meter, tables: Tables) -> bool:
    every = max(_SAMPLE_EVERY, _REST_FOR_EACH_POD * len(tables.pods))
    return abs(meter.counted_to - meter.sampled_at) >= every or is_interval_over(meter)


def is_interval_over(meter: Meter) -> bool:
    return meter.start is not None and meter.counted_to // INTERVAL != meter.start // INTERVAL


def close_interval(meter: Meter, out: Output) -> None:
    """Call after a sample."""
    if meter.start is None:
        return
    missing = max(0, meter.counted_to - meter.start - meter.counted) / SECOND
    shares = [share for _, share in sorted(meter.shares.items())]
    for share in shares or [Share("", None, {})] * bool(missing):
        cpu_hours, memory_gib_hours, accelerator_hours = (round(hours, 9) for hours in share.resource_hours)
        event: Usage = {
            **out.envelope(),
            "kind": "usage",
            "start": format_time(meter.start),
            "missing_seconds": missing,
            "pool": share.pool or None,
            "namespace": share.namespace,
            "labels": share.labels,
            "node_hours": round(share.node_hours, 9),
            "cpu_hours": cpu_hours,
            "memory_gib_hours": memory_gib_hours,
            "accelerator_hours": accelerator_hours,
            "cost": None if share.cost is None else round(share.cost, 9),
        }
        out.emit(event)
    meter.start, meter.counted, meter.shares = meter.counted_to, 0, {}
