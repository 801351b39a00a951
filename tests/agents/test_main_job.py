"""From a real cluster, through Apache Kafka and Faust, to decisions."""

import time

import zstandard

from pipeline.sim import manifests
from tests.conftest import fleetscale, json_lines, write_json
from tests.stack.processes import wait_for
from tests.world import SMALL, pool_config

SECRET = b"placeholder-must-not-leave-the-watcher"


def engine_events(bus):
    return [event for topic in ("decisions", "diagnoses", "usage") for event in bus.events(topic)]


def test_refused_pods_give_diagnoses_and_one_right_decision(world, bus, spawn, tmp_path):
    k8s = world.cluster
    k8s.add_node(manifests.node("n1", {"pool": "general"}, SMALL))
    labels = {"app": "logs"}
    daemon = {
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels},
            "spec": manifests.pod_spec({"cpu": "200m"}, tolerations=[{"operator": "Exists"}]),
        },
    }
    k8s.create(
        {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": "logs", "namespace": "default"},
            "spec": daemon,
        }
    )
    world.wait_until_bound(1)
    world.deploy("web", 9, cpu="1400m")
    wait_for(lambda: sum("Unschedulable" in str(pod["status"]) for pod in k8s.pods()) == 7, "seven refused pods")

    spawn("agents", *bus.flags)
    spawn(
        "watch",
        *bus.flags,
        "--kubeconfig",
        k8s.kubeconfig,
        "--config",
        write_json(tmp_path / "config.yaml", {"pool_label": "pool"}),
    )
    diagnoses = wait_for(lambda: len(found := bus.events("diagnoses")) >= 7 and found, "diagnoses")
    assert {(d["verdict"], d["owner"], d["reasons"][0]["resource"]) for d in diagnoses} == {
        ("needs_node", "deployment/default/web", "cpu")
    }
    (decision,) = [event for event in bus.events("decisions") if event["kind"] == "decision"]
    assert (decision["cluster"], decision["action"], decision["current"], decision["target"]) == (
        "lab",
        "scale_up",
        1,
        5,
    )

    for index in range(4):
        k8s.add_node(manifests.node(f"new-{index}", {"pool": "general"}, SMALL))
    world.wait_until_bound(14)
    wait_for(lambda: sum(d["ended"] == "bound" for d in bus.events("diagnoses")) == 7, "the ends of the waits")
    decisions = [event for event in bus.events("decisions") if event["kind"] == "decision"]
    assert (max(d["target"] for d in decisions), decisions[-1]["action"]) == (5, "none")


def test_both_hosts_emit_the_same_events_and_keep_secrets_out(bus, spawn, story, tmp_path):
    embedded = json_lines(fleetscale("run", *story, "-o", "json").stdout)
    fleetscale("watch", *bus.flags, *story)
    agents, audit = spawn("agents", *bus.flags), spawn("audit", *bus.flags, "--data", "audit", "--listen", "0")
    on_kafka = wait_for(lambda: len(found := engine_events(bus)) >= len(embedded) and found)
    assert sorted(on_kafka, key=str) == sorted(embedded, key=str)
    assert (agents.terminate(), audit.terminate()) == (0, 0)
    stored = [zstandard.decompress(record.value) for record in bus.records("changes")]
    stored += [
        zstandard.ZstdDecompressor().decompressobj().decompress(record.value) for record in bus.records("checkpoints")
    ]
    assert bus.records("checkpoints")
    assert not any(
        SECRET in data for data in (*stored, str(on_kafka).encode(), (agents.output() + audit.output()).encode())
    )


def test_a_burst_and_its_end_through_all_four_roles(world, bus, spawn, tmp_path):
    world.add_pool("general", 1)
    config = {"pool_label": "pool", "policy": {"idle_after": "3s"}, "pools": {"general": pool_config("general", min=2)}}
    cluster = ("--kubeconfig", world.cluster.kubeconfig, "--config", write_json(tmp_path / "config.yaml", config))
    workers = [spawn("agents", *bus.flags, "--checkpoint-every", "1s", env={"PYTHONHASHSEED": seed}) for seed in "12"]
    audit = spawn(
        "audit", *bus.flags, "--data", "audit", "--listen", "0", "--file-size", "8Ki", env={"PYTHONHASHSEED": "3"}
    )
    watch, actuate = spawn("watch", *bus.flags, *cluster), spawn("actuate", *bus.flags, *cluster)
    wait_for(lambda: len(world.ready_nodes()) == 2, "the pool to reach its min")

    world.deploy("web", 5)
    world.wait_until_bound(5)
    for role in (workers[0], audit):
        assert role.terminate() == 0
        role.start()
    world.scale("web", 1)
    world.wait_until_bound(1)
    (busy,) = world.hosts()
    wait_for(lambda: world.replicas() == 2 and len(world.cluster.node_names()) == 2, "the idle nodes to go")
    assert busy in world.ready_nodes()
    assert max(world.sizes["general"]) == 5
    assert "ScaledUp" in world.cluster.kubectl("get", "events")

    # A restarted actuator reads the same decisions again, and a fresh worker group sends them all again.
    results = len(bus.events("actuations"))
    assert (watch.terminate(), *(worker.terminate() for worker in workers)) == (0, 0, 0)
    bus.forget_progress()
    repeats = len(bus.records("decisions"))
    workers[0].start()
    actuate.restart()
    wait_for(lambda: len(bus.records("decisions")) >= repeats + len(bus.events("decisions")), "the repeats")
    actuate.wait_for_line("ready to act", times=2)
    time.sleep(1)
    assert (world.replicas(), [e for e in bus.events("actuations")[results:] if e["outcome"] != "skipped"]) == (2, [])

    assert audit.terminate() == 0
    verified = json_lines(
        fleetscale(
            "replay", tmp_path / "audit", "--verify", "-o", "json", env={"PYTHONHASHSEED": "4", "TZ": "Asia/Tokyo"}
        ).stdout
    )[0]
    assert verified["files"] > 1
    assert verified["matched"] == len(engine_events(bus))
    head = json_lines(bus.records("audit-heads")[0].value.decode())[0]["hash"]
    fleetscale("replay", tmp_path / "audit", "--head", head)
