"""Each fault is a generator: it strikes, yields how many seconds it lasts, and then mends what it must."""

import resource
import signal
import time
from contextlib import closing, suppress

import urllib3
from kafka import KafkaProducer

from pipeline.hosts.parts import retire_record
from pipeline.model import wire
from pipeline.model.names import DRAINING
from pipeline.sim.cloud import pod_path
from pipeline.sim.manifests import KUEUE
from pipeline.sim.server import serve_stores
from tests.builders import pod
from tests.chaos.fleet import ACTUATORS, SESSION_SECONDS, SINKS, WitnessedCluster
from tests.conftest import write_json
from tests.odd_objects import odd_object
from tests.stack.processes import wait_for

WORKERS, WATCHERS = ("agents-a", "agents-b"), ("watch-a", "watch-b")
ROLES = (*WORKERS, *WATCHERS, *ACTUATORS, *SINKS)
# A takeover is timed, so nothing else strikes the pair or Kafka meanwhile.
ALL_ACTUATORS, ALL_SINKS, STEADY_KAFKA = "actuators", "sinks", "log"
ALSO_HOLDS = {ALL_ACTUATORS: {*ACTUATORS, "kafka"}, ALL_SINKS: {*SINKS, "kafka"}, STEADY_KAFKA: {"kafka"}}
ODD_PATHS = {
    "Pod": "/api/v1/namespaces/default/pods",
    "Node": "/api/v1/nodes",
    "PersistentVolume": "/api/v1/persistentvolumes",
    "PersistentVolumeClaim": "/api/v1/namespaces/default/persistentvolumeclaims",
    "Workload": f"/apis/{KUEUE}/namespaces/default/workloads",
}


def probe(fleet, name, path):
    with suppress(urllib3.exceptions.HTTPError):
        return (
            urllib3.request("GET", f"http://127.0.0.1:{fleet.ports[name]}/{path}", retries=False, timeout=5).status
            == 200
        )
    return False


def _started(fleet, name):
    """Its signal handlers are in place."""
    wait_for(lambda: probe(fleet, name, "healthz"), f"{name} to start", 120)
    return fleet.roles[name]


def kill_9(fleet, rng, name):
    fleet.roles[name].signal(signal.SIGKILL)
    yield 1


def sigterm(fleet, rng, name):
    child, started = _started(fleet, name).child, time.monotonic()
    child.terminate()
    child.wait(60)
    fleet.drain_seconds.append(time.monotonic() - started)
    yield 0


def kill_mid_checkpoint(fleet, rng, name):
    _started(fleet, name).signal(signal.SIGUSR1)
    yield 4


def stall_past_the_group_timeout(fleet, rng, name):
    child = fleet.roles[name].child
    child.send_signal(signal.SIGSTOP)
    yield SESSION_SECONDS + 4
    child.send_signal(signal.SIGCONT)


def worker_joins_and_leaves(fleet, rng, name):
    fleet.start_worker(name)
    yield 8
    fleet.release(name).terminate()


def second_watcher_comes_and_goes(fleet, rng, name):
    fleet.start_watcher(name, [rng.choice(list(fleet.clusters))])
    yield 8
    fleet.release(name).kill()


def two_clusters_under_one_name(fleet, rng, name):
    victim = rng.choice(list(fleet.clusters))
    fleet.start_watcher(
        name, [victim], write_json(fleet.folder / "impostor", serve_stores({victim: WitnessedCluster().store}))
    )
    yield 6
    fleet.release(name).kill()


def clock_jumps(fleet, rng, name):
    child = _started(fleet, name).child
    child.send_signal(signal.SIGUSR2)
    yield 6
    child.send_signal(signal.SIGUSR2)


