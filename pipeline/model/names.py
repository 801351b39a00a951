"""Label, taint and annotation keys with a fixed meaning."""

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
LEGACY_ZONE = "failure-domain.beta.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"
# Stands for `matchFields` on a node's name. No real label key has a space.
NODE_NAME = "node name"

KARPENTER_POOL = "karpenter.sh/nodepool"
POOL_LABELS = (
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "agentpool",
    KARPENTER_POOL,
    "kops.k8s.io/instancegroup",
)

REMOVAL = "fleetscale.io/removing"  # our taint, a label to find it by, and the annotation that records the intent
DRAINING = "fleetscale.io/draining"  # a PreferNoSchedule taint on nodes that are to be emptied, and a label
NOT_READY = "node.kubernetes.io/not-ready"
CORDON = "node.kubernetes.io/unschedulable"

KUEUE_GROUP = "kueue.x-k8s.io"
KUEUE_VERSIONS = (f"{KUEUE_GROUP}/v1beta2", f"{KUEUE_GROUP}/v1beta1")
KUEUE_WORKLOAD = f"{KUEUE_GROUP}/workload"
KUEUE_POD_SET = f"{KUEUE_GROUP}/podset"
KUEUE_GATED_BY = f"{KUEUE_GROUP}/admission-gated-by"
KUEUE_REPLACES = f"{KUEUE_GROUP}/workload-slice-replacement-for"
KUEUE_SLICE = f"{KUEUE_GROUP}/workload-slice-name"
KUEUE_ONLY_FLAVOR = f"{KUEUE_GROUP}/workload-allowed-resource-flavors"
KUEUE_PROVISIONING = f"{KUEUE_GROUP}/provisioning-request"  # the controller of checks that make ProvisioningRequests
KUEUE_KINDS = (
    "ResourceFlavor", "Cohort", "ClusterQueue", "LocalQueue", "AdmissionCheck", "ProvisioningRequestConfig", "Workload",
)  # fmt: skip
OUR_CONTROLLER = "fleetscale.io/capacity"

REQUEST_GROUP = "autoscaling.x-k8s.io"
REQUEST_VERSIONS = (f"{REQUEST_GROUP}/v1", f"{REQUEST_GROUP}/v1beta1")
ATOMIC_SCALE_UP = f"best-effort-atomic-scale-up.{REQUEST_GROUP}"
CHECK_CAPACITY = f"check-capacity.{REQUEST_GROUP}"

POD_GROUP_VERSIONS = tuple(f"scheduling.k8s.io/{version}" for version in ("v1", "v1beta1", "v1alpha3", "v1alpha2"))

DRA_VERSIONS = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
DRA_KINDS = ("DeviceClass", "ResourceSlice", "ResourceClaim", "ResourceClaimTemplate")

_LESSER_KINDS = (
    "Namespace", "DaemonSet", "PersistentVolumeClaim", "PersistentVolume", "StorageClass", "CSINode",
    "PodDisruptionBudget", "ReplicaSet", "ProvisioningRequest", "PodTemplate", "PodGroup", *KUEUE_KINDS, *DRA_KINDS,
)  # fmt: skip


def names_an_area(key: str) -> bool:
    """Clouds and storage drivers each have a key of their own for the zone and the region."""
    return any(word in key.lower() for word in ("zone", "region", "location"))


def is_our_controller(name: str) -> bool:
    return "fleetscale" in name


def is_essential(kind: str) -> bool:
    """Whether nothing can be decided while this is down. Any other kind blocks only the decisions that need it."""
    return kind not in _LESSER_KINDS


def is_synced_to_node(label: str) -> bool:
    """Whether Cluster API copies it from a Machine to its Node by default."""
    domain = label.partition("/")[0]
    with_subdomains = (".node-restriction.kubernetes.io", ".node.cluster.x-k8s.io")
    return domain == "node-role.kubernetes.io" or f".{domain}".endswith(with_subdomains)
