"""What must hold after the faults."""

from collections import Counter

import orjson

from pipeline.actuate.worker import MAX_AGE
from pipeline.audit.replay import Replay
from pipeline.audit.verify import verify
from pipeline.engine import checkpoint
from pipeline.engine.shard import Shard
from pipeline.inputs.clusters import snapshot_cluster
from pipeline.inputs.config_file import Config
from pipeline.model.events import event_bytes
from pipeline.model.times import parse_time
from pipeline.telemetry import now_ms
from pipeline.transport import checkpoints
from pipeline.transport.access import Access
from pipeline.transport.control import Control
from pipeline.watch.live import list_cluster
from tests.chaos.fleet import SINKS

OUTPUTS = ("decisions", "diagnoses", "usage", "rejected")


def offline_fold(bus):
    control, events = Control(Access(bus.kafka.servers, bus.prefix), "audit"), []
    shards = {part: Shard(hub=control.hub(part)) for part in range(control.partitions)}
    for record in bus.records("changes"):
        events += shards[record.partition].fold(record.key.decode(), record.value).out.events
    return [event for event in events if event["kind"] != "relist"]


def check_events(bus, expected):
    published = [record.value for topic in OUTPUTS for record in bus.records(topic)]
    assert set(published) == set(map(event_bytes, expected)), "the topics differ from an offline fold"
    assert not [event for event in expected if event.get("code") == "engine_error"]
    assert len({event["id"] for event in expected}) == len(expected), "two events share an id"
    return {
        "events": len(expected),
        "repeats": len(published) - len(expected),
        **Counter(e["code"] for e in expected if e["kind"] == "rejected"),
    }


def check_resizes(fleet, events):
    """Each growth uses up a fresh decision that is newer than the last one used; each removal takes one named node."""
    for name, cluster in fleet.clusters.items():
        orders = [e for e in events if e["cluster"] == name and e["kind"] == "decision" and e["apply"]]
        unused, removed = iter(orders), []
        for at, before, after, marked in cluster.resizes:
            if after > before:
                fresh = (
                    o for o in unused if o["provider_size"] == after and abs(at - parse_time(o["ts"])) <= MAX_AGE + 2000
                )
                assert next(fresh, None), f"{name} grew from {before} to {after} for no fresh, unused decision"
            else:
                assert (before - after, len(marked)) == (1, 1), f"{name} fell from {before} to {after} for {marked}"
                assert any(marked[0] in order["remove"] for order in orders), f"no decision names {marked[0]}"
                removed += marked
        assert len(set(removed)) == len(removed), f"{name} was lowered twice for one node"
        assert not cluster.killed, f"a removal in {name} killed a pod"
    return {"resizes": sum(len(cluster.resizes) for cluster in fleet.clusters.values())}


def check_evictions(fleet, events):
    for name, cluster in fleet.clusters.items():
        ordered = {own["uid"] for event in events if event["cluster"] == name for own in event.get("evictions", ())}
        assert len(set(cluster.evicted)) == len(cluster.evicted), f"a pod of {name} was evicted twice"
        assert ordered.issuperset(cluster.evicted), f"a pod of {name} was evicted without an order"
    return {"evictions": sum(len(cluster.evicted) for cluster in fleet.clusters.values())}


def _contents(cluster):
    return sorted(orjson.dumps(change, option=orjson.OPT_SORT_KEYS) for change in cluster.tables.as_changes())


def check_tables(fleet):
    access, held = Access(fleet.kafka.servers, fleet.bus.prefix), {}
    for partition in {record.partition for record in fleet.bus.records("changes")}:
        held |= checkpoint.load(
            checkpoints.newest_complete(partition, checkpoints.read_topic(access, partition))[1]
        ).clusters
    for name, cluster in fleet.clusters.items():
        fresh = snapshot_cluster(name, list_cluster(cluster.store, name, print, {}), Config(), now_ms())
        assert _contents(held[name]) == _contents(fresh), f"the workers' tables of {name} differ from a fresh listing"


def check_audit(fleet, events):
    for name in SINKS:
        result = verify(Replay(fleet.folder / name))
        assert (result.matched, result.not_stored, result.not_recomputed) == (len(events), 0, 0), result
    return {"audit_files": result.files, "signed_records": result.signed, "refused_records": result.refused}
