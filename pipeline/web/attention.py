"""What needs me? Turns each cluster's summary into concerns, in plain words, that can be ranked across the fleet."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from pipeline.explain.summary import NEEDS_A_PERSON
from pipeline.model.base import Json, plural
from pipeline.model.pauses import describe_pause

_URGENT_PROBLEMS = ("engine_error", "actuator_missing", "records_refused")
# Other jobs only wait their turn.
_STUCK_JOBS = ("exceeds_quota", "no_matching_flavor", "queue_missing", "queue_stopped", "misconfigured", "deactivated")
_HEADLINES = {
    "unfixable": "no new node can help",
    "limited": "a limit holds back the nodes for",
    "unknown": "fleetscale cannot judge",
}


class Level(IntEnum):
    URGENT = 0  # the cluster is not being served
    STUCK = 1  # work waits, and will go on waiting
    NOTICE = 2


class Concern(NamedTuple):
    level: Level
    weight: int  # pods, or nodes
    cluster: str
    headline: str
    reason: str
    subject: str = ""
    since: str | None = None

    @property
    def rank(self) -> tuple[int, int, str]:
        return self.level, -self.weight, self.cluster


def concerns_of(cluster: Json) -> Iterator[Concern]:
    name, nodes = cluster["cluster"], cluster["nodes"]
    if cluster["stale"]:
        reason = ": ".join(filter(None, (cluster["stale"], cluster["trouble_detail"])))
        yield Concern(Level.URGENT, nodes, name, "no decisions are being made", reason, since=cluster["as_of"])
    for problem in cluster["problems"]:
        level = Level.URGENT if problem["code"] in _URGENT_PROBLEMS else Level.STUCK
        yield Concern(level, 0, name, problem["code"].replace("_", " "), problem["reason"])
    if cluster["stale"]:
        return  # What else is known of it is old.
    for waiter in cluster["waiting"]:
        subject, pods = waiter["subject"], waiter["pods"]
        if waiter["verdict"] in NEEDS_A_PERSON:
            headline = f"{_HEADLINES[waiter['verdict']]} {plural(pods, 'pod')} of {subject}"
            yield Concern(Level.STUCK, pods, name, headline, waiter["reason"], subject, waiter["since"])
        elif waiter["code"] in _STUCK_JOBS:
            yield Concern(
                Level.STUCK, 1, name, f"Kueue will not admit {subject}", waiter["reason"], subject, waiter["since"]
            )
    for pool in cluster["pools"]:
        if pool["hold"] and not pool["hold"]["pods"]:  # Otherwise its pods have said so.
            yield Concern(Level.NOTICE, 1, name, f"pool {pool['pool']} is held", pool["hold"]["reason"])
        if pool["pause"]:
            yield Concern(Level.NOTICE, 0, name, f"pool {pool['pool']} is paused", describe_pause(pool["pause"]))
