"""Small builders for API objects, and a harness that feeds the engine as a watcher would."""

import gzip
from itertools import count
from pathlib import Path

import orjson

from pipeline.engine import checkpoint
from pipeline.engine.shard import Shard
from pipeline.engine.snapshot import from_snapshot
from pipeline.hosts.parts import result_record
from pipeline.inputs.config_file import Config
from pipeline.model.names import HOSTNAME, ZONE
from pipeline.model.slim import Slimmer
from pipeline.model.times import DAY, SECOND, format_time, parse_time
from pipeline.model.wire import Stream
from pipeline.sim import manifests

START = parse_time("2027-01-04T12:00:00Z")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
GPU = "nvidia.com/gpu"
TEMPLATE = {"allocatable": {"cpu": "4", "memory": "16Gi"}}
WEBHOOK = {"type": "webhook", "url": "http://127.0.0.1:1/", "secret_env": "UNUSED"}


def fixture_text(name):
    return gzip.decompress((Path(__file__).with_name("fixtures") / f"{name}.jsonl.gz").read_bytes()).decode()


def fixture_lines(name):
    return [orjson.loads(line) for line in fixture_text(name).split("\n") if line]


def live(**rules):
    return {"max": 10, "template": TEMPLATE, "actuator": WEBHOOK, **rules}


def node(
    name,
    pool="general",
    cpu="4",
    ready="True",
    created=START - DAY,
    zone="",
    labels=None,
    taints=(),
    devices=None,
    annotations=None,
):
    made = manifests.node(
        name, {"pool": pool, **(labels or {})}, {"cpu": cpu, "memory": "16Gi", **(devices or {})}, taints, zone
    )
    made["metadata"] |= {
        "uid": f"uid-{name}",
        "creationTimestamp": format_time(created),
        "annotations": annotations or {},
    }
    made["status"]["conditions"] = [{"type": "Ready", "status": ready, "lastTransitionTime": format_time(created)}]
    return made


def pod(
    name,
    cpu="3",
    on=None,
    message="0/1 nodes are available: 1 Insufficient cpu.",
    app=None,
    requests=None,
    created=START,
    metadata=None,
    **spec,
):
    own = {
        "uid": f"uid-{name}",
        "creationTimestamp": format_time(created),
        "labels": {"app": app or name.rstrip("-0123456789")},
    }
    made = manifests.pod(
        "shop", name, manifests.pod_spec({"cpu": cpu, **(requests or {})}, **spec), **own | (metadata or {})
    )
    if on:
        made["spec"]["nodeName"], made["status"]["phase"] = on, "Running"
    elif message is not None:
        made["status"]["conditions"] = [
            {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        ]
    return made


def pods(name, number, **fields):
    return [pod(f"{name}-{index}", **fields) for index in range(number)]


def repelling(app, key=HOSTNAME, kind="podAntiAffinity"):
    return {kind: {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}]}}


def spread(app, key=ZONE, **fields):
    return [
        {
            "topologyKey": key,
            "maxSkew": 1,
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"app": app}},
            **fields,
        }
    ]


def workload(name, number, cpu="3", check="Pending", admitted=False, namespace="shop"):
    at = format_time(START)
    conditions = [
        {"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": at}
        for kind in ["QuotaReserved", *["Admitted"] * admitted]
    ]
    return {
        "apiVersion": manifests.KUEUE,
        "kind": "Workload",
        "metadata": {"name": name, "namespace": namespace, "uid": f"uid-{name}", "creationTimestamp": at},
        "spec": {
            "active": True,
            "queueName": "main",
            "podSets": [{"name": "main", "count": number, "template": {"spec": manifests.pod_spec({"cpu": cpu})}}],
        },
        "status": {
            "conditions": conditions,
            "admission": {"clusterQueue": "main", "podSetAssignments": [{"name": "main", "count": number}]},
            "admissionChecks": [{"name": "capacity", "state": check, "message": "", "lastTransitionTime": at}],
        },
    }


def kueue_object(kind, name, **spec):
    return {"apiVersion": manifests.KUEUE, "kind": kind, "metadata": {"name": name, "namespace": "shop"}, "spec": spec}


def taint(key, value=""):
    return [{"key": key, "value": value, "effect": "NoSchedule"}]


def cordoned(made):
    return made | {"spec": made["spec"] | {"unschedulable": True}}


def owned_by(kind, name):
    return {"ownerReferences": [{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": True}]}


def disruption_budget(app, namespace="shop", allowed=None, **spec):
    made = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": app, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": app}}, **spec},
    }
    return made if allowed is None else made | {"status": {"disruptionsAllowed": allowed}}


def storage_class(name, provisioner="csi.example.com"):
    fields = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
    return {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, **fields}


