"""Reduces Kueue's set-up to the fields that we read: its flavors, queues, cohorts and admission checks."""

from collections.abc import Callable

from pipeline.model.base import Json
from pipeline.model.quantity import parse_resources, to_amounts
from pipeline.model.slim_shape import compact, equalities, slim_tolerations, text


def _spec(obj: Json) -> Json:
    return obj.get("spec") or {}


def _flavor(flavor: Json) -> Json:
    spec = _spec(flavor)
    return compact({"topology": text(spec.get("topologyName"))}) | {
        "node_selector": equalities(spec.get("nodeLabels")),
        "tolerations": slim_tolerations(spec.get("tolerations")),
    }


def _quotas(group: Json) -> list[Json]:
    """One for each flavor, in the order in which Kueue tries them."""
    return [
        {
            "flavor": text(flavor["name"]),
            "amounts": to_amounts(parse_resources({own["name"]: own["nominalQuota"] for own in flavor["resources"]})),
        }
        for flavor in group.get("flavors") or ()
    ]


def _cluster_queue(queue: Json) -> Json:
    spec = _spec(queue)
    rules = (spec.get("admissionChecksStrategy") or {}).get("admissionChecks") or ()
    return {
        "parent": text(spec.get("cohortName") or spec.get("cohort")),
        "quotas": [_quotas(group) for group in spec.get("resourceGroups") or ()],
        "checks": [text(name) for name in (*(spec.get("admissionChecks") or ()), *(rule["name"] for rule in rules))],
        "concurrent": "concurrentAdmissionPolicy" in spec,
    }


def _admission_check(check: Json) -> Json:
    spec = _spec(check)
    return {"controller": text(spec.get("controllerName")), "config": text((spec.get("parameters") or {}).get("name"))}


QUEUE_SLIMMERS: dict[str, Callable[[Json], Json]] = {
    "ResourceFlavor": _flavor,
    "Cohort": lambda cohort: {"parent": text(_spec(cohort).get("parentName"))},
    "ClusterQueue": _cluster_queue,
    "LocalQueue": lambda queue: {"parent": text(_spec(queue).get("clusterQueue"))},
    "AdmissionCheck": _admission_check,
    "ProvisioningRequestConfig": lambda config: {"request_class": text(_spec(config).get("provisioningClassName"))},
}
