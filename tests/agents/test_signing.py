"""Signed records on Apache Kafka, with every role as a process."""

import time

import pytest
from kafka import TopicPartition

from pipeline.hosts.keys import read_secrets
from pipeline.hosts.parts import result_record, retire_record
from pipeline.model import signing, wire
from pipeline.model.base import InputError
from pipeline.model.events import event_bytes
from pipeline.model.times import format_time
from pipeline.telemetry import now_ms
from pipeline.transport.topics import partition_of
from tests.builders import Lab, live, node, pods
from tests.conftest import fleetscale
from tests.stack.processes import wait_for


def decisions(site):
    return [event["id"] for event in site.bus.events("decisions")]


def test_forged_unsigned_and_copied_records_change_no_decision_and_are_reported(site):
    site.start_hub()
    watch = site.spawn("watch", *site.signed_flags)
    site.spawn("actuate", *site.signed_flags)
    site.grow()
    earlier = [record.value for record in site.bus.records("changes")]
    watch.terminate()
    watch.start()
    site.grow()
    site.wait_until(lambda row: row["signed"] and row["pools"][0]["code"] == "steady" and row["nodes"] == 3, "rest")
    before, last = decisions(site), site.bus.events("decisions")[-1]

    forged = Lab(node("a"), *pods("miner", 50), name="east", uid=last["cluster_uid"], pools={"general": live()}).records
    failure = site.bus.events("actuations")[-1] | {
        "id": f"{last['id']}/refused",
        "outcome": "failed",
        "code": "refused",
    }
    failure |= {"decision": last["id"], "ts": format_time(now_ms())}
    for secrets in ([], ["another cluster's"]):
        site.write(
            *(wire.signed(data, secrets, "east") for data in (*forged, result_record(failure, last["cluster_uid"])))
        )
    site.write(*earlier, retire_record("east"))
    site.write(forged[0], partition=1 - partition_of("east", 2))
    site.write(
        event_bytes(failure), event_bytes(last | {"id": "east/x/1/0/e3", "kind": "actuation"}), topic="actuations"
    )

    site.write(b'{"id":"x","cluster":"east","kind": "actuation","ts":"2027-01-01T00:00:00Z"}', topic="actuations")

    wait_for(lambda: {*site.rejections()} == {"unsigned", "wrong_key", "replayed", "bad_record"}, "the reports")
    site.wait_until(lambda row: row["trouble"] == "records refused", "status to show it")
    assert decisions(site) == before
    site.grow()
    time.sleep(2)
    site.sink.terminate()
    result = site.verified()
    assert (result["unsigned"], result["signed"] > 10, result["refused"] > len(earlier)) == (0, True, True)
    assert f"1 actuation with no signed record in the log: {failure['id']}" in result["notes"]


def test_an_unsigned_cluster_is_shown_then_pinned_rotated_and_retired(site):
    site.start_hub()
    roles = [site.spawn(role, *site.flags) for role in ("watch", "actuate")]
    site.grow()
    site.wait_until(lambda row: row["signed"] is False, "the table")
    assert " unsigned " in fleetscale("status", "--server", f"127.0.0.1:{site.port}").stdout
    assert "warn unsigned, so any cluster" in fleetscale("doctor", *site.flags, status=None).stdout

    for role, name in zip(roles[::-1], ("actuate", "watch"), strict=True):
        role.terminate()
        roles.append(site.spawn(name, *site.signed_flags))
    old, new = "a" * 32, "b" * 32
    for secrets in ([old], [new, old], [new]):
        site.key.write_text("\n".join(secrets))
        site.wait_until(
            lambda row, own=secrets: row["keys"] == signing.public_keys(own, "east"), "the keys to be pinned"
        )
        site.grow()
    assert site.rejections() == []
    site.key.with_name("lost").write_text(old)
    doctor = fleetscale("doctor", *site.flags, "--signing-key-file", site.key.with_name("lost"), status=1)
    assert "the hub has pinned another signing key" in doctor.stdout

    for role in roles[2:]:
        role.terminate()
    fleetscale("retire", "east", *site.bus.flags)
    wait_for(lambda: not site.row(), "the row to go")
    assert [site.bus.records(topic)[-1].value for topic in ("clusters", "contents")] == [None, None]
    site.spawn("watch", *site.flags)
    site.wait_until(lambda row: row["signed"] is False and row["nodes"], "the name to be free again")
    site.sink.terminate()
    result = site.verified()
    assert (result["refused"], result["not_recomputed"], site.rejections()) == (0, 0, [])


def test_a_pin_outlasts_lost_checkpoints(site):
    site.start_hub()
    site.spawn("watch", *site.signed_flags)
    site.wait_until(lambda row: row["signed"], "the pin")
    site.agents.terminate()
    site.bus.drop_checkpoints()
    with site.bus.kafka.admin() as admin:
        admin.delete_records({TopicPartition(site.bus.prefix + "changes", partition_of("east", 2)): -1})
    site.agents.start()
    wait_for(lambda: site.rejections() == ["state_lost"], "the reset")
    (reset,) = [own for record in site.bus.records("changes") if (own := wire.decode(record.value))["type"] == "reset"]
    assert reset["pins"]["east"]["keys"] == signing.public_keys(["a" * 32], "east")
    site.spawn("actuate", *site.signed_flags)
    site.grow()
    time.sleep(2)
    site.sink.terminate()
    assert site.verified()["matched"] > 2


@pytest.mark.parametrize("text", ["{key}", "\ufeff{key}\r\n", "# made in January\n\n  {key}  \n{key}"])
def test_a_key_file_is_read_however_it_was_saved(text, tmp_path):
    (tmp_path / "key").write_text(text.format(key="k" * 40), newline="")
    assert read_secrets(str(tmp_path / "key")) == ("k" * 40,)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds 0 signing keys"),
        (b"\n\nsecret", "key:3: a signing key is at least 32"),
        (("k" * 40).encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_key_file_is_named_and_not_quoted(content, message, tmp_path):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(InputError, match=message) as failure:
        read_secrets(str(tmp_path / "key"))
    assert "secret" not in str(failure.value).replace(str(tmp_path), "")
