"""Writes answers into ProvisioningRequests, with the reasons that Cluster Autoscaler gives."""

from pipeline.actuate.provider import Refused
from pipeline.actuate.scale import retry_conflicts
from pipeline.actuate.status import fetch, set_status, with_condition
from pipeline.model.events import GangNews
from pipeline.model.names import CHECK_CAPACITY
from pipeline.watch.api import Api


def _condition(news: GangNews, request_class: str) -> tuple[str, bool, str]:
    if news["state"] == "provisioned":
        return "Provisioned", True, "CapacityIsFound" if request_class == CHECK_CAPACITY else "CapacityIsProvisioned"
    if news["state"] == "booking_expired":
        return "BookingExpired", True, "CapacityReservationTimeExpired"
    if news["state"] == "failed":
        return "Failed", True, "Expired" if news["code"] == "expired" else "CapacityIsNotFound"
    return "Provisioned", False, "CapacityIsNotFound"


def answer_request(api: Api, news: GangNews, classes: list[str]) -> None:
    """Raises `Refused` if the request has moved on."""

    def attempt() -> None:
        path, request = fetch(api, "ProvisioningRequest", news["subject"], news["uid"])
        if (request_class := request["spec"]["provisioningClassName"]) not in classes:
            raise Refused("its class is not among the actuator's provisioning_classes")
        conditions = (request.get("status") or {}).get("conditions") or []
        reached = {own["type"] for own in conditions if own["status"] == "True"}
        if reached & {"Failed", "BookingExpired"} or ("Provisioned" in reached) != (news["state"] == "booking_expired"):
            raise Refused("the request has been answered since")
        conditions = with_condition(conditions, "Accepted", True, "Accepted", "fleetscale answers this request")
        conditions = with_condition(conditions, *_condition(news, request_class), news["reason"])
        set_status(api, path, request, {"conditions": conditions})

    retry_conflicts(attempt)
