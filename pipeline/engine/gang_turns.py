"""Lets gangs with pods of different sizes start one after the other, the largest pods first.

The scheduler spreads small pods over the emptiest nodes, which are those that were counted for large ones.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from pipeline.model.quantity import count_accelerators
from pipeline.model.times import SECOND
from pipeline.sizing import Plan
from pipeline.sizing.cluster.history import Clock, History
from pipeline.sizing.demand.groups import Gang, Group
from pipeline.sizing.report.standing import Standing, verdicts_of

_CAME_TOGETHER = 10 * SECOND
_BINDS_WITHIN = 15 * SECOND
_BULKY = 4  # pods to a node, at most. Smaller ones find room wherever the others have gone.


def _size(group: Group) -> tuple[int, ...]:
    requests = dict(group.requests)
    return count_accelerators(group.requests), requests.get("cpu", 0), requests.get("memory", 0)


class _Claim(NamedTuple):
    gang: Gang
    size: tuple[int, ...]  # of its largest pod
    is_bulky: bool
    pools: set[str | None]
    created: int

    def competes_with(self, other: _Claim) -> bool:
        return (self.is_bulky or other.is_bulky) and self.size != other.size and not self.pools.isdisjoint(other.pools)


def _claim(plan: Plan, gang: Gang) -> _Claim:
    pools, largest = {verdict.pool for verdict in verdicts_of(plan, gang)}, max(gang.groups, key=_size)
    templates = [host for name in pools if name for host in plan.pools[name].pool.templates[:1]]
    is_bulky = all(plan.simulation.resources.holds(largest, host) <= _BULKY for host in templates)
    return _Claim(gang, _size(largest), is_bulky, pools, gang.groups[0].created)


def take_turns(plan: Plan, standings: dict[Gang, Standing], history: History, clock: Clock) -> dict[Gang, Standing]:
    """Returns new standings for the gangs that have room and must wait all the same."""

    def claims(gangs: Iterable[Gang]) -> list[_Claim]:
        return [_claim(plan, gang) for gang in gangs if gang.groups]

    if not (ready := claims(gang for gang, own in standings.items() if own.state == "ready" and not gang.is_promised)):
        return {}
    promised = (gang for gang in plan.gangs if gang.subject in history.gangs)
    starting = claims(
        gang for gang in promised if not clock.passed(history.gangs[gang.subject].promised_at, _BINDS_WITHIN)
    )
    booting = claims(gang for gang, own in standings.items() if own.code == "nodes_booting")
    if not any(claim.is_bulky for claim in (*ready, *starting, *booting)):
        return {}
    delayed: dict[Gang, Standing] = {}
    for own in sorted(ready, key=lambda claim: (claim.size, -claim.created), reverse=True):
        larger = (
            other for other in booting if other.size > own.size and abs(other.created - own.created) < _CAME_TOGETHER
        )
        older = (other for other in ready if other.created + _CAME_TOGETHER <= own.created)
        if first := next(filter(own.competes_with, chain(starting, older, larger)), None):
            reason = f"it has room, and waits until the pods of {first.gang.name} are bound"
            delayed[own.gang] = Standing("waiting", "taking_turns", reason)
        else:
            starting.append(own)
    return delayed
