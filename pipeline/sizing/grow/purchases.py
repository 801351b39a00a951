"""Judges each purchase by whether it helped the group that it was made for.

The causes are many: a node dies, comes cordoned or too small, lacks a label, or is refused for a reason that we do
not model. The rule is one. The pool is held for that group, for longer each time, and then gets one node at a time
until a pod of the group binds there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pipeline.model.base import some
from pipeline.model.config import Policy
from pipeline.model.times import DAY, HOUR, MINUTE
from pipeline.sizing.cluster.history import Clock, FailedPurchases, History, NodePast, Purchase
from pipeline.sizing.cluster.inventory import Mask, Numbers
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.demand.groups import Group, likeness
from pipeline.sizing.grow.guards import PATIENCE, is_vacant, stale_message
from pipeline.sizing.grow.supply import Limit, Stock, Supply
from pipeline.sizing.simulate.simulation import Simulation

HOLDS = (5 * MINUTE, 30 * MINUTE, 2 * HOUR, 8 * HOUR, DAY)  # after the first failure in a row, the second, and so on
MOST_USELESS = 3
_MOST_BLAMED = 20  # sound nodes, for one group. More would not change what it may buy.
# Drivers add labels and volumes to a node some time after it has started.
FITTING_OUT = 2 * MINUTE


def hold_after(strikes: int) -> int:
    return HOLDS[min(strikes, len(HOLDS)) - 1]


@dataclass
class PurchaseReview:
    """How earlier purchases turned out. Groups are named by their identity."""

    purchases: dict[str, dict[str, Purchase]] = field(default_factory=dict)  # by pool: what to remember
    failures: dict[str, dict[str, FailedPurchases]] = field(default_factory=dict)
    failed_now: list[tuple[str, FailedPurchases]] = field(default_factory=list)
    lifted_now: list[tuple[str, FailedPurchases]] = field(default_factory=list)
    on_trial: set[str] = field(default_factory=set)  # nodes that are still to be judged
    refused: dict[Group, dict[Stock, Limit]] = field(default_factory=dict)  # pools that may not grow for a group
    may_try: dict[Group, list[Stock]] = field(default_factory=dict)  # those of them that may give it one node

    def failure(self, stock: Stock, group: Group) -> FailedPurchases | None:
        failures = self.failures.get(stock.pool.name)
        return failures.get(group.identity) if failures else None

    def bar(self, stock: Stock, group: Group) -> Limit | None:
        """What keeps a pool from buying even one node for a group."""
        return None if stock in self.may_try.get(group, ()) else self.refused.get(group, {}).get(stock)

    def is_open(self, stock: Stock, group: Group) -> bool:
        purchases = self.purchases.get(stock.pool.name)
        return bool(purchases and (own := purchases.get(group.identity)) and own.open_since is not None)


class _Arrivals:
    """The sound nodes that a pool has gained since some moment. Many groups share them."""

    def __init__(self, sim: Simulation, hosts: list[Host], nodes: dict[str, NodePast], now: int) -> None:
        self._sim, self.hosts = sim, hosts
        self.rows = np.array([sim.inventory.rows[host.name] for host in hosts], dtype=np.int64)
        self.started = np.array([now if (at := nodes[host.name].started) is None else at for host in hosts])
        self.unused = [host for host in hosts if not nodes[host.name].used]
        self.on_trial = np.zeros(len(hosts), dtype=np.bool_)

    def named(self, chosen: Mask) -> Iterator[Host]:
        return (self.hosts[index] for index in np.flatnonzero(chosen))

    def in_zones(self, zones: set[str]) -> Mask:
        return np.isin(self._zones, list(zones))

    @cached_property
    def _zones(self) -> NDArray[np.str_]:
        return np.array([host.zone for host in self.hosts])

    @cached_property
    def running(self) -> set[str]:
        return _running_on(self._sim, self.hosts)

    @cached_property
    def _emptied(self) -> tuple[list[Host], Numbers]:
        hosts = list(map(self._sim.as_if_empty, self.hosts))
        return hosts, np.array(list(map(self._sim.room, hosts)), dtype=np.int64)

    def large_enough(self, group: Group) -> Mask:
        """Those that would take a pod if they were empty, whatever their labels."""
        hosts, rooms = self._emptied
        mask: Mask = np.all(rooms >= self._sim.sizes[group], axis=1)
        if group in self._sim.unpackable:
            self._sim.budget.spent += 2 * len(hosts)
            mask &= [self._sim.further_checks_pass(group, host) for host in hosts]
        return mask


def _running_on(sim: Simulation, hosts: list[Host]) -> set[str]:
    loads = sim.tables.loads
    shapes = {shape for host in hosts if host.name in loads for shape in loads[host.name].shapes if not shape.role}
    return set(map(likeness, shapes))


class _PoolReview:
    """Goes through one pool's open purchases and earlier failures."""

    def __init__(self, review: PurchaseReview, sim: Simulation, stock: Stock, history: History, clock: Clock) -> None:
        self._review, self._sim, self._stock, self._clock = review, sim, stock, clock
        self._name, self._nodes = stock.pool.name, history.nodes
        past = history.pool(self._name)
        self.purchases = review.purchases[self._name] = dict(past.purchases)
        self.failures = review.failures[self._name] = dict(past.failures)
        self._hosts = {host.name: host for host in stock.pool.hosts}
        self._faulty = [
            host for host in stock.pool.hosts if (host.fault or host.closed_young) and host.state != "removed"
        ]
        self._arrivals: dict[int, _Arrivals] = {}
        self.checking: dict[str, Limit] = {}
        self.helped: list[str] = []

    def run(self, waiting: dict[str, Group], policy: Policy) -> None:
        for identity, failure in list(self.failures.items()):
            self._follow_up(identity, failure, identity in waiting)
        for identity, purchase in list(self.purchases.items()):
            if self._faulty:
                self._sim.budget.spent += len(self._faulty)
                self._blame_faulty_nodes(identity, purchase, waiting.get(identity))
            purchase = self.purchases[identity]
            if purchase.open_since is not None:
                self._judge(identity, purchase, self._arrived(purchase.open_since), waiting.get(identity), policy)
            elif self._clock.passed(purchase.last, 2 * policy.provision_timeout):
                del self.purchases[identity]  # None of its nodes can die young any more.
        for arrived in self._arrivals.values():
            self._review.on_trial.update(host.name for host in arrived.named(arrived.on_trial))

    @staticmethod
    def _is_sound(host: Host) -> bool:
        return host.started and host.offers_room and not (host.fault or host.closed_young)

    def _arrived(self, since: int) -> _Arrivals:
        if since not in self._arrivals:
            hosts = [h for h in self._stock.pool.hosts if self._nodes[h.name].born >= since and self._is_sound(h)]
            self._arrivals[since] = _Arrivals(self._sim, hosts, self._nodes, self._clock.now)
            self._sim.budget.spent += len(self._stock.pool.hosts)
        return self._arrivals[since]

    def _follow_up(self, identity: str, failure: FailedPurchases, is_waiting: bool) -> None:
        """Lifts the hold if a pod of the group has bound after all, and forgets what no longer matters."""
        blamed = [self._hosts[name] for name in failure.nodes if name in self._hosts]
        recovered = list(filter(self._is_sound, blamed))
        useless = {
            host.name
            for host in blamed
            if host.state != "removed" and not (host in recovered and self._nodes[host.name].used)
        }
        tries = [kept for nodes in failure.tries if (kept := [name for name in nodes if name in useless])]
        self.failures[identity] = replace(failure, tries=tries)
        newer = self._arrived(failure.at + 1)
        has_bound = failure.like in newer.running and self._has_lasted(identity, newer)
        if has_bound or failure.like in _running_on(self._sim, recovered):
            self._lift(identity, failure)
        remembered_for = max(HOUR, hold_after(failure.strikes))
        if not tries and (failure.lifted or not is_waiting) and self._clock.passed(failure.until, remembered_for):
            del self.failures[identity]

    def _has_lasted(self, identity: str, arrived: _Arrivals) -> bool:
        failure = self.failures.get(identity)
        if failure is None or failure.lifted or not failure.outlive or not arrived.hosts:
            return True
        return self._clock.passed(min(self._nodes[host.name].born for host in arrived.hosts), failure.outlive)

    def _lift(self, identity: str, failure: FailedPurchases | None) -> None:
        if failure and not failure.lifted:
            self.failures[identity] = replace(self.failures[identity], lifted=True, until=self._clock.now)
            self._review.lifted_now.append((self._name, failure))

    def _close(self, identity: str, helped: bool = False) -> None:
        self.purchases[identity] = replace(self.purchases[identity], open_since=None)
        if helped:
            self._lift(identity, self.failures.get(identity))
            self.helped.append(identity)

    def _fail(self, identity: str, hosts: list[Host], reason: str, is_certain: bool = False) -> None:
        """`is_certain`: the node is as good as the pool gives, so the next would do no better."""
        purchase, now = self.purchases[identity], self._clock.now
        before = self.failures.get(identity) or FailedPurchases(purchase.like)
        names = [host.name for host in hosts]
        if before.strikes and all((self._nodes[name].asked_at or 0) <= before.at >= purchase.last for name in names):
            strikes, tries = before.strikes, [*before.tries[:-1], [*(before.tries or [[]])[-1], *names]]
        else:
            # Guesses share their count, or each new group would start one afresh.
            guessed = (failure.strikes for failure in self.failures.values() if purchase.is_guess and failure.is_guess)
            strikes, tries = max((before.strikes, *guessed)) + 1, [*before.tries, names]
        strikes = max(strikes, len(HOLDS)) if is_certain else strikes
        started = [(host, past) for host in hosts if (past := self._nodes[host.name]).started is not None]
        lives = [past.changed - past.born for host, past in started if host.state == "down"]
        lives += [(past.closed_at or 0) - past.born for host, past in started if host.closed_young]
        failure = self.failures[identity] = FailedPurchases(
            purchase.like,
            strikes,
            at=now,
            until=now + hold_after(strikes),
            reason=reason,
            tries=tries,
            node_was_faulty=bool(hosts[0].fault),
            is_guess=purchase.is_guess,
            outlive=2 * max(lives, default=0),
        )
        self._review.failed_now.append((self._name, failure))
        self._close(identity)

    def _blame_faulty_nodes(self, identity: str, purchase: Purchase, group: Group | None) -> None:
        known = self.failures[identity].nodes if identity in self.failures else ()

        def was_for_it(host: Host) -> bool:
            past = self._nodes[host.name]
            if purchase.open_since is not None and past.born >= purchase.open_since:
                return True
            return past.asked_at is not None and purchase.first <= past.asked_at <= purchase.last

        def has_shut_it_out(host: Host) -> bool:
            if purchase.like in _running_on(self._sim, [host]):
                return False
            if group is None:  # Its pods have found room elsewhere, which says nothing for a pool that is on trial.
                return host.cordoned and identity in self.failures and not self.failures[identity].lifted
            return host.cordoned or not group.rule.admits(host.labels, host.taints)

        suspects = (host for host in self._faulty if host.name not in known and was_for_it(host))
        if hosts := [host for host in suspects if host.fault or has_shut_it_out(host)]:
            reason = (
                hosts[-1].fault or f"{hosts[-1].name} was cordoned or tainted soon after it came, and lost its pods"
            )
            self._fail(identity, hosts, reason)

    def _judge(
        self, identity: str, purchase: Purchase, arrived: _Arrivals, group: Group | None, policy: Policy
    ) -> None:
        more_to_come = self._stock.asked or self._stock.pool.states["upcoming"]
        if not self._has_lasted(identity, arrived):
            return
        if purchase.like in arrived.running:
            self._close(identity, helped=True)
        elif not (arrived.hosts or more_to_come):
            self._close(identity)
        elif group is None:
            self._judge_without_pods(identity, purchase, arrived, bool(more_to_come), policy)
        elif arrived.hosts:
            self._sim.budget.spent += 40 + len(arrived.hosts) // 50
            large_enough = arrived.large_enough(group)
            fits = large_enough & self._sim.inventory.admitting(group.rule)[arrived.rows]
            if fits.any():
                self._judge_fitting(identity, group, arrived, fits)
                return
            # A node in the wrong zone may only be leading the pool to the right one.
            zones = {host.zone for host in self._stock.pool.templates if self._sim.holds(group, host)}
            may_lead = zones and (more_to_come or purchase.is_trial)
            misfits = ~large_enough | arrived.in_zones(zones) if may_lead else np.ones_like(large_enough)
            if misfits.any():
                self._judge_misfits(identity, group, arrived, misfits, bool(more_to_come))
            elif purchase.is_trial:
                self._close(identity, helped=True)

    def _judge_without_pods(
        self, identity: str, purchase: Purchase, arrived: _Arrivals, more_to_come: bool, policy: Policy
    ) -> None:
        """Its pods may only be being replaced, and each new one must not start afresh."""
        if not (more_to_come or arrived.unused) or self._clock.passed(purchase.last, 2 * policy.provision_timeout):
            self._close(identity)
        elif purchase.is_guess and arrived.unused and self._clock.passed(int(arrived.started.min()), FITTING_OUT):
            self._fail(identity, arrived.unused[:1], f"{arrived.unused[0].name} was tried, and no pod has used it")

    def _is_overdue(self, identity: str, host: Host, started: int, patience: int) -> bool:
        self.checking[identity] = Limit("checking_purchase", f"{host.name} was bought for it and has not taken it yet")
        return self._clock.passed(started, patience)

    def _judge_fitting(self, identity: str, group: Group, arrived: _Arrivals, fits: Mask) -> None:
        """By our model these nodes suit the group. That is no failure if other pods were quicker to fill them."""
        sim, blueprint, quotas = self._sim, self._stock.pool.blueprint, self._sim.quotas(group)
        has_room = fits & (sim.capacity(group, arrived.rows) > 0)

        def has_refused(index: int) -> bool:
            host = arrived.hosts[index]
            sim.budget.spent += 2
            as_new = blueprint.host(host.zone) if blueprint and is_vacant(sim, host) else host
            return quotas.allow(as_new, int(arrived.rows[index]))

        candidates = np.flatnonzero(has_room)
        refusing = filter(has_refused, candidates[np.argsort(arrived.started[candidates], kind="stable")])
        if not group.pods or (first := next(refusing, None)) is None:
            self._close(identity, helped=True)
            return
        arrived.on_trial |= has_room
        is_overdue = self._is_overdue(identity, arrived.hosts[first], int(arrived.started[first]), PATIENCE)
        # A pod that does fit the node may only be waiting for a busy scheduler.
        if is_overdue and not stale_message(sim, group):
            hosts = [arrived.hosts[index] for index in (first, *islice(refusing, _MOST_BLAMED - 1))]
            self._fail(identity, hosts, f"{hosts[0].name} was bought for it and took none of its pods", is_certain=True)

    def _judge_misfits(
        self, identity: str, group: Group, arrived: _Arrivals, misfits: Mask, more_to_come: bool
    ) -> None:
        arrived.on_trial |= misfits
        hosts = list(islice(arrived.named(misfits), _MOST_BLAMED))
        if not self._is_overdue(identity, hosts[0], int(arrived.started[misfits].min()), FITTING_OUT) or more_to_come:
            return
        causes = [own.describe("the node") for own in self._sim.refusals(group, self._sim.as_if_empty(hosts[0]))]
        reason = f"{hosts[0].name} was bought for it and cannot take it: {', '.join(causes)}"
        self._fail(identity, hosts, reason, is_certain=self._lacks_declared_label(group) or self._stock.pool.counts)

    def strays(self, group: Group) -> list[str]:
        """Nodes that came without their labels, whoever they were for. They stay, and are of no use to the group."""
        hosts = ((host, self._nodes[host.name]) for host in self._stock.pool.hosts)
        return [
            host.name
            for host, past in hosts
            if past.adopted and not past.used and not group.rule.admits(host.labels, host.taints)
        ]

    def _lacks_declared_label(self, group: Group) -> bool:
        """Whether the config promised a label that none of the pool's nodes has had."""
        pool = self._stock.pool
        real = [pool.learnt.node, *pool.learnt.former] if pool.learnt else []
        asked = {requirement.key for requirement in group.rule.requirements()}
        promised = [(key, value) for key, value in pool.rules.template.labels.items() if key in asked]
        return bool(real) and any(all(node["labels"].get(key) != value for node in real) for key, value in promised)


