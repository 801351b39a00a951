"""A fleet on Kafka for ten minutes: signed clusters of 3,000 pods, each with 10 changes a second.

Pods are replaced all the time. Every two minutes a cluster also gets pods that fit nowhere, for half a minute.
The records are made beforehand, so that the one machine's cores are left to Kafka and the hub.
"""

import os
import random
import threading
import time
from contextlib import ExitStack, closing
from statistics import quantiles

import orjson
import urllib3
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from pipeline.model import wire
from pipeline.model.times import MINUTE, SECOND, parse_time
from pipeline.telemetry import now_ms
from pipeline.transport.topics import partition_of
from tests.bench.large import Log
from tests.bench.report import best_of, figure
from tests.bench.roles import role
from tests.chaos.churn import resident_mib
from tests.conftest import Bus
from tests.stack.processes import free_port, wait_for

CLUSTERS = int(os.environ.get("CLUSTERS", 1000))
LENGTH = int(float(os.environ.get("MINUTES", 10)) * MINUTE)
WORKERS = int(os.environ.get("WORKERS", 2))
PARTITIONS, NODES, DIFFERENT_LOADS = 24, 100, 25
URGENT, ORDINARY = 20, 250  # how long a watcher gathers changes


class Load(Log):
    def _happenings(self):
        """When, whether it is urgent, and the objects that came or went."""
        at = 0
        while (at := at + int(self.rng.expovariate(10 / 3) * SECOND)) < LENGTH:
            slot, self._made = self.rng.randrange(len(self._alive)), self._made + 1
            gone, new = self._alive[slot], self.running(slot, self._made)
            self._alive[slot] = new
            yield at, False, [new | {"spec": new["spec"] | {"nodeName": None}, "status": {}}, new], []
            yield max(0, at - self.rng.randrange(SECOND)), False, [], [gone]
        for at in range(self.rng.randrange(2 * MINUTE), LENGTH, 2 * MINUTE):
            burst = [self.pod(f"burst-{at}", number, cpu="15") for number in range(3)]
            yield at, True, burst, []
            yield at + 30 * SECOND, False, [], burst

    def flushes(self):
        """As a watcher batches them, with a heartbeat after a second of quiet."""
        found, changes, due = [], [], SECOND
        for at, is_urgent, come, gone in sorted(self._happenings(), key=lambda own: own[0]):
            while at > due:
                found.append((due, changes))
                changes, due = [], due + SECOND
            changes += self.slim(come) + [own for pod in gone for own in self.slimmer.delete("Pod", pod)]
            due = min(due, at + (URGENT if is_urgent else ORDINARY))
        return [own for own in found if own[0] < LENGTH]


class Fleet:
    def __init__(self, seed):
        self.loads = [Load(seed * 1000 + number, NODES) for number in range(DIFFERENT_LOADS)]
        for load in self.loads:
            load.listing()
            load.planned = load.flushes()
        self.streams = [wire.Stream(f"c{number:04}", "bench", uid=f"c{number}") for number in range(CLUSTERS)]
        self._rng = random.Random(seed)

    def _each(self):
        return ((stream, self.loads[number % DIFFERENT_LOADS]) for number, stream in enumerate(self.streams))

    def listings(self):
        for stream, load in self._each():
            now = now_ms()
            records = [stream.write("begin", now, config=load.config), *stream.batches(now, load.listed)]
            for data in (*records, stream.write("end", now), *stream.batches(now, [])):
                yield 0, stream.cluster, wire.signed(data, ["bench"], stream.cluster)

    def timetable(self):
        """Each record with the time at which to send it. The first is due when making them all is expected to end."""
        sample, count = self.loads[0].planned[:500], sum(len(load.planned) for _, load in self._each())
        trial = wire.Stream("trial", "trial", uid="trial")
        seconds = best_of(1, lambda: [wire.signed(next(trial.batches(1, own)), ["x"], "trial") for _, own in sample])[0]
        start, records = now_ms() + int(1.6 * SECOND * seconds * count / len(sample)) + 5 * SECOND, []
        for stream, load in self._each():
            shift = start + self._rng.randrange(5 * SECOND)
            for at, changes in load.planned:
                for data in stream.batches(shift + at, changes):
                    records.append((shift + at, stream.cluster, wire.signed(data, ["bench"], stream.cluster)))
        records.sort(key=lambda own: own[0])
        assert now_ms() < start, "making the records took longer than expected"
        return start, records, sum(len(changes) for _, load in self._each() for _, changes in load.planned)


