"""The real Kueue, on our control plane.

FLEETSCALE_STACK_KUEUE_SOURCE names a checkout of Kueue, for its CRDs and webhooks, and FLEETSCALE_STACK_KUEUE_MANAGER
its binary. It is set to listen on loopback only.
"""

import base64
import subprocess

import yaml

from pipeline.model.names import REQUEST_VERSIONS
from pipeline.sim.manifests import KUEUE
from pipeline.watch.api import ApiError
from tests.stack.kubernetes import CRDS
from tests.stack.outside import locations, read_manifests
from tests.stack.processes import free_port, wait_for

_HOOKED = ("job", "workload", "clusterqueue", "resourceflavor")


def _certificate(cluster, folder):
    """Kueue keeps a certificate that it finds, if that has these names and a PKCS#1 key."""
    folder.mkdir()
    names = "subjectAltName=IP:127.0.0.1,DNS:kueue-ca,DNS:kueue-webhook-service.kueue-system.svc"
    for command in (
        "genrsa -traditional -out tls.key 2048",
        f"req -x509 -key tls.key -days 3650 -subj /CN=kueue-ca -addext {names} -out tls.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    parts = {ending: base64.b64encode((folder / f"tls.{ending}").read_bytes()).decode() for ending in ("crt", "key")}
    data = {f"{role}.{ending}": part for role in ("ca", "tls") for ending, part in parts.items()}
    metadata = {"name": "kueue-webhook-server-cert", "namespace": "kueue-system"}
    cluster.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
    return parts["crt"]


def start_kueue(cluster):
    (source, manager), port, folder = locations("KUEUE"), free_port(), cluster.folder / "kueue"
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kueue-system"}})
    authority = _certificate(cluster, folder)

    def reach(path):
        return {"url": f"https://127.0.0.1:{port}{path}", "caBundle": authority}

    for definition in read_manifests(source, "config/components/crd/bases/*.yaml"):
        if definition["spec"]["names"]["kind"] in (
            "Workload",
            "LocalQueue",
            "ClusterQueue",
            "Cohort",
            "MultiKueueCluster",
        ):
            hook = {"conversionReviewVersions": ["v1"], "clientConfig": reach("/convert")}
            definition["spec"]["conversion"] = {"strategy": "Webhook", "webhook": hook}
        cluster.api.call("POST", CRDS, definition)
    cluster.define(REQUEST_VERSIONS[0], "ProvisioningRequest", status={})
    for hooks in read_manifests(source, "config/components/webhook/manifests.yaml"):
        wanted = (hook for hook in hooks["webhooks"] if hook["name"].partition(".")[0][1:] in _HOOKED)
        hooks["webhooks"] = [hook | {"clientConfig": reach(hook["clientConfig"]["service"]["path"])} for hook in wanted]
        cluster.create(hooks | {"metadata": {"name": f"kueue-{hooks['metadata']['name']}"}})
    settings = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "namespace": "kueue-system",
        "health": {"healthProbeBindAddress": f"127.0.0.1:{free_port()}"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(folder)},
        "leaderElection": {"leaderElect": False},
        "featureGates": {"VisibilityOnDemand": False, "ConcurrentAdmission": True},
        "integrations": {"frameworks": ["batch/job"]},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    cluster.run(manager, f"--config={folder}/config.yaml", f"--kubeconfig={cluster.kubeconfig}")
    probe, flavors = (
        {"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": {"name": "probe"}},
        f"/apis/{KUEUE}/resourceflavors",
    )
    wait_for(lambda: cluster.api.call("POST", flavors, probe, dryRun="All"), "Kueue's webhook", 120, ApiError)
