"""The real control plane with pools that grow: a thread plays Cluster API and the kubelets."""

import threading
from contextlib import suppress

from pipeline.model.slim_objects import condition_of
from pipeline.sim import manifests
from pipeline.sim.cloud import MachineType, delete_pod
from pipeline.sim.cluster_api import Cloud
from pipeline.sim.manifests import CAPI_PATH, KUEUE
from pipeline.watch.api import ApiError
from tests.builders import workload
from tests.stack.processes import wait_for

SMALL = {"cpu": "4", "memory": "16Gi"}


def pool_config(name, **rules):
    return {"max": 20, "template": {"allocatable": SMALL}, "actuator": manifests.scale_actuator(name), **rules}


class World:
    def __init__(self, cluster, cloud=None, ends_pods=True):
        self.cluster, self.api, self.cloud = cluster, cluster.api, (cloud or Cloud)(cluster.api, boot_seconds=0.3)
        self._kinds, self._ends_pods = {}, ends_pods
        self.sizes = {}  # each size that a pool has had
        self.turning = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._turn)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _turn(self):
        while not self._stop.wait(0.15):
            with self.turning, suppress(ApiError):
                self.cloud.step()
                for name, sizes in self.sizes.items():
                    if (size := self.replicas(name)) != sizes[-1]:
                        sizes.append(size)
                for pod in self.cluster.pods() if self._ends_pods else ():
                    if pod["metadata"].get("deletionTimestamp"):
                        delete_pod(self.api, pod)

    def add_pool(self, name, replicas, kind="MachineDeployment", **machine):
        with self.turning:
            self.cloud.add_pool(name, MachineType(SMALL, **machine), replicas, kind)
            self._kinds[name], self.sizes[name] = kind, [replicas]
        wait_for(lambda: len(self.ready_nodes(name)) == replicas, "the first nodes")

    def replicas(self, name="general"):
        return self.api.call("GET", f"{CAPI_PATH}/{self._kinds[name].lower()}s/{name}")["spec"]["replicas"]

    def ready_nodes(self, pool="general"):
        nodes = self.api.items("/api/v1/nodes", labelSelector=f"pool={pool}")
        return sorted(
            n["metadata"]["name"]
            for n in nodes
            if condition_of(n, "Ready")["status"] == "True" and not n["spec"].get("taints")
        )

    def deploy(self, name, replicas, cpu="3", **fields):
        template = {"metadata": {"labels": {"app": name}}, "spec": manifests.pod_spec({"cpu": cpu}, **fields)}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
        self.cluster.create(
            {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": name, "namespace": "default"},
                "spec": spec,
            }
        )

    def scale(self, name, replicas):
        self.api.call(
            "PATCH", f"/apis/apps/v1/namespaces/default/deployments/{name}/scale", {"spec": {"replicas": replicas}}
        )

    def hosts(self):
        """The node of each pod; None for an unbound one."""
        return [pod["spec"].get("nodeName") for pod in self.cluster.pods()]

    def wait_until_bound(self, pods):
        wait_for(lambda: len(hosts := self.hosts()) == pods and all(hosts), f"{pods} bound pods")

    def submit(self, name, pods):
        manifest = workload(name, pods, namespace="default")
        manifest["status"]["admissionChecks"].append({"name": "budget", "state": "Ready"})
        self.cluster.create(manifest)
        self.api.call(
            "PATCH", f"/apis/{KUEUE}/namespaces/default/workloads/{name}/status", {"status": manifest["status"]}
        )

    def answer(self, name):
        ours, other = self.api.call("GET", f"/apis/{KUEUE}/namespaces/default/workloads/{name}")["status"][
            "admissionChecks"
        ]
        assert other["state"] == ("Pending" if ours["state"] == "Retry" else "Ready")
        return ours["state"] != "Pending" and ours
