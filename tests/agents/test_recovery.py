"""Recovery needs no operator. A simulated cluster feeds the real roles on Apache Kafka."""

from contextlib import closing

import pytest
from kafka import KafkaProducer, TopicPartition

from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import SimCluster
from pipeline.sim.manifests import pod_spec
from pipeline.sim.server import serve_stores
from pipeline.transport.topics import partition_of
from tests.conftest import fleetscale, json_lines, write_json
from tests.stack.processes import free_port, wait_for
from tests.world import SMALL


class Watched:
    def __init__(self, bus, spawn, folder):
        self.bus, self.cluster = bus, SimCluster(boot_seconds=0)
        self.cluster.cloud.add_pool("general", MachineType(SMALL), 1)
        kubeconfig = write_json(folder / "kubeconfig", serve_stores({"east": self.cluster.store}))
        self.watch = spawn(
            "watch",
            *bus.flags,
            "--kubeconfig",
            kubeconfig,
            "--config",
            write_json(folder / "c.yaml", {"pool_label": "pool"}),
        )
        self.agents = spawn("agents", *bus.flags, "--checkpoint-every", "1s")
        self.place = TopicPartition(bus.prefix + "changes", partition_of("east", 2))
        self._pods = 0
        self.add_pods_and_expect_a_decision()

    def add_pods_and_expect_a_decision(self):
        self._pods += 2
        self.cluster.add_pods("Deployment", "shop", "web", 2, pod_spec({"cpu": "3"}))
        self.cluster.step()
        wait_for(
            lambda: any(event.get("target") == self._pods for event in self.bus.events("decisions")), "the decision"
        )

    def delete_log(self):
        with self.bus.kafka.admin() as admin:
            admin.delete_records({self.place: -1})


@pytest.fixture
def watched(bus, spawn, tmp_path):
    return Watched(bus, spawn, tmp_path)


def rejections(bus):
    return [event["code"] for event in bus.events("rejected")]


def test_lost_checkpoints_and_deleted_input_lead_to_a_listing_and_a_recorded_gap(watched, bus, spawn, tmp_path):
    watched.agents.terminate()
    bus.drop_checkpoints()
    watched.delete_log()
    port = free_port()
    audit = spawn("audit", *bus.flags, "--data", "audit", "--listen", port)
    audit.wait_for_line("gap in changes")
    watched.agents.start()
    watched.add_pods_and_expect_a_decision()
    assert rejections(bus) == ["state_lost"]
    audit.wait_for_line("can be replayed from offset")
    watched.add_pods_and_expect_a_decision()
    wait_for(lambda: " 6 " in fleetscale("status", "--server", f"127.0.0.1:{port}").stdout, "the sink to catch up")
    audit.terminate()
    verified = json_lines(fleetscale("replay", tmp_path / "audit", "--verify", "-o", "json").stdout)[0]
    assert verified["matched"] > 0
    assert "deleted before they were read" in verified["notes"][0]


def test_bad_records_added_partitions_and_retirement(watched, bus):
    with closing(KafkaProducer(bootstrap_servers=bus.kafka.servers)) as producer:
        producer.send(watched.place.topic, b"\xff garbage", b"east", partition=watched.place.partition)
        producer.send(watched.place.topic, None, b"\xff", partition=watched.place.partition)
        producer.send(bus.prefix + "control", b"[1]", b"junk")
    watched.add_pods_and_expect_a_decision()
    assert rejections(bus) == ["bad_record"] * 2

    with bus.kafka.admin() as admin:
        admin.create_partitions({watched.place.topic: 7})
    assert partition_of("east", 7) != watched.place.partition
    for role in (watched.watch, watched.agents):
        assert role.terminate() == 0
        role.start()
    watched.add_pods_and_expect_a_decision()
    assert {record.partition for record in bus.records("changes")} == {watched.place.partition}
    assert rejections(bus) == ["bad_record"] * 2

    watched.watch.terminate()
    fleetscale("retire", "east", *bus.flags)
    wait_for(
        lambda: sum(event["ended"] == "retired" for event in bus.events("diagnoses")) == 5, "the diagnoses to close"
    )


@pytest.mark.parametrize("role", ["agents", "audit"])
def test_an_unreachable_broker_gets_one_clear_message(role, tmp_path):
    done = fleetscale(
        role,
        "--kafka",
        f"127.0.0.1:{free_port()}",
        env={"FLEETSCALE_DATA": str(tmp_path), "FLEETSCALE_LISTEN": "0"},
        status=1,
    )
    assert "cannot use Kafka at 127.0.0.1" in done.stderr.splitlines()[-1]
