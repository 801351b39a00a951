"""The kinds that a watcher follows, and where the API server keeps them."""

from pipeline.model.names import (
    DRA_KINDS,
    DRA_VERSIONS,
    KUEUE_KINDS,
    KUEUE_VERSIONS,
    POD_GROUP_VERSIONS,
    REQUEST_VERSIONS,
)
from pipeline.watch.api import Api, ApiError

CORE_PATHS = {
    "Namespace": "/api/v1/namespaces",
    "StorageClass": "/apis/storage.k8s.io/v1/storageclasses",
    "CSINode": "/apis/storage.k8s.io/v1/csinodes",
    "PersistentVolume": "/api/v1/persistentvolumes",
    "PersistentVolumeClaim": "/api/v1/persistentvolumeclaims",
    "DaemonSet": "/apis/apps/v1/daemonsets",
    "ReplicaSet": "/apis/apps/v1/replicasets",
    "PodDisruptionBudget": "/apis/policy/v1/poddisruptionbudgets",
    "Node": "/api/v1/nodes",
    "Pod": "/api/v1/pods",
}
# The API groups that a cluster may lack: their versions, their kinds, and the kind that stands for them all.
_OPTIONAL = (
    (KUEUE_VERSIONS, KUEUE_KINDS, "Workload"),
    (REQUEST_VERSIONS, ("ProvisioningRequest",), "ProvisioningRequest"),
    (POD_GROUP_VERSIONS, ("PodGroup",), "PodGroup"),
    (DRA_VERSIONS, DRA_KINDS, "ResourceSlice"),
)


def _served_paths(api: Api, versions: tuple[str, ...], kinds: tuple[str, ...]) -> dict[str, str]:
    """Each kind in the newest version that the cluster serves, if any."""
    plurals = {kind: kind.lower() + ("es" if kind.endswith("s") else "s") for kind in kinds}
    paths: dict[str, str] = {}
    for version in versions:
        if len(paths) < len(plurals):
            served = {resource["name"] for resource in (api.find(f"/apis/{version}") or {}).get("resources", ())}
            paths = {kind: f"/apis/{version}/{plural}" for kind, plural in plurals.items() if plural in served} | paths
    return paths


def collection_of(api: Api, kind: str) -> str | None:
    """Where the cluster keeps a kind that it may lack."""
    versions = next(versions for versions, kinds, _ in _OPTIONAL if kind in kinds)
    return _served_paths(api, versions, (kind,)).get(kind)


def watched_paths(api: Api) -> tuple[dict[str, str], dict[str, str]]:
    """With the reason for each kind of which the server, though it answers, will not say whether it has it."""
    paths: dict[str, str] = {}
    in_doubt: dict[str, str] = {}
    for versions, kinds, kind in _OPTIONAL:
        try:
            paths |= _served_paths(api, versions, kinds)
        except ApiError as error:
            if error.status in (0, 401):
                raise
            in_doubt[kind] = str(error)
    if "ProvisioningRequest" in paths:
        paths["PodTemplate"] = "/api/v1/podtemplates"
    return paths | CORE_PATHS, in_doubt


def api_version(path: str) -> str:
    """List items do not state theirs."""
    return "/".join(path.split("/")[2:-1])
