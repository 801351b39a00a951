"""Kueue's side of an admission check: marks it Active, and writes answers into Workloads."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from pipeline.actuate.provider import Refused
from pipeline.actuate.scale import retry_conflicts
from pipeline.actuate.status import MOST_MESSAGE_CHARS, fetch, now, set_status, with_condition
from pipeline.model.base import Json
from pipeline.model.events import Admission, GangNews
from pipeline.model.names import is_our_controller
from pipeline.model.slim_objects import condition_of
from pipeline.watch.api import Api
from pipeline.watch.kinds import collection_of


class Answer(NamedTuple):
    subject: str
    uid: str
    check: str
    reserved_at: str | None
    state: str
    reason: str
    retry_after_seconds: int | None = None
    ends_parking: bool = False

    @classmethod
    def of(cls, event: Admission | GangNews) -> Answer:
        workload = event["subject"], event["uid"], event["check"] or "", event["reserved_at"]
        if event["kind"] == "gang":
            return cls(*workload, "Pending", event["reason"], ends_parking=event["state"] == "requeue")
        return cls(*workload, event["state"], event["reason"], event["retry_after_seconds"])


def our_check(api: Api, name: str) -> tuple[str, Json]:
    """Its path, and the object. Raises `Refused` unless it is fleetscale's to answer."""
    collection = collection_of(api, "AdmissionCheck")
    path = f"{collection}/{quote(name, safe='')}"
    if (check := api.find(path) if collection else None) is None:
        raise Refused(f"AdmissionCheck {name} does not exist")
    if not is_our_controller(controller := (check.get("spec") or {}).get("controllerName", "")):
        raise Refused(f"AdmissionCheck {name} belongs to {controller}")
    return path, check


def mark_active(api: Api, name: str) -> None:
    """Until a check is Active, every queue that lists it is inactive."""

    def attempt() -> None:
        path, check = our_check(api, name)
        if condition_of(check, "Active").get("status") != "True":
            conditions = (check.get("status") or {}).get("conditions")
            conditions = with_condition(conditions, "Active", True, "Active", "fleetscale answers this check")
            set_status(api, path, check, {"conditions": conditions})

    retry_conflicts(attempt)


def _holds_quota(workload: Json) -> bool:
    return condition_of(workload, "QuotaReserved").get("status") == "True"


def _require_reservation(workload: Json, reserved_at: str | None) -> None:
    is_same = condition_of(workload, "QuotaReserved").get("lastTransitionTime") == reserved_at
    if not (is_same and _holds_quota(workload)) or condition_of(workload, "Evicted").get("status") == "True":
        raise Refused("the Workload no longer holds that reservation")


def _check_in(status: Json, name: str, state: str) -> Json:
    checks: list[Json] = status.get("admissionChecks") or []
    if own := next((check for check in checks if check["name"] == name and check["state"] == state), None):
        return own
    raise Refused(f"the check is no longer {state}")


def _reset(check: Json) -> None:
    check |= {"state": "Pending", "message": "reset after an eviction", "lastTransitionTime": now()}
    check.pop("podSetUpdates", None)


def _eviction(status: Json, answer: Answer) -> Json:
    """Kueue 0.19 lets a Workload keep its quota for all of a Retry's delay, so we start the eviction as it would."""
    for check in status["admissionChecks"]:
        if check["state"] == "Ready":
            _reset(check)
    message = f'Evicted due to AdmissionCheck in Retry state: "{answer.check}" ({answer.reason})'
    return {"conditions": with_condition(status["conditions"], "Evicted", True, "AdmissionCheck", message)}


def evict_for_backoff(api: Api, answer: Answer) -> None:
    """For a Workload whose ProvisioningRequest has failed. Kueue has set its delay, and counts its tries."""

    def attempt() -> None:
        path, workload = fetch(api, "Workload", answer.subject, answer.uid)
        _require_reservation(workload, answer.reserved_at)
        status = workload["status"]
        check = _check_in(status, answer.check, "Retry")
        eviction = _eviction(status, answer._replace(reason=check["message"]))
        _reset(check)
        check["retryCount"] = check.get("retryCount", 0) + 1
        set_status(api, path, workload, {"admissionChecks": status["admissionChecks"], **eviction})

    retry_conflicts(attempt)


def _return_to_queue(status: Json, answer: Answer) -> Json:
    """Kueue looks at a Workload again only when it has itself turned `Requeued` back to True."""
    conditions = with_condition(status["conditions"], "Requeued", False, "AdmissionCheck", answer.reason)
    return {"conditions": conditions, **({"requeueState": {"requeueAt": None}} if "requeueState" in status else {})}


def answer_check(api: Api, answer: Answer) -> None:
    """Raises `Refused` if the Workload has moved on."""
    our_check(api, answer.check)

    def attempt() -> None:
        path, workload = fetch(api, "Workload", answer.subject, answer.uid)
        if not answer.ends_parking:
            _require_reservation(workload, answer.reserved_at)
        status = workload.get("status") or {}
        own = _check_in(status, answer.check, "Retry" if answer.ends_parking else "Pending")
        if own["state"] != answer.state:
            own["lastTransitionTime"] = now()
        own |= {"state": answer.state, "message": answer.reason[:MOST_MESSAGE_CHARS]}
        own.pop("requeueAfterSeconds", None)
        more = _return_to_queue(status, answer) if answer.ends_parking else {}
        if answer.state == "Retry":
            own["requeueAfterSeconds"], more = answer.retry_after_seconds, _eviction(status, answer)
        set_status(api, path, workload, {"admissionChecks": status["admissionChecks"], **more})

    retry_conflicts(attempt)


def release_all(api: Api, checks: list[str], by: str) -> list[str]:
    """The way out while the pipeline is down: answers Ready wherever one of `checks` holds a Workload back."""
    collection, released = collection_of(api, "Workload"), []
    for workload in api.items(collection) if collection else ():
        metadata, reserved_at = workload["metadata"], condition_of(workload, "QuotaReserved").get("lastTransitionTime")
        subject = f"workload/{metadata['namespace']}/{metadata['name']}"
        for check in (workload.get("status") or {}).get("admissionChecks") or ():
            is_parked = check["state"] == "Retry"
            if check["name"] in checks and (is_parked or (check["state"] == "Pending" and _holds_quota(workload))):
                answer = Answer(subject, metadata["uid"], check["name"], reserved_at, "Ready", f"released by {by}")
                with suppress(Refused):
                    answer_check(api, answer._replace(ends_parking=is_parked))
                    released.append(subject)
    return released