def _send(bus, records):
    with closing(
        KafkaProducer(bootstrap_servers=bus.kafka.servers, linger_ms=10, batch_size=2**17, metrics_enabled=False)
    ) as producer:
        count = 0
        for due, name, data in records:
            count += 1
            if (early := due - now_ms()) > 0:
                time.sleep(max(early, 20) / SECOND)
            producer.send(bus.prefix + "changes", data, name.encode(), partition=partition_of(name, PARTITIONS))
        producer.flush()
    return count


def _time_decisions(bus, start, delays, stop):
    with closing(KafkaConsumer(bootstrap_servers=bus.kafka.servers, auto_offset_reset="earliest")) as consumer:
        consumer.assign([TopicPartition(bus.prefix + "decisions", part) for part in range(PARTITIONS)])
        while not stop.is_set():
            events = [orjson.loads(own.value) for records in consumer.poll(100).values() for own in records]
            times = (parse_time(event["ts"]) for event in events if event["kind"] == "decision")
            delays += [now_ms() - ts for ts in times if ts >= start]


def _folded(roles):
    return sum(own.metric("fleetscale_records_total") for own in roles)


def _time_pages(port):
    for name, path in (
        ("the front page", "/"),
        ("a search that finds much", "/search?q=service-4"),
        ("a search that finds nothing", "/search?q=no-such-thing"),
        ("a search for one node", f"/search?q=c{CLUSTERS - 1:04}+ip-10-0-7-17"),
    ):
        timings = sorted(
            best_of(1, lambda own=path: urllib3.request("GET", f"http://127.0.0.1:{port}{own}"))[0] for _ in range(9)
        )
        figure(
            f"{name}, at {CLUSTERS:,} clusters",
            f"median {timings[4] * 1000:.0f} ms, worst {timings[-1] * 1000:.0f} ms",
            timings[4] <= 0.2,
        )


def run(kafka, folder, seed):
    bus, fleet, port = Bus(kafka, PARTITIONS), Fleet(seed), free_port()
    with ExitStack() as stack:
        workers = [stack.enter_context(role(folder, bus, "agents")) for _ in range(WORKERS)]
        sink = stack.enter_context(role(folder, bus, "audit", "--data", folder / "fleet", "--listen", port))
        for worker in workers:
            worker.wait_for_line("ready, with partitions")
        time.sleep(5)
        sent = _send(bus, fleet.listings())
        wait_for(lambda: min(_folded(workers), _folded([sink])) >= sent, "the listings", 900)
        start, records, changes = fleet.timetable()
        time.sleep(max(0, start - now_ms()) / SECOND)

        delays, stop, cpu = [], threading.Event(), "process_cpu_seconds_total"
        stack.callback(stop.set)
        threading.Thread(target=_time_decisions, args=(bus, start, delays, stop)).start()
        before = [own.metric(cpu) for own in (sink, *workers)]
        sent += _send(bus, records)
        behind = sent - _folded(workers), sent - _folded([sink])
        wait_for(lambda: min(_folded(workers), _folded([sink])) >= sent, "the hub to catch up", 1800)
        seconds = (now_ms() - start) / SECOND
        cores = [(own.metric(cpu) - was) / seconds for own, was in zip((sink, *workers), before, strict=True)]
        peak = int(next(line for line in open(f"/proc/{sink.child.pid}/status") if "VmHWM" in line).split()[1]) / 1000  # noqa: SIM115
        assert not bus.events("rejected")

        load = f"{changes * SECOND / LENGTH:,.0f} changes in {len(records) * SECOND / LENGTH:,.0f} records a second"
        figure(
            f"{CLUSTERS:,} clusters for {LENGTH / MINUTE:g} minutes",
            f"{load}; at the end the agents were {behind[0]:.0f} records behind, and the sink {behind[1]:.0f}",
            max(behind) < 3 * len(records) * SECOND / LENGTH,
        )
        cuts = quantiles(delays, n=100)
        figure("their decisions", f"{len(delays):,}; median {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms", cuts[98] <= 500)
        figure(f"their {WORKERS} workers", f"{sum(cores[1:]):.2f} cores, {sum(map(resident_mib, workers)):,.0f} MiB")
        stored = sum(path.stat().st_size for path in (folder / "fleet").iterdir()) / 2**30
        figure(
            "their sink",
            f"{cores[0]:.2f} cores, at most {peak:.0f} MB; it stored {stored:.2f} GiB",
            cores[0] <= 0.25 and peak <= 300,
        )
        _time_pages(port)
