"""A cluster with Kueue and GPU pools, served by the watcher, the agents and the actuator through Kafka."""

import threading
from contextlib import ExitStack, contextmanager, suppress

from pipeline.model.names import ATOMIC_SCALE_UP, CHECK_CAPACITY, KUEUE_PROVISIONING, OUR_CONTROLLER
from pipeline.sim import manifests
from pipeline.sim.cloud import MachineType, timestamp
from pipeline.sim.cluster_api import Cloud
from pipeline.sim.manifests import CAPI_PATH, KUEUE
from pipeline.watch.api import ApiError
from tests.builders import GPU
from tests.conftest import Bus, write_json
from tests.kueue.kubelet import Kubelet
from tests.kueue.stand_in import StandIn
from tests.stack.kubernetes import Kubernetes
from tests.stack.kueue import start_kueue
from tests.stack.outside import locations
from tests.stack.processes import FLEETSCALE, Process, free_port

MACHINE = {"cpu": "32", "memory": "120Gi", GPU: "4"}
TAINTS = [{"key": GPU, "value": "present", "effect": "NoSchedule"}]
RACK = "example.com/rack"
IS_REAL = bool(locations("KUEUE"))


def gpu_pool(name, most, **rules):
    template = {"allocatable": MACHINE, "taints": TAINTS}
    return {"max": most, "template": template, "actuator": manifests.scale_actuator(name), **rules}


class Site:
    def __init__(self, cluster, bus, config, boot_seconds):
        self.cluster, self.api, self.bus, self.config = cluster, cluster.api, bus, config
        self.cloud, self.kubelet = Cloud(cluster.api, boot_seconds), Kubelet(cluster.api)
        self.dashboard = f"127.0.0.1:{free_port()}"
        self._adding = threading.Lock()
        self.peaks = {}  # by pool
        self.roles = {}

    def make(self, kind, name, namespace=None, api_version=KUEUE, metadata=None, **fields):
        metadata = {"name": name, **({"namespace": namespace} if namespace else {}), **(metadata or {})}
        plural = "topologies" if kind == "Topology" else None
        return self.cluster.create({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}, plural)

    def add_pool(self, name, replicas=0, **machine):
        with self._adding:  # The first pool also makes the Cluster.
            self.cloud.add_pool(name, MachineType(MACHINE, TAINTS, **machine), replicas)

    def sizes(self):
        return {
            pool["metadata"]["name"]: pool["spec"]["replicas"]
            for pool in self.api.items(f"{CAPI_PATH}/machinedeployments")
        }

    def step_cloud(self):
        self.peaks = {name: max(size, self.peaks.get(name, 0)) for name, size in self.sizes().items()}
        self.cloud.step()

    def add_checks(self):
        self.make("ProvisioningRequestConfig", "atomic", spec={"provisioningClassName": ATOMIC_SCALE_UP})
        parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": "atomic"}
        self.make("AdmissionCheck", "request", spec={"controllerName": KUEUE_PROVISIONING, "parameters": parameters})
        self.make("AdmissionCheck", "check", spec={"controllerName": OUR_CONTROLLER})
        self.make("AdmissionCheck", "budget", spec={"controllerName": "example.com/budget"})
        active = {
            "type": "Active",
            "status": "True",
            "reason": "Active",
            "message": "",
            "lastTransitionTime": timestamp(),
        }
        self.api.call("PATCH", f"/apis/{KUEUE}/admissionchecks/budget/status", {"status": {"conditions": [active]}})
        if not IS_REAL:
            return
        for name, level in (("zones", "topology.kubernetes.io/zone"), ("racks", RACK)):
            self.make(
                "Topology", name, spec={"levels": [{"nodeLabel": level}, {"nodeLabel": "kubernetes.io/hostname"}]}
            )
        self.make("WorkloadPriorityClass", "high", value=1000)


@contextmanager
def repeating(step, seconds):
    stop = threading.Event()

    def turn():
        while not stop.wait(seconds):
            with suppress(ApiError):
                step()

    (thread := threading.Thread(target=turn)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def open_site(folder, kafka, pools, boot_seconds=2, idle_after="5s", sink_flags=()):
    # The check `budget` is listed by mistake: it is not ours to answer.
    policy = {"admission_checks": ["check", "budget"], "provisioning_classes": [ATOMIC_SCALE_UP, CHECK_CAPACITY]}
    document = {"pool_label": "pool", "policy": policy | {"idle_after": idle_after}, "pools": pools}
    with ExitStack() as stack:
        cluster = stack.enter_context(Kubernetes(folder))
        cluster.define_machines()
        if IS_REAL:
            start_kueue(cluster)
        else:
            stack.enter_context(repeating(StandIn(cluster).step, 0.3))
        site = Site(cluster, Bus(kafka, 1), write_json(folder / "config.yaml", document), boot_seconds)
        site.add_checks()
        stack.enter_context(repeating(site.step_cloud, 0.3))
        stack.enter_context(repeating(site.kubelet.step, 0.2))
        access = ("--kubeconfig", cluster.kubeconfig, "--config", site.config)
        roles = {
            "agents": (),
            "audit": ("--data", folder / "audit", "--listen", site.dashboard, *sink_flags),
            "watch": access,
            "actuate": access,
        }
        for role, flags in roles.items():
            process = site.roles[role] = Process([FLEETSCALE, role, *site.bus.flags, *flags], folder / f"{role}.log")
            stack.callback(process.kill)
        process.wait_for_line("ready to act")
        yield site
