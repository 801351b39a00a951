"""Cluster API's real core controllers, on our control plane. A simulated cloud is their infrastructure provider.

FLEETSCALE_STACK_CAPI_SOURCE names a checkout of Cluster API, for its CRDs and webhooks. FLEETSCALE_STACK_CAPI_MANAGER
names its core manager, which must serve its webhook on loopback only.
"""

import base64
from pathlib import Path

import orjson
import urllib3

from pipeline.actuate.machines import name_of, owners_of
from pipeline.sim import manifests
from pipeline.sim.cloud import Hosts, timestamp
from pipeline.sim.manifests import CAPI, CAPI_CLUSTER, CAPI_PATH, INFRASTRUCTURE
from tests.stack.kubernetes import CRDS
from tests.stack.outside import locations, read_manifests
from tests.stack.processes import free_port, wait_for

CONTROL_PLANE = "controlplane.cluster.x-k8s.io"
HOSTS = f"/apis/{INFRASTRUCTURE}/v1/namespaces/default/simmachines"


def _encoded(data):
    return base64.b64encode(data).decode()


def _install_definitions(cluster, source, port):
    def reach(path):
        return {"url": f"https://127.0.0.1:{port}{path}", "caBundle": _encoded(cluster.certificate.read_bytes())}

    for definition in read_manifests(source, "core/config/crd/bases/*.yaml"):
        if len(definition["spec"]["versions"]) > 1:
            hook = {"conversionReviewVersions": ["v1"], "clientConfig": reach("/convert")}
            definition["spec"]["conversion"] = {"strategy": "Webhook", "webhook": hook}
        cluster.api.call("POST", CRDS, definition)
    for configuration in read_manifests(source, "core/config/webhook/manifests.yaml"):
        for hook in configuration["webhooks"]:
            hook |= {"clientConfig": reach(hook["clientConfig"]["service"]["path"]), "timeoutSeconds": 30}
        cluster.create(configuration)
    ours = [(INFRASTRUCTURE, kind) for kind in ("SimCluster", "SimMachine", "SimMachineTemplate")]
    for group, kind in (*ours, (CONTROL_PLANE, "SimControlPlane")):
        cluster.define(f"{group}/v1", kind)
        cluster.api.call("PATCH", f"{CRDS}/{kind.lower()}s.{group}", {"metadata": {"labels": {CAPI: "v1"}}})


def _create(cluster, api_version, kind, name, **fields):
    metadata = {"name": name, "namespace": "default", "labels": {"cluster.x-k8s.io/cluster-name": CAPI_CLUSTER}}
    return cluster.create({"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields})


def _adopt_itself(cluster):
    """One API server is both the management cluster and the one that it manages."""
    kubeconfig = orjson.loads(cluster.kubeconfig.read_bytes())
    server = kubeconfig["clusters"][0]["cluster"]
    server["certificate-authority-data"] = _encoded(Path(server.pop("certificate-authority")).read_bytes())
    for name, value in ((f"{CAPI_CLUSTER}-kubeconfig", orjson.dumps(kubeconfig)), ("bootstrap", b"none")):
        _create(cluster, "v1", "Secret", name, data={"value": _encoded(value)})
    for image in ("old", "new"):
        _create(
            cluster, f"{INFRASTRUCTURE}/v1", "SimMachineTemplate", image, spec={"template": {"spec": {"image": image}}}
        )
    endpoint = {"controlPlaneEndpoint": {"host": "127.0.0.1", "port": cluster.port}}
    made = {"initialization": {"provisioned": True}}
    _create(cluster, f"{INFRASTRUCTURE}/v1", "SimCluster", CAPI_CLUSTER, spec=endpoint, status=made)
    # Cluster API deletes no Node unless the control plane has Machines or is managed elsewhere.
    managed = {"initialization": {"controlPlaneInitialized": True}, "externalManagedControlPlane": True}
    _create(cluster, f"{CONTROL_PLANE}/v1", "SimControlPlane", CAPI_CLUSTER, spec={}, status=managed)
    references = {
        "infrastructureRef": {"apiGroup": INFRASTRUCTURE, "kind": "SimCluster", "name": CAPI_CLUSTER},
        "controlPlaneRef": {"apiGroup": CONTROL_PLANE, "kind": "SimControlPlane", "name": CAPI_CLUSTER},
    }
    _create(cluster, CAPI, "Cluster", CAPI_CLUSTER, spec=references)


def start_controllers(cluster):
    (source, manager), hook, health = locations("CAPI"), free_port(), free_port()
    _install_definitions(cluster, source, hook)
    cluster.run(
        manager,
        f"--kubeconfig={cluster.kubeconfig}",
        f"--webhook-port={hook}",
        f"--webhook-cert-dir={cluster.folder}",
        f"--health-addr=127.0.0.1:{health}",
        "--diagnostics-address=0",
        "--skip-crd-migration-phases=StorageVersionMigration,CleanupManagedFields",
        env={"KUBE_FEATURE_WatchListClient": "false"},
    )
    ready = f"http://127.0.0.1:{health}/readyz"
    wait_for(lambda: urllib3.request("GET", ready).status == 200, "Cluster API", 240, urllib3.exceptions.HTTPError)
    _adopt_itself(cluster)


class RealCloud(Hosts):
    """Has the interface of the stand-in's `Cloud`, and does only what an infrastructure provider does."""

    def add_pool(self, name, machine, replicas, kind="MachineDeployment"):
        self.types[name] = machine
        spec = manifests.machine_pool_spec(name, replicas)
        body = {"apiVersion": CAPI, "kind": kind, "metadata": {"name": name}, "spec": spec}
        self._api.call("POST", f"{CAPI_PATH}/{kind.lower()}s", body)

    def step(self):
        for host in self._api.items(HOSTS):
            name, pool = name_of(host), host["metadata"].get("labels", {}).get("pool")
            if host["metadata"].get("deletionTimestamp"):
                self.terminate(name)
                self._api.find(f"{HOSTS}/{name}", {"metadata": {"finalizers": None}})
            elif pool in self.types and owners_of(host, "Machine"):
                self._provision(host, pool)
        ready = self.finish_booting()
        # Cluster API counts a Machine as available only once its node reports on each of these.
        calm = [{"type": f"{kind}Pressure", "status": "False"} for kind in ("Memory", "Disk", "PID")]
        for name in ready:
            status = self._api.call("GET", f"/api/v1/nodes/{name}")["status"]
            self._api.call(
                "PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": status["conditions"] + calm}}
            )
        return ready

    def _provision(self, host, pool):
        name = name_of(host)
        if "status" not in host:
            ready = {"type": "Ready", "lastTransitionTime": timestamp(), **self.launch(name, pool, "zone-a")}
            patch = {"metadata": {"finalizers": [f"{INFRASTRUCTURE}/host"]}, "status": {"conditions": [ready]}}
            host = self._api.call("PATCH", f"{HOSTS}/{name}", patch)
        is_made = host["status"]["conditions"][0]["status"] == "True"
        if is_made and self.types[pool].reports_id and "providerID" not in host["spec"]:
            made = {"spec": {"providerID": f"sim:///{name}"}, "status": {"initialization": {"provisioned": True}}}
            self._api.call("PATCH", f"{HOSTS}/{name}", made)
