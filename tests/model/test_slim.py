import copy

import orjson
import pytest

from pipeline.model import wire
from pipeline.model.slim import Slimmer, digest
from pipeline.model.slim_shape import slim_shape
from tests.builders import fixture_lines, fixture_text, pod, pods


def test_only_what_sizing_reads_leaves_the_cluster():
    slimmer = Slimmer()
    lines = [line for line in fixture_lines("story") if line["type"] in ("ADDED", "MODIFIED")]
    sent = orjson.dumps([slimmer.put(line["object"]["kind"], line["object"]) for line in lines]).decode()
    for private in (
        "placeholder-must-not-leave-the-watcher",
        "API_TOKEN",
        "runner:2.0",
        "controller-managed-attach-detach",
        "10.244.",
    ):
        assert private in fixture_text("story")
        assert private not in sent


def test_the_shape_cache_never_gives_another_pods_shape():
    slimmer = Slimmer()
    objects = [line["object"] for line in fixture_lines("story") if line["type"] != "BOOKMARK"]
    for obj in objects + [item for case in fixture_lines("sizing") for item in case["items"]]:
        if obj["kind"] == "Pod":
            slimmer.delete("Pod", obj | {"metadata": {"name": "probe"}})
            probe = obj | {"metadata": obj["metadata"] | {"name": "probe", "uid": str(id(obj))}}
            (change,) = [change for change in slimmer.put("Pod", probe) if change["kind"] == "Pod"]
            assert change["shape"] == digest(slim_shape(probe["metadata"], probe["spec"], probe["status"]))


def test_an_update_that_changes_nothing_slim_is_dropped():
    slimmer, running = Slimmer(), pod("web", on="n1")
    slimmer.put("Pod", running)
    noisy = copy.deepcopy(running)
    noisy["metadata"]["annotations"], noisy["status"]["podIP"] = {"note": "x"}, "10.0.0.1"
    assert slimmer.put("Pod", noisy) == []


def test_a_shape_is_sent_with_its_first_pod_and_dropped_with_its_last():
    slimmer, replicas = Slimmer(), pods("web", 2)
    changes = [c for apply in (slimmer.put, slimmer.delete) for replica in replicas for c in apply("Pod", replica)]
    assert [change["kind"] for change in changes] == ["Shape", "Pod", "Pod", "Pod", "Pod", "Shape"]


def test_a_batch_over_the_size_limit_is_split(monkeypatch):
    monkeypatch.setattr(wire, "MAX_RECORD_BYTES", 400)
    changes = [{"kind": "Pod", "key": digest(n)} for n in range(100)]
    records = [wire.decode(data) for data in wire.Stream("lab", "e").batches(1, changes)]
    assert [change for record in records for change in record["changes"]] == changes
    assert [(r["seq"], "more" in r) for r in records] == [(n, n < len(records) - 1) for n in range(len(records))]
    with pytest.raises(wire.BadRecord):
        list(wire.Stream("lab", "e").batches(1, [{"key": changes}]))
