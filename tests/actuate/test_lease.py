"""Two actuators and one Lease, on a real API server."""

import signal
import threading

import pytest

from pipeline.actuate import lease as leasing
from pipeline.actuate.lease import Lease
from pipeline.watch import fence
from pipeline.watch.api import Api, ApiError
from tests.conftest import write_json
from tests.stack.processes import wait_for
from tests.world import pool_config


@pytest.fixture
def clock(k8s, monkeypatch):
    k8s.kubectl("delete", "lease", leasing.LEASE_NAME, "-n", "kube-system", "--ignore-not-found")
    now = [0.0]
    monkeypatch.setattr(leasing, "_clock", lambda: now[0])
    return now


def acts(lease):
    lease._turn()
    return bool(lease.term and lease.term.lasts())


def test_terms_never_overlap_and_one_that_is_over_stays_over(k8s, clock):
    first, second = (Lease(Api(str(k8s.kubeconfig)), "lab", None, lambda: True) for _ in range(2))
    assert (acts(first), acts(second)) == (True, False)
    stalled = first.term
    for clock[0] in range(1, 10):
        assert not acts(second)
    assert not stalled.lasts()
    clock[0] = 10
    assert (acts(second), acts(first)) == (True, False)
    second.release()
    assert (acts(first), stalled.lasts(), second.term.lasts()) == (True, False, False)


def test_a_dry_run_takes_no_lease_and_stops_acting_alone_once_it_has_pools(k8s, clock):
    is_live = []
    dry = Lease(Api(str(k8s.kubeconfig)), "lab", None, lambda: bool(is_live))
    assert acts(dry)
    assert acts(Lease(Api(str(k8s.kubeconfig)), "lab", None, lambda: True))
    is_live.append(True)
    assert (dry.term.lasts(), acts(dry)) == (False, False)


def test_without_the_right_it_acts_alone_unless_a_namespace_was_named(k8s, clock, tmp_path):
    k8s.kubectl("create", "serviceaccount", "old-actuator")
    api = Api(
        str(k8s.write_kubeconfig(tmp_path / "old", {"token": k8s.kubectl("create", "token", "old-actuator").strip()}))
    )
    assert acts(Lease(api, "lab", None, lambda: True))
    with pytest.raises(ApiError, match="403"):
        acts(Lease(api, "lab", "fleetscale", lambda: True))


def test_a_deposed_thread_sends_nothing(k8s):
    outcome = []

    def write():
        fence.guard_this_thread(lambda: False)
        with pytest.raises(fence.Deposed):
            Api(str(k8s.kubeconfig)).call("POST", "/api/v1/namespaces", {"metadata": {"name": "too-late"}})
        outcome.append("stopped")

    (thread := threading.Thread(target=write)).start()
    thread.join()
    assert (outcome, "too-late" in k8s.kubectl("get", "namespaces")) == (["stopped"], False)


def test_the_standby_resizes_while_the_active_one_is_stopped_and_that_one_then_stands_by(world, bus, spawn, tmp_path):
    world.cluster.kubectl("delete", "lease", leasing.LEASE_NAME, "-n", "kube-system", "--ignore-not-found")
    world.add_pool("general", 0)
    config = write_json(tmp_path / "config.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general")}})
    flags = *bus.flags, "--kubeconfig", world.cluster.kubeconfig, "--config", config
    spawn("agents", *bus.flags), spawn("watch", *flags)
    (active := spawn("actuate", *flags)).wait_for_line("ready to act")
    (standby := spawn("actuate", *flags)).wait_for_line("standing by")
    active.signal(signal.SIGSTOP)
    world.deploy("web", 1, cpu="3")
    world.wait_until_bound(1)
    active.signal(signal.SIGCONT)
    active.wait_for_line("standing by")
    wait_for(lambda: "term is over" in active.output(), "the old term to end")
    assert (world.sizes["general"], "applied" in standby.output(), "applied" in active.output()) == (
        [0, 1],
        True,
        False,
    )


def test_a_holder_that_is_cut_off_from_kafka_leaves_the_lease_to_the_standby(k8s, clock):
    api = Api(str(k8s.kubeconfig))
    pair = Lease(api, "lab", None, lambda: True, is_cut_off=lambda: True), Lease(api, "lab", None, lambda: True)
    states = []
    for clock[0] in range(60):
        states.append(tuple(map(acts, pair)))
    assert list(dict.fromkeys(states)) == [(True, False), (False, False), (False, True)]


def test_a_deleted_lease_is_not_taken_from_under_its_holder(k8s, clock):
    first, second = (Lease(Api(str(k8s.kubeconfig)), "lab", None, lambda: True) for _ in range(2))
    assert (acts(first), acts(second)) == (True, False)
    k8s.kubectl("delete", "lease", leasing.LEASE_NAME, "-n", "kube-system")
    assert (acts(second), acts(first)) == (False, True)