def disk_fills(fleet, rng, name):
    """Its writes fail from here on, until it is restarted."""
    with suppress(ProcessLookupError):
        resource.prlimit(_started(fleet, name).child.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    yield 3


def a_second_sink_runs_out_of_room(fleet, rng, name):
    fleet.start(name, "audit", "--data", fleet.folder / name, "--listen", "0", "--max-size", "16Ki")
    yield 5
    _started(fleet, name).wait_for_line("has reached --max-size")
    sink = fleet.release(name)
    has_gone_on = sink.terminate() == 0 and name not in dict(fleet.exits)
    assert has_gone_on or "cannot use Kafka" in sink.output()  # A role that finds no broker at its start rightly exits.


def second_watcher_without_the_config(fleet, rng, name):
    fleet.start(
        name,
        "watch",
        "--signing-key-file",
        fleet.key,
        "--kubeconfig",
        fleet.kubeconfig,
        "--context",
        rng.choice(list(fleet.clusters)),
    )
    yield 8
    fleet.release(name).kill()


def extreme_objects_come_and_go(fleet, rng, _):
    store, paths = rng.choice(list(fleet.clusters.values())).store, []
    for obj in (odd_object(rng) for _ in range(6)):
        if obj["kind"] != "DaemonSet":
            paths.append(f"{ODD_PATHS[obj['kind']]}/{obj['metadata']['name']}")
            refused = {"status": pod("refused")["status"]} if obj["kind"] == "Pod" else {}
            store.call("POST", ODD_PATHS[obj["kind"]], obj | refused | {"is_odd": True})
    yield 6
    for path in paths:
        store.call("DELETE", path)


def a_kind_is_forbidden(fleet, rng, _):
    cluster = rng.choice(list(fleet.clusters.values()))
    cluster.failing = {
        rng.choice(["workloads", "storageclasses", "daemonsets", "namespaces", "poddisruptionbudgets"]): 403
    }
    yield 10
    cluster.failing = {}


def a_watch_expires(fleet, rng, _):
    cluster = rng.choice(list(fleet.clusters.values()))
    cluster.failing = {rng.choice(["pods", "nodes", "workloads"]): 410}
    yield 2
    cluster.failing = {}


def _until_a_drain(fleet):
    """Returns a cluster as soon as one of its nodes is marked, or else None after a while."""
    for _ in range(200):
        for name, own in fleet.clusters.items():
            if own.store.items("/api/v1/nodes", labelSelector=DRAINING):
                return name
        yield 0.1
    return None


def kill_9_in_mid_drain(fleet, rng, name):
    yield from _until_a_drain(fleet)
    yield from kill_9(fleet, rng, name)


def _metric(fleet, name, series):
    with suppress(urllib3.exceptions.HTTPError):
        text = urllib3.request(
            "GET", f"http://127.0.0.1:{fleet.ports[name]}/metrics", retries=False, timeout=1
        ).data.decode()
        return sum(float(line.split()[-1]) for line in text.splitlines() if line.startswith(f"fleetscale_{series}"))
    return 0


def _standby_goes_on(fleet, rng, victim, has_gone_on):
    """The victim stays away, killed or stopped, until then."""
    role, sign = fleet.release(victim), rng.choice([signal.SIGKILL, signal.SIGSTOP])
    role.child.send_signal(sign)
    struck = time.monotonic()
    while not has_gone_on() and time.monotonic() - struck < 120:
        yield 0.1
    fleet.takeovers.append((victim.partition("-")[0], sign.name, round(time.monotonic() - struck, 1)))
    yield 3
    role.child.send_signal(signal.SIGCONT)
    with fleet.lock:
        fleet.roles[victim] = role


def the_active_actuator_dies_or_stalls_in_mid_drain(fleet, rng, _):
    for name in ACTUATORS:
        while not probe(fleet, name, "readyz"):
            yield 0.2
    draining = yield from _until_a_drain(fleet)
    fleet.strikes_in_mid_drain += bool(draining)
    series = f'actuator_active{{cluster="{draining or rng.choice(list(fleet.clusters))}"}}'
    while not (active := [name for name in ACTUATORS if _metric(fleet, name, series)]):
        yield 0.2
    (standby,) = {*ACTUATORS} - {active[0]}
    yield from _standby_goes_on(fleet, rng, active[0], lambda: _metric(fleet, standby, series))


def a_sink_dies_or_stalls(fleet, rng, _):
    victim, twin = rng.sample(SINKS, 2)
    while not probe(fleet, twin, "readyz"):
        yield 0.2
    stored = _metric(fleet, twin, "records_total")
    yield from _standby_goes_on(fleet, rng, victim, lambda: _metric(fleet, twin, "records_total") > stored)


def forged_and_copied_records(fleet, rng, _):
    """What another cluster's Kafka credentials could write."""
    with closing(KafkaProducer(bootstrap_servers=fleet.kafka.servers)) as producer:
        for record in rng.sample(fleet.bus.records("changes"), 20):
            name, plain = record.key.decode(), wire.encode(wire.decode(record.value))
            for value in (record.value, plain, wire.signed(plain, ["another cluster's"], name), retire_record(name)):
                producer.send(record.topic, value, record.key, partition=record.partition)
    yield 1


def budgets_refuse_every_eviction(fleet, rng, _):
    for refuses, seconds in ((True, 15), (False, 0)):
        for cluster in fleet.clusters.values():
            cluster.refuses_evictions = refuses
        yield seconds


def pods_are_slow_to_end(fleet, rng, _):
    store, holds = rng.choice(list(fleet.clusters.values())).store, ["example.com/slow"]
    pods = store.items("/api/v1/pods")
    for finalizers, seconds in ((holds, 20), (None, 0)):
        for own in pods:
            store.find(pod_path(own), {"metadata": {"finalizers": finalizers}})
        yield seconds


def _brokers_down(fleet, brokers, seconds):
    for broker in brokers:
        broker.kill()
    yield seconds
    for broker in brokers:
        broker.start()
    yield 15


def broker_restarts(fleet, rng, _):
    return _brokers_down(fleet, [rng.choice(fleet.kafka.brokers)], 0)


def one_broker_is_lost_for_a_minute(fleet, rng, _):
    return _brokers_down(fleet, [rng.choice(fleet.kafka.brokers)], 60)


def all_brokers_are_down_for_a_minute(fleet, rng, _):
    return _brokers_down(fleet, fleet.kafka.brokers, 60)


# Each fault with its weight, and what it may strike. One thing suffers one fault at a time.
FAULTS = {
    kill_9: (10, ROLES),
    kill_9_in_mid_drain: (3, WORKERS),
    the_active_actuator_dies_or_stalls_in_mid_drain: (3, [ALL_ACTUATORS]),
    a_sink_dies_or_stalls: (2, [ALL_SINKS]),
    forged_and_copied_records: (1, [STEADY_KAFKA]),
    budgets_refuse_every_eviction: (1, ["budgets"]),
    pods_are_slow_to_end: (2, ["pods"]),
    sigterm: (3, ROLES),
    kill_mid_checkpoint: (3, WORKERS),
    stall_past_the_group_timeout: (2, WORKERS),
    worker_joins_and_leaves: (2, ["agents-extra"]),
    second_watcher_comes_and_goes: (2, ["watch-extra"]),
    two_clusters_under_one_name: (1, ["watch-impostor"]),
    second_watcher_without_the_config: (1, ["watch-unconfigured"]),
    extreme_objects_come_and_go: (2, ["objects"]),
    a_kind_is_forbidden: (2, ["api"]),
    a_watch_expires: (2, ["api"]),
    clock_jumps: (2, WATCHERS),
    disk_fills: (1, SINKS),
    a_second_sink_runs_out_of_room: (0, ["audit-full"]),
    broker_restarts: (1, ["kafka"]),
    one_broker_is_lost_for_a_minute: (0, ["kafka"]),
    all_brokers_are_down_for_a_minute: (0, ["kafka"]),
}
