"""Simulated clusters, and the real roles on Apache Kafka."""

import threading
from contextlib import closing

import orjson
import urllib3
from kafka import KafkaProducer

from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import SimCluster
from pipeline.sim.manifests import pod_spec
from pipeline.sim.server import serve_stores
from pipeline.transport.topics import partition_of
from tests.conftest import fleetscale, json_lines, write_json
from tests.stack.processes import free_port, wait_for
from tests.world import SMALL, pool_config


class Site:
    def __init__(self, bus, spawn, folder):
        self.bus, self.spawn, self.folder, self.port = bus, spawn, folder, free_port()
        self.cluster = SimCluster(boot_seconds=0)
        self.cluster.cloud.add_pool("general", MachineType(SMALL), 1)
        config = write_json(
            folder / "config.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general", min=1)}}
        )
        kubeconfig = write_json(folder / "kubeconfig", serve_stores({"east": self.cluster.store}))
        self.flags = (*bus.flags, "--kubeconfig", kubeconfig, "--config", config)
        self.key = folder / "key"
        self.key.write_text("a" * 32)
        self.signed_flags = (*self.flags, "--signing-key-file", self.key)
        self._replicas, self._stop = 0, threading.Event()

    def __enter__(self):
        threading.Thread(target=self._turn, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stop.set()

    def _turn(self):
        while not self._stop.wait(0.1):
            self.cluster.step()

    def start_hub(self, *sink_flags):
        self.agents = self.spawn("agents", *self.bus.flags, "--checkpoint-every", "2s")
        self.sink = self.spawn("audit", *self.bus.flags, "--data", "audit", "--listen", self.port, *sink_flags)

    def grow(self):
        """Each replica takes a node."""
        self._replicas = max(self._replicas + 1, 2)
        self.cluster.add_pods("Deployment", "shop", "web", 1 + (self._replicas == 2), pod_spec({"cpu": "3"}))
        wait_for(lambda: not self.cluster.unbound(), "a node to be bought")
        assert len(self.cluster.store.items("/api/v1/nodes")) == self._replicas

    def row(self):
        """Of the fleet's table, as the dashboard has it."""
        answer = urllib3.request("GET", f"http://127.0.0.1:{self.port}/api/v1/status", retries=False)
        return next(iter(orjson.loads(answer.data)["clusters"]), {})

    def wait_until(self, test, what):
        return wait_for(lambda: (row := self.row()) and test(row) and row, what, ignoring=urllib3.exceptions.HTTPError)

    def write(self, *values, topic="changes", partition=None):
        partition = partition_of("east", 2) if partition is None else partition
        with closing(KafkaProducer(bootstrap_servers=self.bus.kafka.servers)) as producer:
            for value in values:
                producer.send(self.bus.prefix + topic, value, b"east", partition=partition)

    def rejections(self):
        return [event["code"] for event in self.bus.events("rejected")]

    def verified(self, place="audit", **options):
        place = place if "://" in str(place) else self.folder / place
        return json_lines(fleetscale("replay", place, "--verify", "-o", "json", **options).stdout)[0]
