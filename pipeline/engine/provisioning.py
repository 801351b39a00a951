"""Answers ProvisioningRequests, with the conditions, booking and expiry that Cluster Autoscaler gives them."""

from pipeline.engine.gang_news import Teller
from pipeline.model.base import Json
from pipeline.model.times import DAY, MINUTE, SECOND, format_duration
from pipeline.sizing import Plan
from pipeline.sizing.cluster.history import Clock
from pipeline.sizing.demand.groups import Gang
from pipeline.sizing.report import proof
from pipeline.sizing.report.standing import Standing, is_ours

BOOKED_FOR = 10 * MINUTE
EXPIRES_AFTER = 7 * DAY


def _valid_for(request: Json) -> int:
    seconds = request["parameters"].get("ValidUntilSeconds", "")
    return int(seconds) * SECOND if seconds.isascii() and seconds.isdigit() and len(seconds) < 10 else EXPIRES_AFTER


def _is_live(plan: Plan) -> bool:
    return any(is_ours(plan, name) for name in plan.pools)


def _has_failed(plan: Plan, gang: Gang, request: Json, standing: Standing) -> bool:
    """After a few failures Kueue deactivates the job, so a request that time could help stays open."""
    if standing.code == "no_room":
        return bool(request["parameters"].get("noRetry") == "true")
    if standing.code == "no_pool_fits":
        return any(proof.fits_no_node(plan.simulation, group, trusts_config=True) for group in gang.groups)
    return standing.state == "impossible" and standing.code == "max"


def answer_request(plan: Plan, gang: Gang, request: Json, standing: Standing, clock: Clock, teller: Teller) -> bool:
    """Returns whether it is told now that its room is there."""
    if standing.code == "no_live_pool" or not _is_live(plan):
        return False  # Another autoscaler answers for the pools that it has kept.
    if (since := request["true_since"].get("Provisioned")) is not None:
        if clock.passed(clock.moment_of(since), BOOKED_FOR):
            reason = f"its room was kept for {format_duration(BOOKED_FOR)}"
            teller.tell_request(request, "booking_expired", Standing("ready", "booking_expired", reason))
    elif gang.workload and gang.reserved_at is None:
        pass  # Kueue is about to delete it.
    elif standing.state == "ready" or (standing.state == "unserved" and gang.workload):
        teller.tell_request(request, "provisioned", standing)
        return True
    elif _has_failed(plan, gang, request, standing):
        teller.tell_request(request, "failed", standing)
    elif clock.passed(clock.moment_of(request["created"]), _valid_for(request)):
        reason = f"it has expired after {format_duration(_valid_for(request))}: {standing.reason}"
        teller.tell_request(request, "failed", Standing("held", "expired", reason))
    else:
        teller.tell_request(request, "waiting", standing)
    return False


def free_quota(plan: Plan, gang: Gang, teller: Teller) -> None:
    """After a failure Kueue 0.19 backs off with the quota held, which blocks the jobs behind."""
    if _is_live(plan):
        reason = "its ProvisioningRequest has failed, so it gives up its quota until it is tried again"
        teller.tell_checks(gang, "evict", Standing("held", "request_failed", reason))
