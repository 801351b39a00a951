"""Packing, against Cluster Autoscaler's estimator and first-fit-decreasing."""

import gc
import importlib.util
import random
import tempfile
import time
from pathlib import Path

import orjson

from pipeline.inputs.clusters import load_clusters
from pipeline.inputs.config_file import load_config
from pipeline.inputs.objects import read_entries
from pipeline.sizing.board import Board
from pipeline.sizing.buying import as_item
from pipeline.sizing.demand import find_demand
from pipeline.sizing.history import Clock
from pipeline.sizing.patterns import Item, node_count, pack
from tests.bench.report import best_of, figure
from tests.conftest import fleetscale
from tests.sizing.first_fit import first_fit_decreasing

GENERATOR = Path("../shared/tools/packing_load.py")
# Cluster Autoscaler 1.30.1: its time in units of `_loop`, its nodes on seeds 1 to 4, and our target ratio.
ESTIMATOR = {
    "uniform": (12.4, (2595, 2595, 2595, 2595), 100),
    "mixed": (4.2, (796, 759, 763, 710), 10),
    "constrained": (4.2, (262, 230, 262, 226), 10),
    "unique": (1.7, (327, 325, 323, 328), 2),
}


def _loop():
    table = {}
    for i in range(3_000_000):
        table[i & 4095] = i * 2


def _time_from_groups(folder):
    """From grouped pods to a node count: linking the groups' rules, then packing."""
    entries = read_entries([str(folder / "snapshot.json")], "default")
    (cluster,) = load_clusters(entries, "default", load_config(str(folder / "config.yaml")), None)
    fleet, timings = cluster.fleet(), []
    gc.collect()
    gc.freeze()
    for _ in range(5):
        groups = find_demand(cluster.tables, cluster.config.policy, Clock(0, 0)).groups
        started = time.perf_counter()
        room = Board(cluster.tables, fleet, groups).vector(fleet.pools["general"].templates[0].room)
        nodes = node_count(pack([as_item(group) for group in groups], room))
        timings.append(time.perf_counter() - started)
    whole_round = best_of(3, cluster.plan)[0]
    gc.unfreeze()
    return min(timings), whole_round, nodes


def _first_fit(generator, workload, seed):
    node = generator.SMALL if workload == "uniform" else generator.LARGE
    groups = enumerate(generator.groups(workload, random.Random(seed)))
    items = [Item((cpu, memory, 1), count, *[bool(rule) << n] * 2) for n, (count, cpu, memory, rule) in groups]
    return first_fit_decreasing(items, (node["cpu"], node["memory"], node["pods"]))


def run(seed):
    if not GENERATOR.exists():
        figure("packing", f"skipped: the estimator's figures belong to the workloads of {GENERATOR}")
        return
    spec = importlib.util.spec_from_file_location("packing_load", GENERATOR)
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    for workload, (loops, their_nodes, target) in ESTIMATOR.items():
        for own_seed in (1,) if workload == "uniform" else (1, 2, 3, 4, seed, seed + 1, seed + 2):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                bound = generator.write(workload, folder, own_seed)
                command = ("plan", folder / "snapshot.json", "--config", folder / "config.yaml", "-o", "json")
                cli_seconds, done = best_of(1, lambda: fleetscale(*command))  # noqa: B023
                nodes, ffd = orjson.loads(done.stdout)["pools"][0]["target"], _first_fit(generator, workload, own_seed)
                limits = [ffd, *their_nodes[own_seed - 1 : own_seed]]
                limits += [1.05 * bound] * (workload == "mixed") + [1.08 * bound] * (
                    workload == "constrained" and own_seed <= 4
                )
                over = f"{nodes / bound - 1:.1%} over the lower bound"
                figure(f"{workload}, seed {own_seed}", f"{nodes} nodes, {over}; first fit {ffd}", nodes <= min(limits))
                if workload == "uniform" or own_seed == seed:
                    theirs = loops * best_of(3, _loop)[0]
                    ours, whole_round, same = _time_from_groups(folder)
                    assert same == nodes
                    text = (
                        f"{ours * 1000:.1f} ms, {theirs / ours:.1f}x; whole round {whole_round * 1000:.0f} ms, "
                        f"{theirs / whole_round:.1f}x; plan {cli_seconds:.2f} s"
                    )
                    figure(f"{workload}, speed", text, theirs / ours >= target)
