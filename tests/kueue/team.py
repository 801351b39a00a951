"""One team at the site: a namespace, with a pool, a flavor and a queue of the same name."""

import time

import orjson

from pipeline.model.slim_objects import condition_of
from pipeline.sim.manifests import KUEUE
from tests.builders import GPU
from tests.conftest import fleetscale

LONG = 86_400  # seconds


def holds(workload, condition):
    return condition_of(workload, condition).get("status") == "True"


class Team:
    def __init__(self, site, name, path):
        """`path` names the admission check through which its jobs get nodes, if any."""
        self.site, self.api, self.name, self.path = site, site.api, name, path
        site.make("Namespace", name, api_version="v1")

    def flavor(self, name=None, labels=None, **spec):
        spec |= {
            "nodeLabels": labels or {"pool": name or self.name},
            "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
        }
        self.site.make("ResourceFlavor", name or self.name, spec=spec)

    def queue(self, gpus, name=None, flavors=None, other_checks=(), **spec):
        name, quota = name or self.name, {"cpu": 900, "memory": "9Ti", GPU: gpus}
        resources = [{"name": resource, "nominalQuota": amount} for resource, amount in quota.items()]
        quotas = [{"name": flavor, "resources": resources} for flavor in flavors or [self.name]]
        reclaim = "Any" if "cohortName" in spec else "Never"
        spec |= {
            "namespaceSelector": {},
            "preemption": {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": reclaim},
            "resourceGroups": [{"coveredResources": list(quota), "flavors": quotas}],
        }
        if checks := [*other_checks, *filter(None, [self.path])]:
            spec["admissionChecksStrategy"] = {"admissionChecks": [{"name": check} for check in checks]}
        self.site.make("ClusterQueue", name, spec=spec)
        self.site.make("LocalQueue", name, self.name, spec={"clusterQueue": name})

    def set_up(self, gpus, flavor=None, **spec):
        self.site.add_pool(self.name)
        self.flavor(**flavor or {})
        self.queue(gpus, **spec)

    def submit(
        self,
        name,
        pods,
        gpus=4,
        runs=LONG,
        stops=0,
        queue=None,
        is_urgent=False,
        within=None,
        resources=None,
        annotations=None,
        affinity=None,
        **spec,
    ):
        labels = {"kueue.x-k8s.io/queue-name": queue or self.name}
        if is_urgent:
            labels["kueue.x-k8s.io/priority-class"] = "high"
        own = {"run-seconds": str(runs), "stop-seconds": str(stops)}
        if within:
            own["kueue.x-k8s.io/podset-required-topology"] = within
        if resources is None:
            resources = {"requests": {"cpu": 4, "memory": "8Gi", GPU: gpus}, "limits": {GPU: gpus}}
        pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "app:1", "resources": resources}]}
        if affinity:
            pod["affinity"] = affinity
        template = {"metadata": {"annotations": own}, "spec": pod}
        spec = {"parallelism": pods, "completions": pods, "suspend": True, "template": template} | spec
        self.site.make(
            "Job", name, self.name, "batch/v1", {"labels": labels, "annotations": annotations or {}}, spec=spec
        )

    def pods(self, job):
        return self.api.items(f"/api/v1/namespaces/{self.name}/pods", labelSelector=f"job-name={job}")

    def workloads(self):
        return self.api.items(f"/apis/{KUEUE}/namespaces/{self.name}/workloads")

    def workload(self, job):
        return next((own for own in self.workloads() if own["metadata"]["ownerReferences"][0]["name"] == job), {})

    def check(self, job):
        checks = self.workload(job).get("status", {}).get("admissionChecks", ())
        return next((own for own in checks if own["name"] == self.path), {"state": "", "message": ""})

    def size(self, pool=None):
        return self.site.sizes()[pool or self.name]

    def peak(self, pool=None):
        return max(self.size(pool), self.site.peaks.get(pool or self.name, 0))

    def until(self, condition, what, seconds=120):
        """The limit only ends a scenario that hangs."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}: {self._state()}"
            time.sleep(0.5)
        return value

    def _state(self):
        return [
            (
                own["metadata"]["name"],
                [f"{c['type']}={c['status']} {c['message']}" for c in status.get("conditions", ())],
                status.get("admissionChecks"),
            )
            for own in self.workloads()
            for status in [own.get("status", {})]
        ]

    def until_running(self, job, pods):
        self.until(lambda: sum(pod["status"]["phase"] == "Running" for pod in self.pods(job)) >= pods, f"{job} to run")

    def until_finished(self, job):
        self.until(lambda: condition_of(self.workload(job), "Finished").get("reason") == "Succeeded", f"{job} to end")

    def until_size(self, size):
        self.until(lambda: self.size() == size, f"the pool to have {size} nodes")

    def explain(self, job):
        flags = ("-n", self.name, "--server", f"http://{self.site.dashboard}", "-o", "json")
        return orjson.dumps(orjson.loads(fleetscale("explain", f"job/{job}", *flags).stdout)).decode()

    def until_explained(self, job, words):
        def explained():
            time.sleep(2)
            return words in (text := self.explain(job)) and text

        self.until(lambda: self.workload(job), "its Workload")
        return self.until(explained, f"explain to say {words!r}")
