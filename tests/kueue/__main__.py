"""usage: python -m tests.kueue SEED JOBS [FOLDER]

Against the real Kueue: how long jobs wait for fleetscale, and then a run of mixed jobs.
"""

import sys
import tempfile
import time
from pathlib import Path

from tests.kueue import mixed
from tests.kueue.scenarios import BOTH, preempt
from tests.kueue.site import IS_REAL, gpu_pool, open_site
from tests.kueue.team import Team
from tests.stack.kafka import Kafka

BOOT_SECONDS = 5


def behind_an_impossible_job(team):
    team.set_up(24)
    team.submit("big", 6)
    submitted = time.monotonic()
    team.submit("small", 1)
    team.until_running("small", 1)
    return team.site.kubelet.started[team.name, "small"] - submitted - BOOT_SECONDS, 15


def after_its_victims(team):
    preempt(team, stops=10)
    return team.site.kubelet.started[team.name, "high"] - team.site.kubelet.stopped[team.name, "low"], 5


def time_waits(folder, kafka):
    waits = {
        f"{wait.__name__.replace('_', '-')}-{path}": (wait, path)
        for wait in (behind_an_impossible_job, after_its_victims)
        for path in BOTH
    }
    with open_site(folder, kafka, {name: gpu_pool(name, 4) for name in waits}, BOOT_SECONDS) as site:
        for name, (wait, path) in waits.items():
            seconds, most = wait(Team(site, name, path))
            print(f"{name}: {seconds:.1f} s, {'within' if seconds <= most else 'MISSES'} {most}", flush=True)


def play_mixed(folder, kafka, seed, jobs):
    with open_site(folder, kafka, mixed.POOLS, BOOT_SECONDS, idle_after="20s") as site:
        run = mixed.MixedRun(site, seed)
        problems = run.play(jobs)
        hours = ", ".join(f"{run.seconds[state] / 3600:.2f} {state}" for state in ("busy", "idle", "booting"))
        print(f"{len(run.finished())} jobs finished in {run.seconds['run']:.0f} s; {len(run.impossible)} are too large")
        print(f"GPU node-hours: {hours}\nwrong: {problems or 'nothing'}")
    return problems


def main(seed, jobs, folder):
    for name in ("kafka", "waits", "mixed"):
        (folder / name).mkdir(parents=True)
    with Kafka(folder / "kafka") as kafka:
        time_waits(folder / "waits", kafka)
        return play_mixed(folder / "mixed", kafka, seed, jobs)


if __name__ == "__main__":
    if not IS_REAL:
        sys.exit("this needs the real Kueue; see tests/stack/kueue.py")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(bool(main(int(sys.argv[1]), int(sys.argv[2]), Path(*sys.argv[3:] or [scratch]))))
