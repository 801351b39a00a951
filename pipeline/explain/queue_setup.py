"""Finds where Kueue's set-up and the pools disagree. `doctor` and `init` both report it."""

from collections.abc import Iterator
from typing import NamedTuple

from pipeline.model.base import Json, some
from pipeline.model.config import Policy
from pipeline.model.names import ATOMIC_SCALE_UP, CHECK_CAPACITY, KUEUE_PROVISIONING, is_our_controller
from pipeline.model.objects import NodeRule
from pipeline.model.quantity import format_resource, is_accelerator
from pipeline.model.selectors import Toleration, read_selector, selects
from pipeline.model.tables import Tables
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.cluster.pools import Pool


class Mismatch(NamedTuple):
    text: str
    fix: str


def _request_class(tables: Tables, check: Json) -> str | None:
    config = tables.objects["ProvisioningRequestConfig"].get(check["config"])
    return config["request_class"] if config and check["controller"] == KUEUE_PROVISIONING else None


def answerable(tables: Tables) -> dict[str, list[str]]:
    """The policy that would have fleetscale answer all that it can in this cluster."""
    checks = tables.objects["AdmissionCheck"]
    classes = {_request_class(tables, check) for check in checks.values()}
    policy = {
        "admission_checks": sorted(name for name, check in checks.items() if is_our_controller(check["controller"])),
        "provisioning_classes": [name for name in (ATOMIC_SCALE_UP, CHECK_CAPACITY) if name in classes],
    }
    return {key: names for key, names in policy.items() if names}


def _pools_of(flavor: Json, inventory: Inventory) -> list[Pool]:
    """A pool that has had no node may have labels that its template does not state."""
    selector = read_selector(flavor["node_selector"])
    rule = NodeRule(selector, tolerations=(Toleration(operator="Exists"),))
    return [
        pool
        for pool in inventory.pools.values()
        if any(selects(selector, host.labels) for host in (*pool.templates, *pool.hosts[:1]))
        or (pool.learnt is None and pool.might_admit(rule))
    ]


def _excess_quota(queue: str, quota: Json, pools: list[Pool]) -> Iterator[Mismatch]:
    if not pools or not all(pool.packs and pool.templates and pool.rules.limit is not None for pool in pools):
        return
    # Beside accelerators, quotas of CPU and memory are commonly set high so as not to count.
    scarce = list(filter(is_accelerator, quota["amounts"])) or ["cpu"]
    for resource in scarce:
        most = sum((pool.rules.limit or 0) * pool.templates[0].allocatable.get(resource, 0) for pool in pools)
        if (amount := quota["amounts"].get(resource, 0)) > most > 0:
            yield Mismatch(
                f"ClusterQueue {queue} has a quota of {format_resource(resource, amount)} in flavor {quota['flavor']}, "
                f"and {some([pool.name for pool in pools])} can hold {format_resource(resource, most)}",
                "lower the quota or raise max; Kueue preempts, admits in part and changes flavor only by quota",
            )


def _check_mismatches(tables: Tables, policy: Policy) -> Iterator[Mismatch]:
    checks = tables.objects["AdmissionCheck"]
    listed = {name for queue in tables.objects["ClusterQueue"].values() for name in queue["checks"]}
    about_nodes = set()
    for name in sorted(listed & checks.keys()):
        controller, request_class = checks[name]["controller"], _request_class(tables, checks[name])
        if is_our_controller(controller) or controller == KUEUE_PROVISIONING:
            about_nodes.add(name)
        else:
            yield Mismatch(
                f"AdmissionCheck {name} belongs to {controller}",
                "nothing, if that is meant: nodes are bought once it is Ready",
            )
        if is_our_controller(controller) and name not in policy.admission_checks:
            yield Mismatch(f"nothing answers AdmissionCheck {name}", "add it to policy.admission_checks")
        if request_class and request_class not in policy.provisioning_classes:
            yield Mismatch(
                f"AdmissionCheck {name} makes requests of the class {request_class}, which fleetscale does not answer",
                "add the class to policy.provisioning_classes, unless another autoscaler answers it",
            )
    if bare := sorted(
        name for name, own in tables.objects["ClusterQueue"].items() if about_nodes.isdisjoint(own["checks"])
    ):
        yield Mismatch(
            f"ClusterQueue {some(bare)} has no check for nodes, so its jobs are admitted before they have any",
            "add a ProvisioningRequest check; see docs/kueue.md",
        )


def mismatches(tables: Tables, inventory: Inventory, policy: Policy) -> Iterator[Mismatch]:
    pools = {name: _pools_of(flavor, inventory) for name, flavor in sorted(tables.objects["ResourceFlavor"].items())}
    for name, own in pools.items():
        selector = read_selector(tables.objects["ResourceFlavor"][name]["node_selector"])
        if not own and not any(selects(selector, node.labels) for node in tables.nodes.values()):
            labels = ", ".join(map(str, selector))
            yield Mismatch(
                f"ResourceFlavor {name} matches no pool: {labels}", "correct its nodeLabels, or add such a pool"
            )
        elif tables.objects["ResourceFlavor"][name].get("topology") and (
            wide := [p.name for p in own if len(p.zones) > 1]
        ):
            yield Mismatch(
                f"ResourceFlavor {name} is topology-aware, and {some(wide)} spreads its nodes over zones",
                "use one pool for each zone; otherwise a gang that needs one zone buys nodes in all of them",
            )
    for name, queue in sorted(tables.objects["ClusterQueue"].items()):
        for quota in (quota for group in queue["quotas"] for quota in group):
            yield from _excess_quota(name, quota, pools.get(quota["flavor"], []))
    yield from _check_mismatches(tables, policy)
