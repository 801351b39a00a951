"""The fleet's table, the sink's files and their archive, and a hub that follows release 0.1.0."""

import re
import subprocess
import time
from contextlib import ExitStack

import boto3
import orjson
import pytest
import zstandard
from jsonschema import Draft202012Validator
from moto.server import ThreadedMotoServer

from pipeline.audit import store
from pipeline.audit.archive import Archive
from pipeline.audit.replay import Replay
from pipeline.audit.schemas import topic_schemas
from pipeline.audit.space import Limits
from pipeline.audit.verify import verify
from pipeline.model.base import Fault
from tests.audit.test_replay import write_journal
from tests.bench.release import RELEASE, ROOT, fleetscale_in, released
from tests.conftest import fleetscale, json_lines
from tests.stack.processes import Process, free_port


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    boto3.client("s3").create_bucket(Bucket=f"audit-{port}")
    yield f"s3://audit-{port}/hub"
    server.stop()


def test_the_table_meets_its_schema_and_outlives_the_watcher_and_the_agents(site):
    site.start_hub()
    watch = site.spawn("watch", *site.flags)
    site.spawn("actuate", *site.flags)
    site.grow()
    site.wait_until(lambda row: (row["nodes"], row["trouble"], row["pending"]) == (2, None, []), "the table")
    for topic, unpack in (("clusters", bytes), ("contents", zstandard.decompress)):
        validator = Draft202012Validator(topic_schemas()[topic])
        for record in site.bus.records(topic):
            validator.validate(orjson.loads(unpack(record.value)))
        assert record.key == b"east"
    (answer,) = json_lines(
        fleetscale("explain", "node/general-1", "--server", f"127.0.0.1:{site.port}", "-o", "json").stdout
    )
    assert answer["items"][0]["verdict"] == "stays"

    watch.terminate()
    site.agents.terminate()
    site.agents.start()  # It gets no record, so all that it knows of the cluster is from Faust's recovery of the table.
    assert site.wait_until(lambda row: row["trouble"] == "watcher silent", "the silence to show")["nodes"] == 2


def test_each_file_of_the_sink_replays_alone_and_from_the_archive(site, bucket):
    site.start_hub("--file-size", "8Ki", "--archive", bucket)
    for role in ("watch", "actuate"):
        site.spawn(role, *site.signed_flags)
    for _ in range(4):
        site.grow()
        time.sleep(1.5)
    site.sink.wait_for_line("archived audit-000003")
    site.sink.terminate()
    whole, files = site.verified(), store.list_files(site.folder / "audit")
    assert (whole["not_recomputed"], whole["matched"] > 20) == (0, True)
    assert any(list(store.read_entries(path, "tail")) for path in files)
    for path in files:
        held = {entry.body for entry in store.read_entries(path, "input")}
        assert held <= {entry.body for _, entry, _ in Replay(path).steps()}
        verify(Replay(path))
    archived = site.verified(bucket)
    assert (archived["files"] >= 3, archived["matched"] > 5) == (True, True)
    decision = next(event for event in site.bus.events("decisions") if event.get("action") == "scale_up")
    assert "Template: " in fleetscale("explain", "--data", bucket, "--decision", decision["id"]).stdout


def test_an_archive_is_never_overwritten_and_nothing_is_deleted_before_it_is_there(bucket, tmp_path):
    archive = Archive(bucket)
    write_journal(tmp_path / "first", Limits(2048, 100_000, delete_oldest=True, may_delete=archive.has))
    assert store.file_number(store.list_files(tmp_path / "first")[0]) == 1
    archive.copy_sealed(tmp_path / "first")
    write_journal(tmp_path / "second", Limits(2048))
    with pytest.raises(Fault, match="is another directory's file"):
        Archive(bucket).copy_sealed(tmp_path / "second")
    assert "holds no audit files" in fleetscale("replay", f"{bucket}/typo", status=2).stderr


@pytest.mark.slow
def test_what_release_0_1_0_stored_opens_whole_and_its_watcher_and_actuator_go_on(site):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        pytest.skip("this clone does not have the release's commit")
    site.bus.flags = (*site.bus.flags[:-1], prefix := f"old-{site.bus.prefix}")
    site.flags, site.bus.prefix = (*site.bus.flags, *site.flags[4:]), prefix
    with ExitStack() as stack:
        old = fleetscale_in(stack.enter_context(released()))

        def start(*arguments):
            stack.callback(
                (role := Process([*old, *arguments], site.folder / f"old-{arguments[0]}.log", cwd=site.folder)).kill
            )
            return role

        hub = [start("agents", *site.bus.flags), start("audit", *site.bus.flags, "--data", "audit", "--listen", "0")]
        start("watch", *site.flags), start("actuate", *site.flags)
        site.grow()
        time.sleep(2)
        assert [role.terminate() for role in hub] == [0, 0]
        site.start_hub()
        site.grow()
        row = site.wait_until(lambda row: row["nodes"] == 3 and not row["trouble"], "the new hub's table")
        assert (row["watcher_version"], row["signed"], site.rejections()) == ("0.1.0", False, [])
        site.grow()
        time.sleep(4)
        site.sink.terminate()
        result = site.verified()
        assert (result["recomputed_by"], result["matched"] > 0, result["not_recomputed"] > 0) == (["0.1.0"], True, True)
        first = subprocess.run(
            [*old, "replay", site.folder / "audit/audit-000001.sqlite", "--verify"], capture_output=True, text=True
        )
        assert re.search(r"byte for byte: [1-9]", first.stdout), first.stderr
