"""Starts and measures processes for the benchmarks."""

import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import orjson
import urllib3
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from tests.stack.processes import FLEETSCALE, Process, free_port, wait_for

PEERS_PYTHON = Path(".venv-peers/bin/python")


class Role(Process):
    def metric(self, name):
        text = urllib3.request("GET", f"http://127.0.0.1:{self.port}/metrics", retries=False).data.decode()
        return sum(map(float, re.findall(rf"(?m)^{name}\S* (\S+)$", text)))

    def wait_for_records(self, count):
        wait_for(
            lambda: self.metric("fleetscale_records_total") >= count, "the records", 600, urllib3.exceptions.HTTPError
        )


@contextmanager
def role(folder, bus, *arguments, program=(FLEETSCALE,)):
    port = free_port()
    process = Role([*program, *arguments, *bus.flags, "--metrics", port], folder / f"{arguments[0]}-{port}.log")
    process.port = port
    try:
        yield process
    finally:
        process.kill()


def publish(kafka, topic, records):
    with closing(KafkaProducer(bootstrap_servers=kafka.servers, linger_ms=5, batch_size=2**18)) as producer:
        for key, value in records:
            producer.send(topic, value, key.encode(), partition=0)
        producer.flush()


def run_peer(kafka, peer, topic, count, env=None):
    """Microseconds of CPU for each change, and the pods that it holds on nodes."""
    python = PEERS_PYTHON if peer.startswith("quix") else sys.executable
    command = [python, "-P", Path(__file__).with_name("peers.py"), peer, kafka.servers, topic, str(count)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | (env or {}))
    assert "RESULT" in done.stdout, done.stderr[-2000:]
    seconds, bound = done.stdout.partition("RESULT")[2].split()
    return float(seconds) * 1e6 / count, int(bound)


def new_topic(kafka, name):
    with kafka.admin() as admin:
        admin.create_topics({name: {"num_partitions": 1, "replication_factor": 1}})
    return name


@contextmanager
def decisions(bus):
    """Gives a function that waits for the next decision which passes a test."""
    with closing(KafkaConsumer(bootstrap_servers=bus.kafka.servers, auto_offset_reset="earliest")) as consumer:
        consumer.assign([TopicPartition(bus.prefix + "decisions", 0)])

        def wait(test):
            for _ in range(1200):
                found = [orjson.loads(record.value) for records in consumer.poll(100).values() for record in records]
                if any(event["kind"] == "decision" and test(event) for event in found):
                    return
            raise TimeoutError("no such decision")

        yield wait
