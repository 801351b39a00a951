"""ProvisioningRequests: which of them are ours and open, and what those that no Workload made ask for."""

from pipeline.model.base import Json
from pipeline.model.config import Policy
from pipeline.model.names import CHECK_CAPACITY
from pipeline.model.tables import GANG, Tables
from pipeline.sizing.demand.future_pods import FuturePods, PodSet
from pipeline.sizing.demand.groups import Gang, Obstacle

_ENDINGS = ("Failed", "BookingExpired", "CapacityRevoked")


def _ours(tables: Tables, policy: Policy) -> list[Json]:
    requests = tables.objects["ProvisioningRequest"].values()
    return [request for request in requests if request["request_class"] in policy.provisioning_classes]


def open_requests(tables: Tables, policy: Policy) -> list[Json]:
    """Those that wait for an answer, or whose room is booked. The oldest comes first."""
    unfinished = (own for own in _ours(tables, policy) if own["true_since"].keys().isdisjoint(_ENDINGS))
    return sorted(unfinished, key=lambda request: (request["created"], request["key"]))


def failed_workloads(tables: Tables, policy: Policy) -> set[str]:
    """The UIDs of those with a request of ours that has failed."""
    return {workload_uid(own) for own in _ours(tables, policy) if "Failed" in own["true_since"]}


def workload_uid(request: Json) -> str:
    owner = request["owner"]
    return owner["uid"] if owner and owner["kind"] == "Workload" else ""


def attach(gang: Gang, requests: list[Json]) -> None:
    """Call once the gang has its checks."""
    gang.requests = requests
    gang.is_promised |= not gang.is_asking
    if requests and not gang.pending_checks:
        gang.may_buy = any(request["request_class"] != CHECK_CAPACITY for request in requests)


def add_templates(gang: Gang, request: Json, tables: Tables, future: FuturePods) -> None:
    namespace, name = request["key"].split("/", 1)
    pod_sets = []
    for use in request["templates"]:
        if (template := tables.objects["PodTemplate"].get(f"{namespace}/{use['name']}")) is None:
            gang.obstacle = Obstacle("template_missing", f"PodTemplate {use['name']} does not exist")
            return
        pod_sets.append(PodSet(use["name"], template["shape"], max(0, use["count"])))
    consumers = (s for s in tables.shape_index.having(GANG, f"provisioningrequest/{name}") if s.namespace == namespace)
    gang.variants = future.variants(gang, future.still_to_come(pod_sets, consumers, True), request["created"])
