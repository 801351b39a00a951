"""Large clusters, made from the recording's real pods."""

import random
import uuid

from pipeline.engine.shard import Shard
from pipeline.model import wire
from pipeline.model.slim import Slimmer
from pipeline.telemetry import now_ms
from tests.builders import fixture_lines, logged, node

REFUSED = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "0/5000 nodes are available: 5000 Insufficient cpu.",
}
SAMPLE = next(
    e["object"]
    for e in fixture_lines("pod-events")
    if e["object"]["metadata"]["name"].startswith("web") and e["object"]["status"]["phase"] == "Running"
)


class Generator:
    """Thirty pods to a node and fifty to a Deployment, on nodes that are three quarters full."""

    def __init__(self, seed, nodes, pools=3):
        self.rng, self.nodes, self.pools = random.Random(seed), nodes, pools
        self.config = logged({"policy": {"max_nodes_per_scale_up": 100_000}})
        self._apps = {}

    def node(self, index):
        labels = {"node.kubernetes.io/instance-type": "standard-16", "topology.kubernetes.io/region": "region-1"}
        made = node(
            f"ip-10-{index >> 8}-{index & 255}-17.ec2.internal",
            f"pool-{index % self.pools}",
            "16",
            created=1_700_000_000_000,
            zone=f"zone-{index // self.pools % 3}",
            labels=labels,
        )
        made["status"]["allocatable"]["memory"] = f"{64 + index % self.pools}Gi"
        return made

    def pod(self, app, replica, on=None, cpu=None, **spec):
        if app not in self._apps:
            requests = {
                "cpu": cpu or f"{self.rng.randrange(200, 600, 50)}m",
                "memory": f"{self.rng.randrange(256, 2048, 128)}Mi",
            }
            owner = SAMPLE["metadata"]["ownerReferences"][0] | {"name": f"{app}-7d8d847864", "uid": self._uid()}
            metadata = {
                "namespace": f"team-{len(self._apps) % 40}",
                "ownerReferences": [owner],
                "labels": {"app": app, "pod-template-hash": "7d8d847864"},
            }
            container = SAMPLE["spec"]["containers"][0] | {"resources": {"requests": requests}}
            self._apps[app] = (
                SAMPLE["metadata"] | metadata,
                SAMPLE["spec"] | {"containers": [container], "initContainers": [], "nodeSelector": {}, **spec},
            )
        metadata, own = self._apps[app]
        status = {"phase": "Pending", "conditions": [REFUSED]} if on is None else {"phase": "Running"}
        name = None if on is None else f"ip-10-{on >> 8}-{on & 255}-17.ec2.internal"
        return SAMPLE | {
            "metadata": metadata | {"name": f"{app}-7d8d847864-{replica:05x}", "uid": self._uid()},
            "spec": own | {"nodeName": name},
            "status": status,
        }

    def _uid(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128)))

    def running(self, index, replica=None):
        return self.pod(
            f"service-{index % max(1, self.nodes * 30 // 50)}",
            index if replica is None else replica,
            on=self.rng.randrange(self.nodes),
        )

    def objects(self):
        yield from map(self.node, range(self.nodes))
        yield from map(self.running, range(self.nodes * 30))


class Log(Generator):
    """Writes the records that a watcher would."""

    def __init__(self, seed, nodes, name="large", pools=3):
        super().__init__(seed, nodes, pools)
        self.name, self.slimmer, self.ts = name, Slimmer(), now_ms()
        self.stream = wire.Stream(name, f"bench{seed}", uid=name)
        self._alive, self._made = [], nodes * 30

    def slim(self, objects):
        return [change for obj in objects for change in self.slimmer.put(obj["kind"], obj)]

    def listing(self):
        objects = list(self.objects())
        self._alive = objects[self.nodes :]
        self.listed = self.slim(objects)
        return [
            self.stream.write("begin", self.ts, config=self.config),
            *self.stream.batches(self.ts, self.listed),
            self.stream.write("end", self.ts),
            *self.records([]),
        ]

    def records(self, changes, step_ms=0, **fields):
        """One flush for each 500 changes."""
        found = []
        for start in range(0, len(changes) or 1, wire.BATCH_CHANGES):
            self.ts += step_ms
            found += self.stream.batches(self.ts, changes[start : start + wire.BATCH_CHANGES], **fields)
        return found

    def churn(self, count):
        """Pods are replaced; one change in twenty is a refused pod, which binds a little later."""
        changes, pending = [], []
        while len(changes) < count:
            slot, self._made = self.rng.randrange(len(self._alive)), self._made + 1
            changes += self.slimmer.delete("Pod", self._alive[slot])
            self._alive[slot] = bound = self.running(slot, self._made)
            if self.rng.random() < 0.105:
                changes += self.slim(
                    [bound | {"spec": bound["spec"] | {"nodeName": None}, "status": {"conditions": [REFUSED]}}]
                )
                pending.append(slot)
                changes += self.slim([self._alive[pending.pop(0)]] if len(pending) > 20 else [])
            else:
                changes += self.slim([bound])
        return changes


def fold(name, records, shard=None):
    shard = shard or Shard()
    events = [event for data in records for event in shard.fold(name, data).out.events]
    assert not [event for event in events if event["kind"] == "rejected"]
    return shard, events