def _restrict(
    review: PurchaseReview, group: Group, reviews: dict[Stock, _PoolReview], supply: Supply, clock: Clock
) -> None:
    """Says which pools may not grow freely for a group whose purchases have failed or are being checked."""
    identity = group.identity
    failures = {stock: own.failures[identity] for stock, own in reviews.items() if identity in own.failures}
    tries = [nodes for failure in failures.values() for nodes in failure.tries]
    strays = (name for stock in failures for name in reviews[stock].strays(group))
    useless = sorted({*strays, *(name for nodes in tries for name in nodes)})
    # The cause may be the cluster's and not the pool's, so the next pool too must show that it does better.
    is_wary = any(failure.tries and not (failure.lifted or failure.excused) for failure in failures.values())
    busy = next((stock for stock in reviews if review.is_open(stock, group)), None)
    for stock in supply.stocks.values() if is_wary else reviews:
        failure = failures.get(stock)
        has_failed = failure is not None and not failure.lifted
        limit = reviews[stock].checking.get(identity) if stock in reviews else None
        if failure and has_failed and not clock.passed(failure.until):
            limit = (failure.node_was_faulty and stock.stop) or Limit("purchase_failed", failure.reason)
        elif limit or not (has_failed or is_wary):
            pass
        elif len(useless if has_failed else tries) >= MOST_USELESS:
            reason = f"{some(useless)} were bought for it and are of no use; no more are until one is mended or gone"
            limit = Limit("purchase_failed", reason)
        elif not group.gang:  # One node is no use to a gang.
            trying = (busy or stock).pool.name
            limit = Limit("checking_purchase", f"a purchase for it failed, so one node of {trying} is tried first")
            if busy is None:
                review.may_try.setdefault(group, []).append(stock)
        if limit:
            review.refused.setdefault(group, {})[stock] = limit


def review_purchases(
    sim: Simulation, supply: Supply, groups: list[Group], policy: Policy, history: History, clock: Clock
) -> PurchaseReview:
    """Call before anything is placed."""
    review = PurchaseReview()
    reviews = {
        stock: _PoolReview(review, sim, stock, history, clock)
        for name, stock in supply.stocks.items()
        if history.pool(name).purchases or history.pool(name).failures
    }
    waiting = {group.identity: group for group in groups} if reviews else {}
    for own in reviews.values():
        own.run(waiting, policy)
    for identity in (identity for own in reviews.values() for identity in own.helped):
        for other in reviews.values():
            if identity in other.failures:
                other.failures[identity] = replace(other.failures[identity], excused=True)
    troubled = {identity for own in reviews.values() for identity in (*own.failures, *own.checking)}
    for group in groups if troubled else ():
        if group.identity in troubled:
            _restrict(review, group, reviews, supply, clock)
    return review
