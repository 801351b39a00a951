"""One seeded run of faults."""

import random
import time
from collections import Counter

from tests.chaos import checks
from tests.chaos.faults import ALSO_HOLDS, FAULTS, ROLES, WATCHERS, WORKERS, probe
from tests.chaos.fleet import ACTUATORS, SINKS, Fleet
from tests.stack.processes import wait_for


def _holds(victim):
    return {victim, *ALSO_HOLDS.get(victim, ())}


def _strike(fleet, rng, schedule, gap_seconds):
    running, next_at = {}, 0  # by victim: when to go on, and the fault
    while schedule or running:
        for victim, (due, fault) in list(running.items()):
            if time.monotonic() >= due:
                del running[victim]
                if (seconds := next(fault, None)) is not None:
                    running[victim] = time.monotonic() + seconds, fault
        free = next((entry for entry in schedule if not any(_holds(entry[1]) & _holds(own) for own in running)), None)
        if free and time.monotonic() >= next_at:
            schedule.remove(free)
            print(f"{time.strftime('%T')} {free[0].__name__} {free[1]} ({len(schedule)} to go)", flush=True)
            running[free[1]], next_at = (0, free[0](fleet, rng, free[1])), time.monotonic() + gap_seconds
        time.sleep(0.1)


def _is_at_rest(cluster):
    nodes, pods = cluster.store.items("/api/v1/nodes"), cluster.store.items("/api/v1/pods")
    used = {pod["spec"].get("nodeName") for pod in pods} - {None}
    served = not cluster.unbound() or len(nodes) == 12
    return served and len(nodes) == max(1, len(used)) and not any(node["spec"].get("taints") for node in nodes)


def run_chaos(kafka, folder, seed, clusters, kinds, extra, gap_seconds):
    """Strikes with each of `kinds` once, and `extra` more times by weight. Returns the figures."""
    rng = random.Random(seed)
    faults = [*kinds, *rng.choices(kinds, [FAULTS[kind][0] for kind in kinds], k=extra)]
    rng.shuffle(faults)
    with Fleet(kafka, folder, clusters, seed, changes_per_second=0.12) as fleet:
        fleet.drain_seconds, fleet.takeovers, fleet.strikes_in_mid_drain = [0], [], 0
        wait_for(
            lambda: len({e["cluster"] for e in fleet.bus.events("decisions")}) == clusters, "the first decisions", 120
        )
        _strike(fleet, rng, [(fault, rng.choice(FAULTS[fault][1])) for fault in faults], gap_seconds)

        fleet.changing = False
        # A worker may still be set to die in its next checkpoint.
        for name in WORKERS:
            fleet.roles[name].kill()
        kafka.wait_until_ready()
        wait_for(lambda: all(map(_is_at_rest, fleet.clusters.values())), "every pool to reach its right size", 720)
        wait_for(lambda: all(probe(fleet, name, "readyz") for name in ROLES), "every role to be ready", 120)
        time.sleep(15)  # A cluster whose second watcher has just gone is listed again after 10 seconds.
        for name in (*ACTUATORS, *WATCHERS):
            assert fleet.release(name).terminate() == 0
        expected = checks.offline_fold(fleet.bus)
        wait_for(
            lambda: sum(len(fleet.bus.events(topic)) for topic in checks.OUTPUTS) >= len(expected), "the workers", 120
        )
        time.sleep(4)
        for name in (*WORKERS, *SINKS):
            assert fleet.release(name).terminate() == 0

        figures = {
            "faults": dict(Counter(fault.__name__ for fault in faults)),
            "slowest_sigterm_seconds": round(max(fleet.drain_seconds), 1),
            "takeover_seconds": sorted(fleet.takeovers),
            "of_them_in_mid_drain": fleet.strikes_in_mid_drain,
        }
        figures |= (
            checks.check_events(fleet.bus, expected)
            | checks.check_resizes(fleet, expected)
            | checks.check_evictions(fleet, expected)
            | checks.check_audit(fleet, expected)
        )
        checks.check_tables(fleet)
        assert not [log.name for log in folder.glob("[aw]*.log") if "Traceback" in log.read_text(errors="replace")]
        return figures | {"own_exits": dict(Counter(name for name, status in fleet.exits if status > 0))}
