"""Simulated clusters under a changing load, and every role as a process that is restarted when it ends."""

import random
import secrets
import sys
import threading
from contextlib import ExitStack

from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import SimCluster
from pipeline.sim.manifests import pod_spec
from pipeline.sim.server import serve_stores
from pipeline.telemetry import now_ms
from pipeline.watch.api import ApiError
from tests.conftest import Bus, write_json
from tests.stack.processes import Process, free_port
from tests.world import SMALL, pool_config

CONFIG = {
    "pool_label": "pool",
    "policy": {"idle_after": "5s", "consolidate": True, "max_draining": 2},
    "pools": {"general": pool_config("general", min=1, max=12)},
}
CPUS = {"web": "1", "api": "2", "job": "3"}
SESSION_SECONDS = 6
ACTUATORS, SINKS = ("actuate-a", "actuate-b"), ("audit-a", "audit-b")


class WitnessedCluster(SimCluster):
    """Notes each change to its pool's size, each eviction, and each pod that a removal killed."""

    def __init__(self):
        super().__init__(boot_seconds=1)
        self.cloud.add_pool("general", MachineType(SMALL), 1)
        self.resizes, self.killed, self._marks = [], [], []
        self.evicted, self.refuses_evictions = [], False
        self._call, self.store.call = self.store.call, self._witness
        self.failing = {}  # by plural: the status that its watches end with
        self._lines_after, self.store.lines_after = self.store.lines_after, self._watch
        self.store.items = self._ordinary_items

    def _ordinary_items(self, path, **params):
        """The simulated scheduler and Kueue are spared the objects and failures that the roles meet."""
        return [obj for obj in self._call("GET", path, **params)["items"] if "is_odd" not in obj]

    def _watch(self, plural, *arguments):
        if status := self.failing.get(plural):
            raise ApiError("the fault that was asked for", status)
        return self._lines_after(plural, *arguments)

    def _evict(self, path, body):
        pod = self._call("GET", path.removesuffix("/eviction"))
        if self.refuses_evictions:
            raise ApiError("Cannot evict pod as it would violate the pod's disruption budget.", 429)
        self.evicted.append(pod["metadata"]["uid"])
        return self._call("POST", path, body)

    def _witness(self, method, path, body=None, **params):
        if self.failing.get(path.rpartition("/")[2]) == 403:
            raise ApiError("forbidden", 403)
        with self.store.changed:
            if path.endswith("/eviction"):
                return self._evict(path, body)
            if method == "DELETE" and path.startswith("/api/v1/nodes/"):
                self.killed += self.store.items(
                    "/api/v1/pods", fieldSelector=f"spec.nodeName={path.rpartition('/')[2]}"
                )
            if method == "PATCH" and "/machines/" in path:
                # Noted now: an earlier lowering may take this Machine, and leave its own for the next.
                self._marks.append((path.rpartition("/")[2], str(body)))
            if method != "PATCH" or "machinedeployments" not in path:
                return self._call(method, path, body, **params)
            before, answer = self._call("GET", path)["spec"]["replicas"], self._call(method, path, body)
            key = answer["metadata"].get("annotations", {}).get("fleetscale.io/lowered-for", " ").split(" ")[-1]
            marked = sorted({machine for machine, mark in self._marks if key and key in mark})
            self.resizes.append((now_ms(), before, answer["spec"]["replicas"], marked))
            return answer


class Fleet(ExitStack):
    def __init__(self, kafka, folder, clusters, seed, changes_per_second):
        super().__init__()
        self.kafka, self.folder, self.bus = kafka, folder, Bus(kafka, partitions=4)
        self.clusters = {f"c{index:02d}": WitnessedCluster() for index in range(clusters)}
        self.kubeconfig = write_json(
            folder / "kubeconfig", serve_stores({name: c.store for name, c in self.clusters.items()})
        )
        self._config = write_json(folder / "config.yaml", CONFIG)
        self.key = folder / "signing-key"
        self.key.write_text(secrets.token_hex(32))
        self.roles, self.ports, self.exits = {}, {}, []
        self.changing, self._rate, self._rng = True, changes_per_second, random.Random(seed)
        self._stop, self.lock = threading.Event(), threading.RLock()

    def __enter__(self):
        names = list(self.clusters)
        self.start_watcher("watch-a", names[::2])
        self.start_watcher("watch-b", names[1::2])
        self.start_worker("agents-a")
        self.start_worker("agents-b")
        for name in ACTUATORS:
            self.start(name, "actuate", *self._cluster_flags(names, self.kubeconfig))
        for name in SINKS:
            self.start(name, "audit", "--data", self.folder / name, "--listen", "0", "--file-size", "1Mi")
        thread = threading.Thread(target=self._turn)
        thread.start()
        self.callback(thread.join)
        self.callback(self._stop.set)
        return self

    def _cluster_flags(self, names, kubeconfig):
        return (
            "--signing-key-file",
            self.key,
            "--kubeconfig",
            kubeconfig,
            "--config",
            self._config,
            *(f"--context={name}" for name in names),
        )

    def start(self, name, *arguments):
        self.ports[name] = free_port()
        command = [sys.executable, "-m", "tests.chaos.shim", *arguments, *self.bus.flags, "--metrics", self.ports[name]]
        with self.lock:
            self.roles[name] = Process(command, self.folder / f"{name}.log")
            self.callback(self.roles[name].kill)

    def start_watcher(self, name, clusters, kubeconfig=None):
        self.start(name, "watch", *self._cluster_flags(clusters, kubeconfig or self.kubeconfig))

    def start_worker(self, name):
        self.start(name, "agents", "--session-timeout", f"{SESSION_SECONDS}s", "--checkpoint-every", "3s")

    def release(self, name):
        """Takes a role out of supervision."""
        with self.lock:
            return self.roles.pop(name)

    def _turn(self):
        while not self._stop.wait(0.25):
            for cluster in self.clusters.values():
                if self.changing and self._rng.random() < self._rate / 4:
                    app = self._rng.choice(list(CPUS))
                    cluster.deploy("shop", app, self._rng.randint(0, 7), pod_spec({"cpu": CPUS[app]}))
                cluster.step()
            with self.lock:
                for name, role in self.roles.items():
                    if not role.alive:
                        self.exits.append((name, role.child.returncode))
                        role.start()
