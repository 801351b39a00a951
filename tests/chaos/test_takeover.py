"""The active actuator goes away in the middle of a drain, every time."""

import signal

import pytest

from pipeline.model.names import DRAINING
from pipeline.sim.manifests import pod_spec
from pipeline.sim.server import serve_stores
from tests.chaos.fleet import CONFIG, WitnessedCluster
from tests.conftest import fleetscale, json_lines, write_json
from tests.kueue.site import repeating
from tests.stack.processes import wait_for


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP], ids=lambda sign: sign.name)
def test_the_standby_finishes_the_drain_and_nothing_is_done_twice(sign, bus, spawn, tmp_path):
    cluster, web = WitnessedCluster(), pod_spec({"cpu": "1"})
    kubeconfig = write_json(tmp_path / "kubeconfig", serve_stores({"east": cluster.store}))
    flags = *bus.flags, "--kubeconfig", kubeconfig, "--config", write_json(tmp_path / "config.yaml", CONFIG)

    def nodes(**selector):
        return cluster.store.items("/api/v1/nodes", **selector)

    with repeating(cluster.step, 0.1):
        spawn("agents", *bus.flags), spawn("watch", *flags)
        sink = spawn("audit", *bus.flags, "--listen", "0")
        (active := spawn("actuate", *flags)).wait_for_line("ready to act")
        (standby := spawn("actuate", *flags)).wait_for_line("standing by")
        cluster.deploy("shop", "web", 24, web)
        wait_for(lambda: len(nodes()) == 6 and not cluster.unbound(), "six full nodes")
        cluster.deploy("shop", "web", 11, web)
        wait_for(lambda: cluster.evicted, "the first eviction")
        active.signal(sign)
        assert nodes(labelSelector=DRAINING)
        standby.wait_for_line("ready to act")
        active.signal(signal.SIGCONT)
        said = len(active.output())
        wait_for(lambda: len(nodes()) == 3 and not any(own["spec"].get("taints") for own in nodes()), "the end", 180)

    assert (len(set(cluster.evicted)), cluster.killed, cluster.unbound()) == (len(cluster.evicted), [], 0)
    assert [(before, after) for _, before, after, _ in cluster.resizes if after < before] == [(6, 5), (5, 4), (4, 3)]
    assert ("applied" in standby.output(), "applied" in active.output()[said:]) == (True, False)
    sink.terminate()
    assert json_lines(fleetscale("replay", tmp_path / "fleetscale-data", "--verify", "-o", "json").stdout)[0]["matched"]
