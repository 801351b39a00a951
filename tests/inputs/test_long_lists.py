"""A list that is read in parts gives what it would have given whole."""

import json

import pytest

from pipeline.inputs import json_reader
from pipeline.inputs.objects import read_entries
from pipeline.inputs.pod_fields import decode_pods
from pipeline.model.base import InputError
from pipeline.model.slim import Slimmer
from tests.builders import fixture_lines, node, pod

# Two owners, and a text, that look like the start of the next item.
OWNERS = [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": name} for name in "ab"]
TRAP = {"ownerReferences": OWNERS, "annotations": {"note": '},{"apiVersion":"v1","kind" é]}'}}
OBJECTS = [*(node(f"n{n}") for n in range(20)), *(pod(f"p{n}", metadata=TRAP if n % 7 else {}) for n in range(100))]
UNTYPED = [{key: value for key, value in own.items() if key not in ("kind", "apiVersion")} for own in OBJECTS[20:]]


FULL = pod(
    "full",
    hostNetwork=True,
    overhead={"cpu": "1"},
    resources={"requests": {"memory": "1Gi"}},
    preemptionPolicy="Never",
    schedulerName="other",
    schedulingGroup={"podGroupName": "ring"},
    resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one"}],
    volumes=[{"name": "a", "ephemeral": {}}, {"name": "b", "hostPath": {"path": "/"}}],
)
FULL["status"] |= {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "made"}], "nominatedNodeName": "n1"}


def listed(items, kind="List", **options):
    return json.dumps({"apiVersion": "v1", "items": items, "kind": kind, "metadata": {}}, **options)


@pytest.fixture(autouse=True, params=[300, 4000])
def short_stretches(monkeypatch, request):
    monkeypatch.setattr(json_reader, "_STRETCH", request.param)


def slimmed(objects):
    return [Slimmer().put(obj["kind"], obj) for obj in objects]


def read(tmp_path, text):
    (tmp_path / "dump.json").write_text(text)
    return list(read_entries([str(tmp_path / "dump.json")], "lab"))


FORMS = {
    "as kubectl prints it": (listed(OBJECTS, indent=4), OBJECTS),
    "on one line": (listed(OBJECTS, separators=(",", ":")), OBJECTS),
    "a bare array": (json.dumps(OBJECTS), OBJECTS),
    "two lists": (listed(OBJECTS[:1], indent=2) + "\n" + listed(OBJECTS[1:], indent=2), OBJECTS),
    "an empty list first": (listed([]) + listed(OBJECTS), OBJECTS),
    "its kind last": (listed(UNTYPED, "PodList"), OBJECTS[20:]),
    "its kind first": (json.dumps({"kind": "PodList", "apiVersion": "v1", "items": UNTYPED}), OBJECTS[20:]),
    "YAML after it": (listed(OBJECTS[1:], indent=1) + "\n---\n" + json.dumps(OBJECTS[0]), OBJECTS[1:] + OBJECTS[:1]),
}


@pytest.mark.parametrize(("text", "objects"), FORMS.values(), ids=list(FORMS))
def test_every_object_is_read_once(tmp_path, text, objects):
    assert slimmed(entry.obj for entry in read(tmp_path, text)) == slimmed(objects)


def test_pods_lose_no_field_that_is_read():
    recorded = [line["object"] for name in ("pod-events", "story") for line in fixture_lines(name)]
    typed = [own for case in fixture_lines("sizing") for own in case["items"]]
    pods = [own for own in (*recorded, *typed, FULL) if own["kind"] == "Pod"]
    decoded = [(own[0], whole) for whole in pods if (own := decode_pods(json.dumps([whole])))]
    assert len(decoded) > 0.99 * len(pods)
    assert slimmed(own for own, _ in decoded) == slimmed(whole for _, whole in decoded)


def test_places_count_through_the_parts(tmp_path):
    assert read(tmp_path, "\n" + listed(OBJECTS, indent=4))[-1].place.endswith("dump.json:2, item 120")


@pytest.mark.parametrize("indent", [None, 4])
def test_a_mistake_is_reported_where_it_is(tmp_path, indent):
    text = listed(OBJECTS, indent=indent).replace('"name": "p90"', '"name" "p90"')
    with pytest.raises(json.JSONDecodeError) as whole:
        json.loads(text)
    with pytest.raises(InputError, match=f"json:{whole.value.lineno}: not valid JSON: column {whole.value.colno}: "):
        read(tmp_path, text)


@pytest.mark.parametrize("missing", [1, 20, 45, 50, 333, 30_000])
def test_a_file_that_is_cut_off_is_refused(tmp_path, missing):
    with pytest.raises(InputError, match="cut off"):
        read(tmp_path, listed(OBJECTS, indent=1)[:-missing])
