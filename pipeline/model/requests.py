"""What the scheduler charges a pod: resources and host ports."""

from pipeline.model.base import Json
from pipeline.model.quantity import NANO, parse_resources, to_amounts

Nanos = dict[str, int]


def _add(total: Nanos, more: Nanos) -> Nanos:
    return total | {name: total.get(name, 0) + value for name, value in more.items()}


def _larger(*options: Nanos) -> Nanos:
    return {name: max(option.get(name, 0) for option in options) for found in options for name in found}


def _is_sidecar(container: Json) -> bool:
    return container.get("restartPolicy") == "Always"


def _declared(holder: Json) -> Nanos:
    resources = holder.get("resources") or {}
    return parse_resources(resources.get("limits")) | parse_resources(resources.get("requests"))


def resize_is_infeasible(status: Json) -> bool:
    return status.get("resize") == "Infeasible" or any(
        condition.get("type") == "PodResizePending" and condition.get("reason") == "Infeasible"
        for condition in status.get("conditions") or ()
    )


def container_statuses(status: Json) -> list[Json]:
    return [*(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ())]


def pod_requests(spec: Json, status: Json) -> dict[str, int]:
    reported = {entry.get("name"): entry for entry in container_statuses(status) if entry.get("resources")}
    infeasible = resize_is_infeasible(status)

    def charged(container: Json) -> Nanos:
        entry = reported.get(container.get("name"))
        if entry is None:
            return _declared(container)
        actual = parse_resources(entry["resources"].get("requests"))
        held = _larger(actual, parse_resources(entry.get("allocatedResources")))
        return held if infeasible else _larger(held, _declared(container))

    running: Nanos = {}
    peak: Nanos = {}
    for container in spec.get("initContainers") or ():
        if _is_sidecar(container):
            running = _add(running, charged(container))
        else:
            peak = _larger(peak, _add(running, _declared(container)))
    for container in spec["containers"]:
        running = _add(running, charged(container))
    total = _larger(running, peak)

    pod_level = spec.get("resources") or {}
    total = parse_resources(pod_level.get("limits")) | total | parse_resources(pod_level.get("requests"))
    return to_amounts(_add(total, parse_resources(spec.get("overhead"))) | {"pods": NANO})


def host_ports(spec: Json) -> list[Json]:
    lasting = [*filter(_is_sidecar, spec.get("initContainers") or ()), *spec["containers"]]
    ports = []
    for container in lasting:
        for port in container.get("ports") or ():
            if number := port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort")):
                ip = port.get("hostIP") or "0.0.0.0"
                ports.append({"protocol": port.get("protocol") or "TCP", "port": int(number), "ip": ip})
    return ports
