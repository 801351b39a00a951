"""After a round, answers those who wait on a gang, and remembers what the next round must know of it."""

from pipeline.engine.admissions import Checks
from pipeline.engine.gang_news import Teller
from pipeline.engine.gang_turns import take_turns
from pipeline.engine.memory import Held, Link, Memory
from pipeline.engine.output import Output
from pipeline.engine.provisioning import answer_request, free_quota
from pipeline.model.config import LoggedConfig
from pipeline.model.tables import Tables
from pipeline.model.times import SECOND
from pipeline.sizing import Plan
from pipeline.sizing.cluster.history import Clock, GangPast, History
from pipeline.sizing.demand.gangs import DOMAIN_HOLD, DOMAIN_PATIENCE
from pipeline.sizing.demand.groups import Gang
from pipeline.sizing.report.standing import Standing, standing_of


def _past_of(history: History, gang: Gang) -> GangPast:
    past = history.gangs.get(gang.subject)
    if past is None or past.uid != gang.uid:
        past = history.gangs[gang.subject] = GangPast(gang.uid)
    return past


def _forget(history: History, plan: Plan, tables: Tables) -> None:
    """A Workload that waits for quota is no gang, but how often it was parked still counts."""
    present = {gang.subject for gang in plan.gangs}
    for subject in history.gangs.keys() - present:
        past = history.gangs[subject]
        past.promised_at = past.room_since = None
        if not (past.times_parked and subject.partition("/")[2] in tables.objects["Workload"]):
            del history.gangs[subject]


def _watch_domain(gang: Gang, standing: Standing, past: GangPast, clock: Clock) -> None:
    if standing.state == "ready" and past.room_since is None:
        past.room_since = clock.now
        clock.passed(clock.now, DOMAIN_PATIENCE)
    elif standing.state != "ready" and (not gang.obstacle or clock.passed(past.room_since, DOMAIN_HOLD)):
        past.room_since = None


def answer_gangs(memory: Memory, link: Link, plan: Plan, config: LoggedConfig, clock: Clock, out: Output) -> None:
    history, teller = memory.history, Teller(memory, link, clock, out)
    checks = Checks(plan, config, clock, teller)
    standings = {gang: standing_of(plan, gang, history) for gang in plan.gangs if gang.is_asking or gang.requests}
    asking = {gang: own for gang, own in standings.items() if gang.is_asking and not gang.awaits_domain}
    standings |= take_turns(plan, asking, history, clock)
    for gang, standing in standings.items():
        past, is_promised = _past_of(history, gang), False
        if standing.is_held:
            clock.passed(clock.now, SECOND * (past.held_at is None))  # Another job or flavor may now have its turn.
            past.held_at = clock.now
        elif not gang.obstacle:
            past.held_at = None
        if gang.parked_checks:
            checks.review_parked(gang, past)
        elif gang.awaits_domain:
            _watch_domain(gang, standing, past, clock)
        if gang.pending_checks:
            is_promised = checks.answer(gang, standing, past)
        for request in gang.requests:
            is_promised |= answer_request(plan, gang, request, standing, clock, teller)
        if not is_promised and gang.is_asking:
            past.promised_at = None
        elif is_promised and past.promised_at is None:
            past.promised_at = clock.now
    for gang in plan.gangs:
        if gang.retrying_checks:
            free_quota(plan, gang, teller)
    memory.answers = teller.answers
    memory.held_gangs = {
        gang.subject: Held(standing.code, standing.reason)
        for gang, standing in standings.items()
        if gang.is_asking and standing.is_held
    }
    _forget(history, plan, plan.simulation.tables)
