"""`fleetscale run` on the real API server and scheduler, with pools that grow."""

import orjson
import pytest

from pipeline.audit.replay import Replay
from pipeline.engine.gang_news import RETRY_AFTER_SECONDS
from pipeline.model.slim_objects import condition_of
from pipeline.sim.manifests import CAPI_PATH, KUEUE
from tests.conftest import events_of, fleetscale, write_json
from tests.stack.processes import wait_for
from tests.world import pool_config


@pytest.fixture
def run(world, spawn, tmp_path):
    def start(pools, *flags, **policy):
        write_json(tmp_path / "config.yaml", {"pool_label": "pool", "pools": pools, "policy": policy})
        process = spawn(
            "run",
            "--kubeconfig",
            world.cluster.kubeconfig,
            "--config",
            "config.yaml",
            "--data",
            "data",
            "-o",
            "json",
            "--listen",
            "0",
            *flags,
        )
        wait_for(lambda: events_of(process, "decision"), "the first round")
        return process

    return start


def test_a_burst_grows_the_pool_and_exactly_the_idle_nodes_go_down_to_min(world, run, tmp_path):
    world.add_pool("general", 1)
    process = run({"general": pool_config("general", min=3)}, idle_after="3s")
    world.deploy("web", 12, cpu="1900m")
    world.wait_until_bound(12)
    world.scale("web", 2)
    world.wait_until_bound(2)
    wait_for(lambda: len(world.cluster.node_names()) == world.replicas() == 3, "the idle nodes to go")
    assert set(world.hosts()) <= set(world.ready_nodes())
    assert max(world.sizes["general"]) == 6
    assert process.terminate() == 0
    fleetscale("replay", tmp_path / "data", "--verify", env={"PYTHONHASHSEED": "7", "TZ": "America/Lima"})


def test_a_broken_pool_and_a_sold_out_one_fall_over_to_the_next(world, run):
    world.add_pool("spot", 0, sold_out=True)
    world.add_pool("general", 0)
    process = run(
        {
            "absent": pool_config("absent", priority=9),
            "spot": pool_config("spot", priority=5),
            "general": pool_config("general"),
        }
    )
    world.deploy("web", 2)
    world.wait_until_bound(2)
    wait_for(lambda: world.replicas("spot") == 0, "the withdrawal")
    assert world.replicas() == 2
    assert {(e["pool"], e["code"]) for e in events_of(process, "actuation", outcome="failed")} == {
        ("absent", "provider_error"),
        ("spot", "no_capacity"),
    }


def test_a_gang_gets_all_of_its_nodes_or_none_and_release_is_the_way_out(world, run, tmp_path):
    world.cluster.define_kueue()
    world.cluster.create(
        {
            "apiVersion": KUEUE,
            "kind": "AdmissionCheck",
            "metadata": {"name": "capacity"},
            "spec": {"controllerName": "fleetscale.io/capacity"},
        }
    )
    world.add_pool("general", 0)
    process = run({"general": pool_config("general", max=2)}, admission_checks=["capacity"])
    wait_for(
        lambda: condition_of(world.api.call("GET", f"/apis/{KUEUE}/admissionchecks/capacity"), "Active"),
        "the check to be Active",
    )
    world.submit("three", 3)
    retry = wait_for(lambda: world.answer("three"))
    assert (retry["state"], retry["requeueAfterSeconds"], world.sizes["general"]) == ("Retry", RETRY_AFTER_SECONDS, [0])
    world.submit("two", 2)
    assert (wait_for(lambda: world.answer("two"))["state"], len(world.ready_nodes())) == ("Ready", 2)

    process.terminate()
    world.submit("stranded", 1)
    fleetscale("release", "--kubeconfig", world.cluster.kubeconfig, "--config", tmp_path / "config.yaml")
    assert world.answer("stranded")["state"] == "Ready"


def test_pause_resume_and_config_changes_take_effect_and_are_audited(world, run, tmp_path):
    world.add_pool("general", 0)
    process = run({"general": pool_config("general", max=1)})
    fleetscale("pause", "--data", tmp_path / "data", "--pool", "general", "--by", "ann")
    (paused,) = wait_for(lambda: events_of(process, "config", by="ann"))
    assert paused["changed"] == ["pools.general.paused: False -> True"]
    world.deploy("web", 2)
    wait_for(lambda: events_of(process, "decision", action="scale_up", mode="paused", apply=False))
    assert world.replicas() == 0
    fleetscale("pause", "--data", tmp_path / "data", "--pool", "general", "--for", "1s")
    wait_for(lambda: world.replicas() == 1, "the pause to run out")

    (tmp_path / "config.yaml").write_text("pools: {general: {mxa: 9}}")
    process.wait_for_line("the new config is refused")
    write_json(tmp_path / "config.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general", max=2)}})
    world.wait_until_bound(2)
    assert "Resumed" in fleetscale("resume", "--data", tmp_path / "data").stdout


def test_a_recording_changes_no_pool_even_with_actuators(world, story, tmp_path):
    world.add_pool("general", 1)
    config = write_json(tmp_path / "config.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general")}})
    version = world.api.call("GET", f"{CAPI_PATH}/machinedeployments/general")["metadata"]["resourceVersion"]
    printed = fleetscale(
        "run", *story[:2], "--config", config, "--kubeconfig", world.cluster.kubeconfig, "-o", "json"
    ).stdout
    assert '"scale_up"' in printed
    assert '"apply":true' not in printed
    assert world.api.call("GET", f"{CAPI_PATH}/machinedeployments/general")["metadata"]["resourceVersion"] == version


def test_a_pause_of_a_mistyped_pool_is_refused_and_a_full_journal_stops_no_scaling(world, run, tmp_path):
    world.add_pool("general", 0)
    process = run({"general": pool_config("general")}, "--max-size", "16Ki")
    refusal = fleetscale("pause", "--pool", "genral", "--data", tmp_path / "data", status=2).stderr
    assert "did you mean general" in refusal
    process.wait_for_line("has reached --max-size")
    world.deploy("web", 2)
    world.wait_until_bound(2)
    assert process.terminate() == 0
    stored = [orjson.loads(entry.body) for _, entry in Replay(tmp_path / "data").recorded()]
    assert {"scale_up"} <= {event["action"] for event in stored if event["kind"] == "actuation"}