def volume(name, key, *values, kind="", size="10Gi", **spec):
    spec |= {"storageClassName": kind, "capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"]}
    if key:
        term = {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def claim(name, volume="", kind="", size="10Gi", namespace="shop", **metadata):
    spec = {"volumeName": volume, "storageClassName": kind, "accessModes": ["ReadWriteOnce"]}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": namespace, **metadata},
        "spec": spec | {"resources": {"requests": {"storage": size}}},
    }


def mounting(name):
    return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]


def logged(config):
    return Config({"pool_label": "pool", **config}).cluster("lab").logged()


def snapshot(objects, now=START, **config):
    slimmer = Slimmer()
    return from_snapshot(
        "lab", [change for obj in objects for change in slimmer.put(obj["kind"], obj)], logged(config), now
    )


def added(plan):
    return {name: pool.new for name, pool in plan.pools.items() if pool.new}


def verdict_counts(plan):
    counts = {}
    for verdict, own in plan.verdicts():
        counts[verdict.name] = counts.get(verdict.name, 0) + len(own)
    return counts


def result_of(decision, code="resized"):
    """An actuator's word that it has raised the pool's size."""
    return {
        "schema": 1,
        "kind": "actuation",
        "id": f"{decision['id']}/{code}",
        "cluster": decision["cluster"],
        "ts": decision["ts"],
        "decision": decision["id"],
        "pool": decision["pool"],
        "action": "scale_up",
        "outcome": "applied",
        "code": code,
        "reason": code,
        "before": decision["current"],
        "after": decision["provider_size"],
        "removed": [],
        "lost": None,
    }


_epochs = count()


class Lab:
    """One watcher and the engine behind it, on a clock that the test turns."""

    def __init__(self, *objects, shard=None, uid="uid-lab", name="lab", **config):
        self.shard, self.uid, self.name, self.config = shard or Shard(), uid, name, logged(config)
        self.ts, self.events, self.records = START, [], []
        self.objects = {(obj["kind"], obj["metadata"]["name"]): obj for obj in objects}
        self.relist()

    def feed(self, *records):
        before = len(self.events)
        for data in records:
            self.records.append(data)
            self.events += self.shard.fold(self.name, data).out.events
        assert not [event for event in self.events[before:] if event.get("code") == "engine_error"]
        return self.events[before:]

    def relist(self):
        self.stream, self.slimmer = Stream(self.name, f"listing{next(_epochs)}", uid=self.uid), Slimmer()
        changes = [change for obj in self.objects.values() for change in self.slimmer.put(obj["kind"], obj)]
        self.feed(
            self.stream.write("begin", self.ts, config=self.config),
            *self.stream.batches(self.ts, changes),
            self.stream.write("end", self.ts),
        )
        self.send([])

    def send(self, changes, **fields):
        return self.feed(*self.stream.batches(self.ts, changes, **fields))

    def put(self, *objects):
        self.objects |= {(obj["kind"], obj["metadata"]["name"]): obj for obj in objects}
        self.ts += SECOND
        return self.send([change for obj in objects for change in self.slimmer.put(obj["kind"], obj)])

    def delete(self, kind, *names):
        self.ts += SECOND
        return self.send(
            [change for name in names for change in self.slimmer.delete(kind, self.objects.pop((kind, name)))]
        )

    def reconfigure(self, **config):
        self.config = logged(config)
        return self.send([], config=self.config)

    def wait(self, duration, **fields):
        end = self.ts + duration
        while self.ts < end:
            self.ts = min(end, self.ts + 5 * SECOND)
            self.send([], **fields)

    def restart(self):
        self.shard = checkpoint.load(checkpoint.dump(self.shard))

    def result(
        self, pool, outcome="applied", code="resized", action="scale_up", after=None, removed=(), lost=None, **fields
    ):
        decision = self.decision(pool)
        fields |= {
            "action": action,
            "outcome": outcome,
            "removed": list(removed),
            "lost": lost,
            "ts": format_time(self.ts),
        }
        event = result_of(decision, code) | fields | ({} if after is None else {"after": after})
        self.feed(result_record(event, self.uid))
        self.wait(SECOND)

    def of(self, kind, **fields):
        return [event for event in self.events if event["kind"] == kind and fields.items() <= event.items()]

    def decision(self, pool="general"):
        return self.of("decision", pool=pool)[-1]

    def targets(self, pool="general"):
        """Each different target, in order."""
        targets = [event["target"] for event in self.of("decision", pool=pool)]
        return [target for index, target in enumerate(targets) if not index or target != targets[index - 1]]

    def verdict(self, name):
        return self.of("diagnosis", subject=f"pod/shop/{name}")[-1]["verdict"]

    def code(self, name):
        return self.of("diagnosis", subject=f"pod/shop/{name}")[-1]["code"]

    def removed(self):
        return {name for event in self.of("decision") for name in event["remove"]}

    def kept(self, pool="general"):
        return {entry["node"]: entry["code"] for entry in self.decision(pool)["kept"]}

    def plan(self):
        return self.shard.clusters[self.name].plan()
