"""Reduces a pod or pod template to its shape: the fields that replicas share and sizing reads."""

import re
from collections.abc import Mapping
from typing import Any

from pipeline.model.base import MALFORMED, Json
from pipeline.model.names import HOSTNAME, KUEUE_WORKLOAD, NODE_NAME, REQUEST_GROUP
from pipeline.model.requests import host_ports, pod_requests
from pipeline.model.times import parse_time

MAX_MESSAGE_CHARS = 32_768

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_MIRROR = "kubernetes.io/config.mirror"
_DAEMON = "cluster-autoscaler.kubernetes.io/daemonset-pod"
_PROTECTING = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
}
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_CONSUMES = tuple(
    f"{domain}/consume-provisioning-request" for domain in (REQUEST_GROUP, "cluster-autoscaler.kubernetes.io")
)
SHAPE_ANNOTATIONS = (_MIRROR, _DAEMON, KUEUE_WORKLOAD, *_CONSUMES, *_PROTECTING)


def compact(fields: Json) -> Json:
    """Leave out what is empty. Zero is a value."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


def text(value: Any) -> str:
    """YAML typed by hand leaves numbers and booleans where Kubernetes has strings."""
    if type(value) is str:
        return value
    if isinstance(value, dict | list):
        raise ValueError(f"expected text, found {str(value)[:60]}")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def integer(holder: Json, field: str, default: int | None = None) -> int | None:
    value = holder.get(field)
    if value is None:
        return default
    if not re.fullmatch(r"-?[0-9]{1,10}(\.0)?", str(value)):
        raise ValueError(f"{field} is {str(value)[:40]!r}, not a whole number")
    return int(float(value))


def time_of(holder: Json, field: str) -> int:
    return max(0, parse_time(holder[field])) if holder.get(field) else 0


def text_map(mapping: Mapping[Any, Any] | None) -> dict[str, str]:
    return {text(key): text(value) for key, value in (mapping or {}).items()}


def is_protected(metadata: Json) -> bool:
    annotations = metadata.get("annotations") or {}
    return any(text(annotations.get(key)) == value for key, value in _PROTECTING.items())


def expression(key: str, operator: str, values: list[Any] | None) -> Json:
    return {"key": text(key), "operator": text(operator), "values": [text(value) for value in values or ()]}


def equalities(labels: Mapping[Any, Any] | None) -> list[Json]:
    return [expression(key, "In", [value]) for key, value in sorted(text_map(labels).items())]


def _expressions(holder: Json) -> list[Json]:
    return [expression(e["key"], e["operator"], e.get("values")) for e in holder.get("matchExpressions") or ()]


def label_selector(selector: Json | None) -> list[Json] | None:
    return None if selector is None else equalities(selector.get("matchLabels")) + _expressions(selector)


def node_terms(node_selector: Json | None) -> list[list[Json]] | None:
    """Alternatives, of which a node must meet one. An empty term matches no node."""
    if node_selector is None:
        return None
    terms = (
        _expressions(term)
        + [expression(NODE_NAME, f["operator"], f.get("values")) for f in term.get("matchFields") or ()]
        for term in node_selector.get("nodeSelectorTerms") or ()
    )
    return [term for term in terms if term]


def slim_tolerations(tolerations: list[Json] | None) -> list[Json]:
    fields = ("key", "operator", "value", "effect")
    return [compact({name: text(entry.get(name)) for name in fields}) for entry in tolerations or ()]


def _pod_term(term: Json, namespace: str, labels: dict[str, str]) -> Json:
    selector = label_selector(term.get("labelSelector"))
    for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")):
        for key in term.get(field) or ():
            # Newer API servers have merged these in already.
            if (
                selector is not None
                and key in labels
                and (own := expression(key, operator, [labels[key]])) not in selector
            ):
                selector.append(own)
    namespace_selector = label_selector(term.get("namespaceSelector"))
    namespaces = sorted(map(text, term.get("namespaces") or ()))
    return {
        "topology_key": text(term["topologyKey"]),
        "selector": selector,
        "namespaces": namespaces or ([namespace] if namespace_selector is None else []),
        "namespace_selector": namespace_selector,
    }


def _spread(spec: Json, namespace: str, labels: dict[str, str], is_soft: bool) -> list[Json]:
    return [
        {
            "term": _pod_term(rule, namespace, labels),
            "max_skew": integer(rule, "maxSkew", 1),
            "min_domains": integer(rule, "minDomains", 1),
            "honours_affinity": rule.get("nodeAffinityPolicy") != "Ignore",
            "honours_taints": rule.get("nodeTaintsPolicy") == "Honor",
        }
        for rule in spec.get("topologySpreadConstraints") or ()
        if (rule.get("whenUnsatisfiable") == "ScheduleAnyway") == is_soft
    ]


def _preferences(spec: Json, namespace: str, labels: dict[str, str]) -> Json:
    """In the form of rules. They buy no node, but a move must not cost a pod one of them."""

    def preferred(kind: str) -> list[Json]:
        return ((spec.get("affinity") or {}).get(kind) or {}).get(_PREFERRED) or []

    def pod_terms(kind: str) -> list[Json]:
        return [_pod_term(entry["podAffinityTerm"], namespace, labels) for entry in preferred(kind)]

    return compact(
        {
            "node_terms": node_terms(
                {"nodeSelectorTerms": [entry["preference"] for entry in preferred("nodeAffinity")]}
            ),
            "affinity": pod_terms("podAffinity"),
            "anti_affinity": pod_terms("podAntiAffinity"),
            "spread": _spread(spec, namespace, labels, is_soft=True),
        }
    )


def scratch_space(spec: Json) -> str:
    """The kind of a volume whose contents stay behind on the node, if the pod has one."""
    for volume in spec.get("volumes") or ():
        if "hostPath" in volume:
            return "hostPath"
        if "emptyDir" in volume and not str((volume["emptyDir"] or {}).get("medium")).startswith(("Memory", "Huge")):
            return "emptyDir"
    return ""


def _moving(metadata: Json, spec: Json, namespace: str, labels: dict[str, str]) -> Json:
    """What matters only once a running pod is to be moved."""
    scheduler, owners = text(spec.get("schedulerName")), metadata.get("ownerReferences") or ()
    try:
        preferences = _preferences(spec, namespace, labels)
    except MALFORMED:
        preferences = {"unreadable": True}  # That must not keep the pod from getting a node.
    return compact(
        {
            "scratch": scratch_space(spec),
            "safe_to_evict": text((metadata.get("annotations") or {}).get(_SAFE_TO_EVICT)) == "true",
            "scheduler": "" if scheduler == "default-scheduler" else scheduler[:253],
            "uncontrolled": bool(owners) and not any(owner.get("controller") for owner in owners),
            "preferences": preferences,
        }
    )


def _rules(spec: Json, namespace: str, labels: dict[str, str], daemon_pod: bool) -> Json:
    affinity = spec.get("affinity") or {}

    def required(kind: str) -> Any:
        return (affinity.get(kind) or {}).get(_REQUIRED)

    rules = compact(
        {
            "node_selector": equalities(spec.get("nodeSelector")),
            "tolerations": slim_tolerations(spec.get("tolerations")),
            "ports": host_ports(spec),
            "affinity": [_pod_term(term, namespace, labels) for term in required("podAffinity") or ()],
            "anti_affinity": [_pod_term(term, namespace, labels) for term in required("podAntiAffinity") or ()],
            "spread": _spread(spec, namespace, labels, is_soft=False),
            "priority": integer(spec, "priority"),
            "never_preempts": spec.get("preemptionPolicy") == "Never",
            "dra": bool(spec.get("resourceClaims")),
        }
    )
    # Each DaemonSet pod is pinned to its own node, which would give each a shape of its own.
    if not daemon_pod and (terms := node_terms(required("nodeAffinity"))) is not None:
        rules["node_affinity"] = terms
    return rules


def controller_of(metadata: Json) -> Json | None:
    references = metadata.get("ownerReferences") or ()
    reference = next((r for r in references if r.get("controller")), references[0] if references else None)
    if reference is None:
        return None
    kind, name = text(reference["kind"]), text(reference["name"])
    revision = (metadata.get("labels") or {}).get("pod-template-hash")
    if kind == "ReplicaSet" and revision and name.endswith(f"-{revision}"):
        kind, name = "Deployment", name.removesuffix(f"-{revision}")
    return {"kind": kind, "name": name, "uid": text(reference.get("uid"))}


def claim_names(metadata: Json, spec: Json) -> list[str]:
    names = []
    for volume in spec.get("volumes") or ():
        if "persistentVolumeClaim" in volume:
            names.append(text(volume["persistentVolumeClaim"]["claimName"]))
        elif "ephemeral" in volume and "name" in metadata:
            names.append(f"{metadata['name']}-{volume['name']}")
    return names


def device_claims(spec: Json, status: Json) -> list[Json]:
    """A bound pod's are left unnamed, so that replicas keep one shape. Its devices show in the claims themselves."""
    if not spec.get("resourceClaims"):
        return []
    statuses = () if spec.get("nodeName") else status.get("resourceClaimStatuses") or ()
    generated = {entry["name"]: entry.get("resourceClaimName") for entry in statuses}
    return [
        compact(
            {
                "claim": text(entry.get("resourceClaimName") or generated.get(entry["name"])),
                "template": text(entry.get("resourceClaimTemplateName")),
            }
        )
        for entry in spec["resourceClaims"]
    ]


