"""What users stored must open in every later release."""

import shutil
from pathlib import Path

import orjson
import pytest
from jsonschema import Draft202012Validator

from pipeline.audit import store
from pipeline.audit.local_journal import LocalJournal
from pipeline.audit.replay import Replay
from pipeline.audit.schemas import topic_schemas
from pipeline.audit.space import Limits
from pipeline.audit.verify import verify
from pipeline.engine import checkpoint
from pipeline.model import wire
from pipeline.model.events import EVENT_TYPES, TOPIC_OF
from pipeline.model.pauses import Switch
from tests.builders import Lab, live, pod
from tests.conftest import FIXTURES, fleetscale, json_lines

FORMATS = FIXTURES / "formats"
SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"


def test_an_audit_directory_of_format_1_verifies_exports_and_can_be_continued(tmp_path):
    data = shutil.copytree(FORMATS / "audit-v1", tmp_path / "data")
    result = verify(Replay(data))
    assert result.matched + result.not_recomputed > 30
    assert "fleetscale 0.1.0 recomputes that part" in fleetscale("replay", data, "--verify").stdout
    assert "admission.parquet" in fleetscale("export", data, "--to", tmp_path / "out").stdout
    journal = LocalJournal(data, Limits())
    assert sorted(journal.shard.clusters) == ["batch", "ml", "shop"]
    journal.close(clean=True)
    assert verify(Replay(data)).entries > result.entries


def test_an_audit_directory_of_format_2_gives_back_its_packed_heartbeats(tmp_path):
    replay = Replay(shutil.copytree(FORMATS / "audit-v2", tmp_path / "data"))
    assert len(list(replay.steps())) == 364
    assert verify(Replay(replay.path)).entries < 60


def test_a_checkpoint_of_format_1_keeps_its_learnt_templates():
    cluster = checkpoint.load((FORMATS / "checkpoint-v1.zst").read_bytes()).clusters["ml"]
    assert (
        len(cluster.tables.nodes),
        cluster.inventory().pools["gpu"].learnt.node["allocatable"]["nvidia.com/gpu"],
    ) == (
        4,
        4,
    )


def _lab_from(sample):
    pools = {name: live(template={}) for name in ("spot", "repair", "gpu")} | {"advice": {}}
    return Lab(shard=checkpoint.load((FORMATS / sample).read_bytes()), pools=pools)


@pytest.mark.parametrize("sample", ["checkpoint-v1-at-zero.zst", "checkpoint-v2.zst"])
@pytest.mark.parametrize(("pool", "target"), [("spot", 1), ("repair", 1), ("advice", 1), ("gpu", 0)])
def test_a_pool_at_zero_keeps_its_template_and_sheds_only_a_wrongly_learnt_taint(sample, pool, target):
    lab = _lab_from(sample)
    lab.put(pod("web", nodeSelector={"pool": pool}))
    assert lab.plan().pools[pool].target == target
    assert lab.plan().pools[pool].pool.templates[0].allocatable["cpu"] == 4000


def test_a_record_and_a_pause_of_format_1_are_read():
    assert {change["kind"] for change in wire.decode((FORMATS / "record-v1.zst").read_bytes())["changes"]} == {
        "Pod",
        "Shape",
    }
    assert Switch.read(orjson.loads((FORMATS / "pause-v1.json").read_bytes()))[:3] == ("shop", "general", True)


def test_the_published_schemas_are_those_of_the_code():
    assert {
        path.name.partition(".")[0]: orjson.loads(path.read_bytes()) for path in SCHEMAS.iterdir()
    } == topic_schemas()


@pytest.mark.parametrize("source", ["story", "demo", "format 1"])
def test_real_output_meets_the_schemas(source, stored_story, demo):
    validators = {topic: Draft202012Validator(schema) for topic, schema in topic_schemas().items()}
    folder = {"story": stored_story, "demo": demo.data, "format 1": FORMATS / "audit-v1"}[source]
    entries = [entry for path in store.list_files(folder) for entry in store.read_entries(path, "input", "event")]
    assert entries
    for entry in entries:
        if entry.kind == "input":
            validators["changes"].validate(wire.decode(entry.body))
        else:
            (event,) = json_lines(entry.body.decode())
            validators[TOPIC_OF[event["kind"]]].validate(event)
            fields = EVENT_TYPES[event["kind"]]
            assert fields.__required_keys__ <= set(event) <= set(fields.__annotations__)
