"""The agents on Kafka: throughput, memory, replay, takeover, and one cluster's burst beside another."""

import resource
import time
import tracemalloc
from contextlib import ExitStack
from functools import cache
from statistics import median

import orjson
from kubernetes.client import ApiClient

from pipeline.engine import checkpoint
from pipeline.model import wire
from pipeline.transport.checkpoints import newest_complete
from tests.bench.large import SAMPLE, Log
from tests.bench.release import ROOT, fleetscale_in, released
from tests.bench.report import best_of, figure
from tests.bench.roles import decisions, new_topic, publish, role, run_peer
from tests.chaos.churn import resident_mib
from tests.conftest import Bus, fleetscale
from tests.stack.processes import wait_for

NODES, CHANGES = 5000, 600_000


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def send(bus, log, records):
    publish(bus.kafka, bus.prefix + "changes", [(log.name, data) for data in records])
    return len(records)


def _bound_after(changes):
    return sum(bool(change.get("node")) for change in {change["key"]: change for change in changes}.values())


@cache
def _load(seed, is_watch_down):
    log, fields = Log(seed, NODES), {"down": ["Node"]} if is_watch_down else {}
    listing, changes = log.listing(), log.churn(CHANGES)
    return log, listing, changes, log.records(changes, 250, **fields)


def _ours(kafka, folder, seed, source=ROOT, is_watch_down=False):
    """The time includes one checkpoint of the whole state, and leaving the group."""
    bus, (log, listing, changes, records) = Bus(kafka, 1), _load(seed, is_watch_down)
    with role(folder, bus, "agents", program=fleetscale_in(source)) as worker:
        worker.wait_for_line("ready, with partitions")
        empty, idle_cpu = resident_mib(worker), worker.metric("process_cpu_seconds_total")
        worker.wait_for_records(sent := send(bus, log, listing))
        before = worker.metric("process_cpu_seconds_total")
        worker.wait_for_records(sent + send(bus, log, records))
        grown, reaped = resident_mib(worker) - empty, children_cpu()
        worker.terminate()
        total = children_cpu() - reaped
    stored = {record.key: record.value for record in bus.records("checkpoints")}
    tables = checkpoint.load(newest_complete(0, stored)[1]).clusters[log.name].tables
    assert sum(bool(row[2]) for row in tables.pods.values()) == _bound_after(log.listed + changes)
    return (total - before) * 1e6 / len(changes), grown * 2**20 / len(tables.pods), total - idle_cpu, bus, changes


def _peers(kafka, seed, changes):
    found = {}
    for peer, count in (("faust", 40_000), ("quix", 300_000), ("quix-batched", CHANGES)):
        topic, own = new_topic(kafka, f"{peer}-{seed}"), changes[:count]
        batched = (("large", data) for data in wire.Stream("large", "peer").batches(1, own))
        publish(
            kafka,
            topic,
            batched if peer == "quix-batched" else ((change["key"], orjson.dumps(change)) for change in own),
        )
        found[peer], bound = run_peer(kafka, peer, topic, count)
        assert bound == _bound_after(own)
    return found


def _client_bytes_per_pod():
    client, text = ApiClient(), orjson.dumps(SAMPLE).decode()
    client.deserialize(text, "V1Pod", "application/json")
    tracemalloc.start()
    sample = [client.deserialize(text, "V1Pod", "application/json") for _ in range(200)]
    size = tracemalloc.get_traced_memory()[0] / len(sample)
    tracemalloc.stop()
    return size