def _role(annotations: Json, owner_kind: str) -> str:
    if _MIRROR in annotations or owner_kind == "Node":
        return "mirror"
    # Other controllers' kinds have names such as ExtendedDaemonSetReplicaSet.
    return "daemon" if "DaemonSet" in owner_kind or text(annotations.get(_DAEMON)) == "true" else ""


def named_node(spec: Json) -> str:
    """The one node that a pod's affinity names, as a daemon's does."""
    terms = node_terms(((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(_REQUIRED)) or ()
    pins = (e for term in terms for e in term if e["key"] in (NODE_NAME, HOSTNAME) and e["operator"] == "In")
    names = {name for pin in pins for name in pin["values"]}
    return names.pop() if len(names) == 1 else ""


def _gang(annotations: Json, spec: Json) -> str:
    """The native pod group or the ProvisioningRequest that a pod belongs to, as in `podgroup/train`."""
    if group := (spec.get("schedulingGroup") or {}).get("podGroupName"):
        return f"podgroup/{text(group)}"
    if reference := spec.get("workloadRef"):  # Kubernetes 1.35
        parts = (text(reference.get(part)) for part in ("name", "podGroup", "podGroupReplicaKey"))
        return f"podgroup/{'.'.join(filter(None, parts))}"
    return next((f"provisioningrequest/{text(annotations[key])}" for key in _CONSUMES if annotations.get(key)), "")


def slim_shape(metadata: Json, spec: Json, status: Json) -> Json:
    namespace = text(metadata.get("namespace") or "default")
    labels = text_map(metadata.get("labels"))
    annotations = metadata.get("annotations") or {}
    owner = controller_of(metadata)
    role = _role(annotations, owner["kind"] if owner else "")
    return compact(
        {
            "namespace": namespace,
            "labels": labels,
            "owner": owner,
            "role": role,
            "workload": text(annotations.get(KUEUE_WORKLOAD)),
            "gang": _gang(annotations, spec),
            "protected": is_protected(metadata),
            "claims": claim_names(metadata, spec),
            "device_claims": device_claims(spec, status),
            "moving": None if role else _moving(metadata, spec, namespace, labels),
            "requests": pod_requests(spec, status),
            "rules": _rules(spec, namespace, labels, role == "daemon"),
        }
    )


def template_shape(template: Json, namespace: str) -> Json:
    metadata = {"namespace": namespace, "labels": (template.get("metadata") or {}).get("labels")}
    return slim_shape(metadata, template["spec"], {})
