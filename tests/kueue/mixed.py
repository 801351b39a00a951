"""A seeded run of mixed jobs on scarce GPUs: priorities, a cohort, two flavors, and a pool that sells out at times."""

import random
import time
from collections import Counter

from pipeline.model.slim_objects import condition_of
from pipeline.sim.manifests import KUEUE
from tests.kueue.site import gpu_pool
from tests.kueue.team import Team, holds

MOST = 6
POOLS = {"spot": gpu_pool("spot", MOST), "steady": gpu_pool("steady", MOST, min=1)}
_SOLD_OUT_EVERY, _SOLD_OUT_FOR = 150, 40  # seconds
_PARTLY_PENDING = 20  # seconds after which the rest of an admitted gang is not just being scheduled


class MixedRun:
    """One team asks through our check, and the other through ProvisioningRequests."""

    def __init__(self, site, seed):
        self._site, self._rng = site, random.Random(seed)
        self._teams = [Team(site, path, path) for path in ("check", "request")]
        for name in POOLS:
            site.add_pool(name)
            self._teams[0].flavor(name)
        for team in self._teams:
            team.queue(16, flavors=list(POOLS), cohortName="all")
        self.impossible, self.partly_pending, self.seconds = set(), set(), Counter()
        self._unbound_since, self._looked_at = {}, time.monotonic()

    def _submit(self, name):
        rng, team = self._rng, self._rng.choice(self._teams)
        pods, gpus = rng.choice((1, 1, 1, 2, 2, 3, 4)), rng.choice((1, 2, 4, 4))
        if rng.random() < 0.02:
            pods, gpus = MOST + 1, 4
            self.impossible.add(name)
        team.submit(name, pods, gpus, runs=rng.randint(2, 10), stops=rng.randint(0, 3), is_urgent=rng.random() < 0.15)

    def _look(self):
        api, now = self._site.api, time.monotonic()
        elapsed, self._looked_at = now - self._looked_at, now
        self._site.cloud.types["spot"].sold_out = (
            now - self._started
        ) % _SOLD_OUT_EVERY > _SOLD_OUT_EVERY - _SOLD_OUT_FOR
        pods = api.items("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
        busy = {pod["spec"].get("nodeName") for pod in pods}
        for node in api.items("/api/v1/nodes"):
            state = "busy" if node["metadata"]["name"] in busy else "idle" if holds(node, "Ready") else "booting"
            self.seconds[state] += elapsed
        unbound = (pod for pod in pods if "nodeName" not in pod["spec"] and "deletionTimestamp" not in pod["metadata"])
        self._unbound_since = {
            name: self._unbound_since.get(name, now) for name in (pod["metadata"]["name"] for pod in unbound)
        }
        self.partly_pending |= {name for name, since in self._unbound_since.items() if now - since > _PARTLY_PENDING}

    def jobs_where(self, test):
        workloads = self._site.api.items(f"/apis/{KUEUE}/workloads")
        return {own["metadata"]["ownerReferences"][0]["name"] for own in workloads if test(own)}

    def finished(self):
        return self.jobs_where(lambda own: condition_of(own, "Finished").get("reason") == "Succeeded")

    def play(self, jobs, most_seconds=3000):
        """Returns what went wrong."""
        self._started, names = time.monotonic(), [f"job{number}" for number in range(jobs)]
        for name in names:
            self._submit(name)
            time.sleep(self._rng.expovariate(0.7))
            self._look()
        minimums = {name: rules.get("min", 0) for name, rules in POOLS.items()}
        while time.monotonic() - self._started < most_seconds:
            unfinished = set(names) - self.impossible - self.finished()
            if not unfinished and self._site.sizes() == minimums:
                break
            time.sleep(2)
            self._look()
        self.seconds["run"] = time.monotonic() - self._started
        problems = {
            "did not finish": unfinished,
            "wrongly deactivated": self.jobs_where(lambda own: not own["spec"]["active"]) - self.impossible,
            "left Pending after admission": self.partly_pending,
            "not at min": {name for name, size in self._site.sizes().items() if size != minimums[name]},
        }
        return {what: sorted(which) for what, which in problems.items() if which}