def throughput(kafka, folder, seed):
    # With a watch down the tables are kept and no round runs, which is the peers' job.
    ours, _, _, _, changes = _ours(kafka, folder, seed, is_watch_down=True)
    with_rounds, bytes_per_pod, _, bus, _ = _ours(kafka, folder, seed)
    peers = _peers(kafka, seed, changes)
    figure(
        "agents", f"{1e6 / ours:,.0f} changes per CPU-second; {1e6 / with_rounds:,.0f} with sizing rounds and diagnoses"
    )
    with released() as old:
        # They take turns, as the machine's speed drifts.
        turns = [[_ours(kafka, folder, seed, source) for source in (old, ROOT)] for _ in range(3)]
    live_seconds, turns = median(own[2] for _, own in turns), [(theirs[0], own[0]) for theirs, own in turns]
    before, now = map(median, zip(*turns, strict=True))
    each = ", ".join(f"{theirs / own:.2f}" for theirs, own in turns)
    text = f"{1e6 / now:,.0f} against {1e6 / before:,.0f} per CPU-second with rounds, {before / now:.2f}x ({each})"
    figure("agents against 0.1.0", text, before / now >= 2)
    for name, peer, target in (
        ("Faust with a Table", "faust", 20),
        ("Quix with state", "quix", 2),
        ("Quix on our batches, no index or checkpoint", "quix-batched", 0),
    ):
        figure(
            f"agents against {name}",
            f"{1e6 / peers[peer]:,.0f} per CPU-second, {peers[peer] / ours:.2f}x",
            peers[peer] / ours >= target if target else None,
        )
    figure(
        "memory",
        f"{bytes_per_pod:.0f} B per pod; the client's objects take {_client_bytes_per_pod():,.0f} B",
        bytes_per_pod <= 1000,
    )

    with role(folder, bus, "audit", "--data", folder / "audit", "--listen", "0") as sink:
        sink.wait_for_records(len(bus.records("changes")))
        time.sleep(3)
        sink.terminate()
    seconds = median(
        best_of(1, lambda: fleetscale("replay", folder / "audit", "--verify"), children_cpu)[0] for _ in range(3)
    )
    figure(
        "replay --verify",
        f"{seconds:.1f} CPU-seconds; the live agents took {live_seconds:.1f}, {live_seconds / seconds:.2f}x",
        seconds <= live_seconds,
    )


def takeover_and_burst(kafka, folder, seed):
    bus, large, small = Bus(kafka, 1), Log(seed, NODES), Log(seed, 5, "small")
    with ExitStack() as stack:
        wait = stack.enter_context(decisions(bus))
        workers = [stack.enter_context(role(folder, bus, "agents", "--checkpoint-every", "5s", "-v")) for _ in range(2)]
        for worker in workers:
            worker.wait_for_line("ready, with partitions")
        time.sleep(3)
        send(bus, large, large.listing())
        send(bus, small, small.listing())
        wait_for(lambda: len(bus.records("checkpoints")) > 3, "a checkpoint of the large cluster")
        send(bus, large, large.records(large.churn(60_000), 250))
        time.sleep(3)
        survivor, owner = sorted(workers, key=lambda worker: worker.metric("fleetscale_records_total"))
        owner.kill()
        killed, seen = time.monotonic(), len(survivor.output())
        send(bus, large, large.records(large.slim([large.pod("probe", 0, cpu="15")]), 1000))
        wait_for(lambda: "is rebalancing" in survivor.output()[seen:], "the group to notice")
        noticed = time.monotonic()
        wait(lambda decision: "probe" in decision["reason"])
        seconds = time.monotonic() - noticed
        figure(
            "takeover of 150,000 pods",
            f"{seconds:.1f} s from the group noticing, which took {noticed - killed:.1f} s",
            seconds <= 15,
        )

        burst = large.records(
            large.slim(large.pod(f"burst-{n % 100}", n, cpu=f"{4000 + n % 100 * 50}m") for n in range(30_000)), 16
        )
        probe = small.records(small.slim([small.pod("probe", 0, cpu="15")]), 1000)
        send(bus, large, burst)
        started = time.monotonic()
        send(bus, small, probe)
        wait(lambda decision: decision["cluster"] == "small" and decision["action"] == "scale_up")
        seconds = time.monotonic() - started
        figure("a decision queued behind another cluster's 30,000 pods", f"{seconds:.2f} s", seconds <= 2)
