"""Epochs, gaps, repeats, bad records and diagnoses."""

import orjson
import pytest
import zstandard

from pipeline.hosts.parts import retire_record
from pipeline.model import wire
from pipeline.model.times import HOUR, MINUTE, SECOND
from tests.builders import TEMPLATE, Lab, live, node, pod, pods, workload

POOLS = {"general": {"template": TEMPLATE}}


def codes(events):
    return [event.get("code", event["kind"]) for event in events]


def test_no_decision_while_a_watch_is_down_or_a_flush_is_half_there():
    lab = Lab(pools=POOLS)
    assert lab.send(lab.slimmer.put("Pod", pod("a")), down=["Node"]) == []
    assert lab.send(lab.slimmer.put("Pod", pod("b")), more=True) == []
    assert lab.send([])[0]["target"] == 2


def test_a_gap_holds_the_cluster_until_a_new_listing_which_deletes_what_vanished():
    lab = Lab(pod("old"), pools=POOLS)
    lab.stream.write("changes", lab.ts, changes=[])
    assert codes(lab.put(pod("new"))) == ["gap", "relist"]
    assert lab.put(pod("newer")) == []
    del lab.objects["Pod", "old"]
    lab.relist()
    assert (lab.decision()["target"], lab.of("diagnosis", subject="pod/shop/old")[-1]["ended"]) == (2, "deleted")


def test_repeated_records_change_nothing():
    lab = Lab(pod("web"), pools=POOLS)
    lab.delete("Pod", "web")
    assert lab.feed(*list(lab.records)) == []


def test_the_newer_watcher_wins_and_the_older_is_asked_to_list_when_it_goes_silent():
    older = Lab(pools=POOLS)
    newer = Lab(shard=older.shard, pools=POOLS)
    for _ in range(20):
        assert older.put(pod("web")) + newer.put() == []
    older.wait(20 * SECOND)
    assert [event["epoch"] for event in older.of("relist")] == [older.stream.epoch]
    older.relist()
    assert older.decision()["target"] == 1


def test_a_second_cluster_under_one_name_is_refused_until_the_first_is_retired():
    first = Lab(pod("web"), pools=POOLS)
    second = Lab(*pods("api", 5), shard=first.shard, uid="another", pools=POOLS)
    assert codes(second.events) == ["cluster_mismatch"]
    assert [event["ended"] for event in first.feed(retire_record("lab"))] == ["retired"]
    assert codes(second.put()) == ["relist"]
    second.relist()
    assert second.decision()["target"] == 5


def test_a_recording_never_takes_over_from_a_live_watcher():
    lab = Lab(pools=POOLS)
    stream = wire.Stream("lab", "rec-1", recording=True)
    assert codes(lab.feed(stream.write("begin", lab.ts, config=lab.config), stream.write("end", lab.ts))) == [
        "recording_refused"
    ]


@pytest.mark.parametrize("jump", [HOUR, -HOUR])
def test_a_clock_that_jumps_runs_no_timer(jump):
    lab = Lab(node("idle"), pools={"general": live()})
    lab.ts += jump
    lab.wait(MINUTE)
    assert lab.targets() == [1]


def _packed(document):
    return zstandard.compress(document if isinstance(document, bytes) else orjson.dumps(document))


GOOD = wire.record("changes", "lab", "e", 1, 1, changes=[])
BAD_RECORDS = {
    "garbage": (b"hello", "not zstd"),
    "empty": (b"", "not zstd"),
    "truncated": (wire.encode(GOOD)[:-5], "not zstd"),
    "oversized": (bytes(wire.MAX_RECORD_BYTES + 1000), "the limit is"),
    "bomb": (_packed(bytes(wire.MAX_DECODED_BYTES + 1)), "decompressed size"),
    "deep": (_packed(b"[" * 100_000), "not zstd-compressed JSON"),
    "newer schema": (_packed(GOOD | {"schema": 2}), "schema is 2"),
    "no sequence": (_packed(GOOD | {"seq": "1"}), "seq: Input should be a valid integer"),
    "nested": (_packed(GOOD | {"config": {"a": orjson.loads("[" * 99 + "]" * 99)}}), "nests over 32"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_RECORDS.values(), ids=list(BAD_RECORDS))
def test_a_bad_record_is_rejected_with_its_cause(data, cause):
    lab = Lab(pools=POOLS)
    (rejected,) = lab.feed(data)
    assert cause in rejected["reason"]
    assert lab.put(pod("web"))[0]["target"] == 1


def test_an_object_that_trips_the_engine_holds_only_its_own_cluster():
    lab = Lab(pools=POOLS)
    other = Lab(shard=lab.shard, name="other", pools=POOLS)
    (data,) = lab.stream.batches(lab.ts, [{"kind": "Node", "key": "n1", "labels": {}}])
    assert codes(lab.shard.fold("lab", data).out.events) == ["engine_error"]
    assert (lab.put(pod("web")), other.put(pod("web"))[0]["target"]) == ([], 1)
    lab.restart()
    lab.wait(MINUTE)
    assert lab.of("relist")
    lab.relist()
    assert lab.decision()["target"] == 1


def test_a_diagnosis_follows_classes_and_verdicts_but_not_counts_and_ends_with_the_wait():
    lab = Lab(pools=POOLS)
    assert [event["kind"] for event in lab.put(pod("web"))] == ["decision", "diagnosis"]
    assert lab.put(pod("web", message="0/9 nodes are available: 9 Insufficient cpu.")) == []
    assert (
        lab.put(pod("web", message="0/9 nodes are available: 9 node(s) were unschedulable."))[0]["reasons"][0]["class"]
        == "NodeUnschedulable"
    )
    lab.wait(7 * SECOND)
    ended = lab.put(node("n1"), pod("web", on="n1"))[-1]
    assert (ended["pending"], ended["ended"], ended["waited_seconds"], ended["code"]) == (
        False,
        "bound",
        11,
        "new_node",
    )


def test_a_pod_that_binds_at_once_makes_no_diagnosis_but_one_that_no_scheduler_tries_does():
    lab = Lab(node("n1"), pools=POOLS)
    lab.put(pod("quick", message=None), pod("orphan", message=None))
    lab.put(pod("quick", on="n1"))
    lab.wait(MINUTE)
    assert [(event["subject"], event["verdict"]) for event in lab.of("diagnosis")] == [("pod/shop/orphan", "not_tried")]


def test_a_workload_is_diagnosed_when_its_summary_changes():
    lab = Lab(workload("train", 1), pools=POOLS)
    lab.wait(9 * SECOND)
    lab.put(workload("train", 1, check="Ready", admitted=True))
    assert [(e["code"], e["ended"], e["waited_seconds"]) for e in lab.of("diagnosis")] == [
        ("admission_check", None, None),
        ("admission_check", "admitted", 10),
    ]


def test_a_config_change_is_an_event_and_takes_effect():
    lab = Lab(pod("low", priority=-5), pools=POOLS)
    events = lab.reconfigure(pools=POOLS, policy={"expendable_cutoff": 0})
    assert (events[0]["changed"], lab.verdict("low")) == (["policy.expendable_cutoff: -10 -> 0"], "expendable")
