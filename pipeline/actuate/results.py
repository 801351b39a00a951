"""Reports what the actuator did: as an `actuation` event, a log line, a metric and a Kubernetes Event."""

import logging
from collections.abc import Callable
from typing import Literal, TypedDict

from pipeline.model.base import Fault, without_addresses
from pipeline.model.events import SCHEMA_VERSION, Actuation, ActuationAction, Order, Outcome
from pipeline.model.times import SECOND, format_time
from pipeline.telemetry import ACTUATIONS, EVICTIONS, now_ms
from pipeline.watch import fence
from pipeline.watch.api import Api

log = logging.getLogger(__name__)

# Takes the event, and the UID of the cluster whose log it goes into.
Report = Callable[[Actuation, str], None]


class Recovered(TypedDict):
    """What a node's annotation still tells of the decision that began its removal."""

    kind: Literal["recovered"]
    id: str
    cluster: str
    cluster_uid: str
    pool: str
    withdraw: int
    remove: list[str]


def _public(reason: str) -> str:
    return without_addresses(reason)[:2000]


def action_of(order: Order | Recovered) -> ActuationAction:
    if order["kind"] == "admission" or order["kind"] == "gang":
        return order["kind"]
    if order["kind"] == "drain":
        return order["action"]
    return "withdraw" if order["withdraw"] else "scale_down" if order["remove"] else "scale_up"


class Results:
    def __init__(self, api: Api, report: Report) -> None:
        self._api, self._report = api, report

    def tell(
        self,
        order: Order | Recovered,
        outcome: Outcome,
        code: str,
        reason: str,
        before: int | None = None,
        after: int | None = None,
        removed: list[str] | None = None,
        suffix: str = "",
        lost: int | None = None,
        kept: dict[str, str] | None = None,
        evicted: list[str] | None = None,
    ) -> None:
        fence.check()
        pool = order["pool"] if order["kind"] == "decision" or order["kind"] == "recovered" else None
        subject = order["subject"] if order["kind"] == "admission" or order["kind"] == "gang" else pool or "drain"
        event: Actuation = {
            "schema": SCHEMA_VERSION,
            "kind": "actuation",
            "id": f"{order['id']}/{code}{suffix}",
            "cluster": order["cluster"],
            "ts": format_time(now_ms()),
            "decision": order["id"],
            "pool": pool,
            "action": action_of(order),
            "outcome": outcome,
            "code": code,
            "reason": _public(reason),
            "before": before,
            "after": after,
            "removed": removed or [],
            "lost": lost,
            "kept": [{"node": name, "code": code, "reason": _public(why)} for name, why in (kept or {}).items()],
        }
        if evicted is not None:
            event["evicted"] = evicted
            EVICTIONS.labels(order["cluster"]).inc(len(evicted))
        self._report(event, order["cluster_uid"] or "")
        ACTUATIONS.labels(order["cluster"], outcome).inc()
        level = logging.WARNING if outcome == "failed" else logging.INFO
        log.log(level, "%s: %s: %s: %s", order["cluster"], subject, outcome, reason)
        if (
            event["pool"]
            and code != "cluster_mismatch"
            and (outcome == "failed" or before != after or code == "removed")
        ):
            self._write_event(event, None if order["kind"] == "recovered" else order["reason"])

    def _write_event(self, event: Actuation, why: str | None) -> None:
        now = format_time(now_ms() // SECOND * SECOND)
        names = {"scale_up": "ScaledUp", "scale_down": "ScaledDown", "withdraw": "Withdrawn"}
        body = {
            "metadata": {"generateName": "fleetscale-"},
            "involvedObject": {
                "apiVersion": "fleetscale.io/v1",
                "kind": "Pool",
                "name": event["pool"],
                "namespace": "default",
            },
            "type": "Warning" if event["outcome"] == "failed" else "Normal",
            "reason": "ResizeFailed" if event["outcome"] == "failed" else names[event["action"]],
            "message": "; ".join(filter(None, (event["reason"], why)))[:1000],
            "source": {"component": "fleetscale"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._api.call("POST", "/api/v1/namespaces/default/events", body)
        except Fault as error:
            log.warning("%s: cannot write a Kubernetes Event: %s", event["cluster"], error)
