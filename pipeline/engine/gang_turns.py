"""Lets gangs with pods of different sizes start one after the other, the largest pods first.

The scheduler spreads small pods over the emptiest nodes, which are those that were counted for large ones.
"""

from typing import NamedTuple

from pipeline.model.quantity import is_accelerator
from pipeline.model.times import SECOND
from pipeline.sizing import Plan
from pipeline.sizing.cluster.history import Clock, History
from pipeline.sizing.demand.groups import Gang, Group
from pipeline.sizing.report.standing import Standing, verdicts_of

_CAME_TOGETHER = 10 * SECOND
_BINDS_WITHIN = 15 * SECOND


def _size(group: Group) -> tuple[int, ...]:
    requests = dict(group.requests)
    devices = sum(amount for name, amount in group.requests if is_accelerator(name))
    return devices, requests.get("cpu", 0), requests.get("memory", 0)


class _Claim(NamedTuple):
    gang: Gang
    size: tuple[int, ...]  # of its largest pod
    pools: set[str | None]
    created: int


def _claim(plan: Plan, gang: Gang) -> _Claim:
    pools = {verdict.pool for verdict in verdicts_of(plan, gang)}
    return _Claim(gang, max(map(_size, gang.groups)), pools, gang.groups[0].created)


def take_turns(plan: Plan, standings: dict[Gang, Standing], history: History, clock: Clock) -> dict[Gang, Standing]:
    """Returns new standings for the gangs that have room and must wait all the same."""

    def is_starting(gang: Gang) -> bool:
        past = history.gangs.get(gang.subject)
        return past is not None and not clock.passed(past.promised_at, _BINDS_WITHIN)

    unbound = [gang for gang in plan.gangs if gang.groups]
    ready = [
        _claim(plan, gang)
        for gang in unbound
        if not gang.is_promised and gang in standings and standings[gang].state == "ready"
    ]
    if not ready:
        return {}
    starting = [_claim(plan, gang) for gang in unbound if is_starting(gang)]
    booting = [_claim(plan, gang) for gang in unbound if gang in standings and standings[gang].code == "nodes_booting"]
    delayed = {}
    for own in sorted(ready, key=lambda claim: claim.size, reverse=True):
        ahead = [other for other in starting if other.size != own.size]
        ahead += [
            other for other in booting if other.size > own.size and abs(other.created - own.created) < _CAME_TOGETHER
        ]
        if first := next((other for other in ahead if other.pools & own.pools), None):
            reason = f"it has room, and waits until the pods of {first.gang.name} are bound"
            delayed[own.gang] = Standing("waiting", "taking_turns", reason)
        else:
            starting.append(own)
    return delayed
