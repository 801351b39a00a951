"""What each scheduler phrase means. To teach a new phrase, add it to its class's row.

The first row with a phrase in the clause wins. Matching ignores case.
"""

RESOURCE = r"(GPU memory|[a-z0-9./_-]{1,317})"

# Patterns, each with the resource that it names; `None` takes the pattern's group, if it has one.
RESOURCE_PATTERNS: tuple[tuple[str, str | None], ...] = (
    (rf"Insufficient {RESOURCE}", None),
    (r"Too many pods|pod number exceeded", "pods"),
    (rf"didn't have enough resources?: {RESOURCE}", None),
    (rf"node-pool has {RESOURCE} resources", None),
    (rf"Max {RESOURCE} resources available", None),
    (r"resource fit failed|resources become available", None),
)
RESOURCE_NAMES = {"cpu": "cpu", "millicpus": "cpu", "gpu": "gpu", "gpus": "gpu", "gpu memory": "gpu-memory"}

# fmt: off
CLASSES: dict[str, tuple[str, ...]] = {
    "UntoleratedTaint": ("untolerated taint", "had taint", "PodToleratesNodeTaints"),
    "NoNodes": ("no nodes available to schedule",),
    "SchedulingGated": ("scheduling gates",),
    "QueueQuota": (
        "queue quota", "resource quota", "user quota", "over quota", "quota has reached", "ElasticQuota",
        "Insufficient quotas", "does not fit in queue",
    ),
    "InsufficientResource": (),  # RESOURCE_PATTERNS
    "DynamicResource": (
        "resourceclaim", "resource claim", "allocate all claims", "device class", "allocate devices",
        "CEL runtime error",
    ),
    "GangScheduling": (
        "pod group", "podgroup", "in gang", "a gang", "for gang", "GangScheduling", "Coscheduling",
        "minAvailable", "minMember", "pgName", "can possibly be assigned", "job is not ready",
        "optimistic rejection", "rejection in Unreserve",
    ),
    "VolumeConflict": ("ReadWriteOncePod", "no available disk", "NoDiskConflict"),
    "VolumeCapacity": ("enough free storage",),
    "VolumeCount": ("max volume count", "MaxVolumeCount"),
    "VolumeNodeAffinity": (
        "volume node affinity", "PersistentVolume's node affinity", "volume zone", "NoVolumeZoneConflict",
        "VolumeNodeAffinityConflict", "satisfy plugin(s) [VolumeBinding]", "satisfy plugin VolumeBinding",
    ),
    "VolumeBinding": (
        "persistentvolume", "persistent volumes to bind", "binding volumes", "pvc(s)", "not created for pod",
        "VolumeBindingNoMatch",
    ),
    "PodAntiAffinity": ("anti-affinity", "AntiAffinity", "MatchInterPodAffinity"),
    "NodeAffinitySelector": (
        "node affinity", "node selector", "MatchNodeSelector", "affinity terms conflict",
        "satisfy plugin(s) [NodeAffinity]", "satisfy plugin NodeAffinity",
    ),
    "PodAffinity": ("pod affinity", "PodAffinityRulesNotMatch"),
    "TopologySpread": ("topology spread",),
    "NoPorts": ("free ports", "PodFitsHostPorts"),
    "NodeUnschedulable": (
        "unschedulable", "were not ready", "NodeNotReady", "pressure", "out of disk", "NodeOutOfDisk",
        "unavailable network", "NodeNetworkUnavailable", "unknown conditions", "NodeUnknownCondition",
    ),
}
# fmt: on

# Taints that tell a node's condition or role, not a choice of its owner.
SYSTEM_TAINTS = ("node.kubernetes.io/", "node-role.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
