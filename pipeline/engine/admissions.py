"""Answers our admission check. A Workload that cannot get nodes is parked: it gives up its quota, and stays out."""

from pipeline.engine.gang_news import Teller
from pipeline.model.config import LoggedConfig
from pipeline.model.queues import Queues
from pipeline.model.slim import digest
from pipeline.model.times import MINUTE, SECOND, format_duration
from pipeline.sizing import Plan
from pipeline.sizing.cluster.history import Clock, GangPast, Parked
from pipeline.sizing.demand.groups import Gang
from pipeline.sizing.demand.workload_pods import assignments_of
from pipeline.sizing.report import proof
from pipeline.sizing.report.standing import Standing

_FIRST_REST = 2 * SECOND  # it doubles each time that a Workload is parked
_LONGEST_REST = 5 * MINUTE
# In its queue it may preempt others, or get another flavor.
_RETURNS_ANYWAY = 10 * MINUTE
_NOT_OUR_WAIT = ("other_check", "other_flavor", "taking_turns", "kind_unwatched")


class Checks:
    def __init__(self, plan: Plan, config: LoggedConfig, clock: Clock, teller: Teller) -> None:
        self._plan, self._config, self._clock, self._teller = plan, config, clock, teller

    def _setup(self, gang: Gang) -> str:
        queues = Queues(self._plan.simulation.tables)
        live = sorted(name for name, pool in self._config.pools.items() if pool.live)
        return digest([live, queues.setup(queues.name_for(gang.workload or {}))])

    def answer(self, gang: Gang, standing: Standing, past: GangPast) -> bool:
        """Returns whether the answer is Ready."""
        teller, timeout = self._teller, self._config.policy.provision_timeout
        if not any(pool.live for pool in self._config.pools.values()):
            reason = "no pool is live, so fleetscale does not hold the Workload back"
            standing = Standing("unserved", "no_live_pool", reason)
        if standing.code in _NOT_OUR_WAIT:
            teller.of_checks(gang).since = self._clock.now
        elif standing.state == "waiting" and self._clock.passed(teller.of_checks(gang).since, timeout):
            reason = f"its nodes were not Ready within {format_duration(timeout)}: {standing.reason}"
            standing = Standing("held", "provision_timeout", reason)
        if standing.state in ("ready", "unserved"):
            teller.answer_checks(gang, "Ready", standing)
        elif standing.state == "waiting":
            teller.tell_checks(gang, "waiting", standing)
        elif standing.code == "no_pool_fits" and self._is_disproved(gang):
            teller.answer_checks(gang, "Rejected", standing)
        else:
            self._park(gang, standing, past)
        return standing.state in ("ready", "unserved")

    def _is_disproved(self, gang: Gang) -> bool:
        """Rejected deactivates the user's job, so it takes proof from real nodes, and no other flavor to turn to."""
        queues = Queues(self._plan.simulation.tables)
        if any(len(flavors) > 1 for flavors in queues.quota_groups(queues.name_for(gang.workload or {}))):
            return False
        return any(proof.fits_no_node(self._plan.simulation, group, trusts_config=False) for group in gang.groups)

    def _park(self, gang: Gang, standing: Standing, past: GangPast) -> None:
        if self._teller.of_checks(gang).state != "Retry":
            past.times_parked += 1
            assignments, is_lasting = assignments_of(gang.workload or {}), standing.state == "impossible"
            past.parked = Parked(
                self._clock.now, assignments, self._setup(gang), is_lasting, standing.code, standing.reason
            )
        self._teller.answer_checks(gang, "Retry", standing)

    def review_parked(self, gang: Gang, past: GangPast) -> None:
        if why := self._why_it_returns(gang, past):
            self._teller.tell_checks(gang, "requeue", Standing("waiting", "requeued", why))

    def _why_it_returns(self, gang: Gang, past: GangPast) -> str | None:
        parked, clock = past.parked, self._clock
        if parked is None:
            return "it is looked at afresh"
        if not clock.passed(parked.at, min(_LONGEST_REST, _FIRST_REST << min(past.times_parked, 10))):
            return None
        if gang.could_start:
            return "its nodes can be had now"
        if parked.setup != self._setup(gang):
            return "its queue or the live pools have changed"
        is_due = not parked.is_lasting and clock.passed(parked.at, _RETURNS_ANYWAY)
        return f"it has waited for {format_duration(_RETURNS_ANYWAY)}" if is_due else None
