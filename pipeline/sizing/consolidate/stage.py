"""One round's share of consolidation: a slice of the search for savings, or a step of the run that makes one.

It follows the round of sizing, so that no decision waits for it. Sizing in turn buys a run's replacements and removes
the nodes that it has emptied.
"""

from dataclasses import dataclass, field, replace

from pipeline.model.base import plural, some
from pipeline.model.events import Eviction
from pipeline.model.times import HOUR, MINUTE, SECOND
from pipeline.sizing.cluster.drain_history import Run, Saving
from pipeline.sizing.consolidate.pins import FINITE
from pipeline.sizing.consolidate.run import REST, Runner, Stopped
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.consolidate.search import MOST_GOING, advance_search, begin_search
from pipeline.sizing.consolidate.worth import worth_of
from pipeline.sizing.shrink.anchors import Stay

_WORK_OF_A_POD = 20
_NOTABLE_FALL = 0.95  # of the load
_NOTABLE_SAVING = 0.8
_MOST_SAMPLES = 50
_RESTS_AFTER_FAILURES = 0, 5 * MINUTE, 2 * HOUR, 8 * HOUR, 24 * HOUR
_MOVED_PODS_STAY = 24 * HOUR  # unless the load falls


@dataclass
class Orders:
    marks: list[str]  # all nodes that are to be marked
    news: Stay | None = None  # why that has changed
    evictions: list[Eviction] = field(default_factory=list)
    has_more: bool = False  # the next round should come soon, whether or not anything changes


def consolidate(scene: Scene) -> Orders:
    state, orders = scene.state, Orders([])
    if state.run:
        _go_on(scene, state.run, orders)
    else:
        _forget_what_has_passed(scene)
        orders.has_more = _search(scene)
        if not orders.has_more and (saving := _ripe_saving(scene)):
            orders.news, orders.has_more = _begin(scene, saving), True
    waiting = (name for name, since in state.winding_down.items() if scene.clock.passed(since, scene.policy.idle_after))
    hosts = filter(None, map(scene.inventory.host, {*waiting, *(state.run.marks if state.run else ())}))
    orders.marks = sorted(host.name for host in hosts if host.pool in scene.acting)
    return orders


def _load(scene: Scene) -> int:
    return int(scene.tables.usage.requested(["cpu"], scene.inventory.slots).sum())


def _forget_what_has_passed(scene: Scene) -> None:
    state, clock = scene.state, scene.clock
    before = len(state.resting) + len(state.filled)
    state.resting = {name: rest for name, rest in state.resting.items() if not clock.passed(rest[0])}
    has_fallen = bool(state.filled) and _load(scene) < _NOTABLE_FALL * state.load_when_filled
    state.filled = {name: until for name, until in state.filled.items() if not (has_fallen or clock.passed(until))}
    state.is_stale |= len(state.resting) + len(state.filled) < before


def _rest_between_searches(scene: Scene) -> int:
    """Searching takes a small share of a core, and an answer is needed no sooner than it could be acted on."""
    state, idle_after = scene.state, scene.policy.idle_after
    cost = state.cost // 1000  # milliseconds
    if scene.acting:
        least = max(2 * SECOND, idle_after // 15)
        for_cost = max(20 * cost, min(idle_after // 2, cost * idle_after // 1500))
    else:
        # Only advice depends on it, and one worker may serve hundreds of such clusters.
        least, for_cost = 2 * MINUTE, max(500 * cost, min(5000 * cost, 10 * MINUTE))
    return max(least if state.found else 0, for_cost)


def _search(scene: Scene) -> bool:
    """Returns whether one is still under way."""
    state, clock = scene.state, scene.clock
    if state.search is None:
        if state.searched_at is None:
            state.searched_at, state.cost = clock.now, _WORK_OF_A_POD * len(scene.tables.pods)
        if not (state.is_stale and clock.passed(state.searched_at, _rest_between_searches(scene))):
            return False
        state.search, state.is_stale = begin_search(scene), False
        if not state.search.is_thorough:
            return True  # That was work enough for one round.
    if any(own.new and own.pool.live for own in scene.plan.pools.values()):
        return True  # The next round will be soon, and should not wait.
    advance_search(scene, state.search)
    if state.search.cells:
        return True
    state.found, state.searched_at, state.cost, state.search = state.search.found, clock.now, state.search.work, None
    _note_how_long_it_has_been_possible(scene, state.found.acted)
    return False


def _note_how_long_it_has_been_possible(scene: Scene, saving: Saving) -> None:
    state, now = scene.state, scene.clock.now
    amount = _size_of(scene, saving)
    # A smaller saving has been possible all the while that a larger one was.
    since = min((at for at, own in state.possible if own >= amount), default=now)
    state.possible = (
        [*[entry for entry in state.possible if entry[1] < amount][-_MOST_SAMPLES:], (since, amount)] if amount else []
    )
    finite = (name for name, (code, _) in saving.blocked.items() if code == FINITE)
    state.winding_down = {name: state.winding_down.get(name, now) for name in finite}


def _size_of(scene: Scene, saving: Saving) -> int:
    """In thousandths of a month's price, or else in millicores. Nothing if only idle nodes go, as they do anyway."""
    worth = worth_of(scene.inventory, saving)
    return max(1, worth.millicores if worth.monthly is None else int(1000 * worth.monthly)) if saving.moves else 0


def _ripe_saving(scene: Scene) -> Saving | None:
    """One that has been possible for `idle_after`, in pools that have not grown for as long."""
    state, clock, idle_after = scene.state, scene.clock, scene.policy.idle_after
    if not (state.found and state.possible and clock.passed(state.not_before)):
        return None
    rest = _RESTS_AFTER_FAILURES[min(state.failures, len(_RESTS_AFTER_FAILURES) - 1)]
    if not (clock.passed(state.failed_at, rest) or _load(scene) < _NOTABLE_FALL * state.load_when_failed):
        return None
    saving = state.found.acted
    since = next(at for at, amount in state.possible if amount >= _NOTABLE_SAVING * state.possible[-1][1])
    if not clock.passed(since, idle_after):
        return None
    hosts = [host for name in saving.go[:MOST_GOING] if (host := scene.inventory.host(name))]

    def is_calm(name: str) -> bool:
        own, grew_at = scene.plan.pools.get(name), scene.history.pool(name).grew_at
        has_not_grown = (grew_at is not None and grew_at <= state.replaced_at) or clock.passed(grew_at, idle_after)
        return own is not None and has_not_grown and own.size == len(own.pool.hosts) and not own.pool.states["upcoming"]

    calm = set(filter(is_calm, scene.acting.intersection(host.pool or "" for host in hosts)))
    go = [host.name for host in hosts if host.pool in calm]
    if not go or (saving.buy and (len(go) < len(hosts) or not all(map(is_calm, saving.buy)))):
        return None
    return replace(saving, go=go)


def _pods_on(scene: Scene, node: str) -> int:
    return scene.tables.loads[node].busy if node in scene.tables.loads else 0


def _begin(scene: Scene, saving: Saving) -> Stay:
    now, state = scene.clock.now, scene.state
    go = {name: _pods_on(scene, name) for name in saving.go}
    others = {host.name: _pods_on(scene, host.name) for host in scene.inventory.hosts if host.name not in go}
    state.run = Run(
        go, dict(saving.buy), others, now, _load(scene), saving.reserve, evictions_left=dict(go), progress_at=now
    )
    bought = " and ".join(f"{count} of {pool}" for pool, count in saving.buy.items())
    reason = f"emptying {plural(len(go), 'node')} ({some(saving.go)}){f' for {bought}' * bool(bought)}"
    worth = worth_of(scene.inventory, saving)
    return Stay("consolidating", f"{reason} saves {worth.amount}, and moves {plural(sum(go.values()), 'pod')}")


def _go_on(scene: Scene, run: Run, orders: Orders) -> None:
    runner, state = Runner(scene, run), scene.state
    try:
        orders.evictions = runner.advance()
    except Stopped as stopped:
        orders.news = Stay(stopped.why.code, f"all nodes are given back: {stopped.why.reason}")
        state.not_before = scene.clock.now + (REST // 2 if stopped.rests else MINUTE)
        _end(scene, run)
        return
    if runner.given_back:
        why = next(iter(runner.given_back.values()))
        orders.news = Stay(why.code, f"{some(list(runner.given_back))} given back: {why.reason}")
    if not (run.go or run.moves):
        done = Stay("finished", f"{plural(run.emptied, 'node')} gone, and {plural(run.evicted, 'pod')} moved")
        orders.news = orders.news or done
        _end(scene, run)
    orders.has_more = runner.has_news or state.run is None


def _end(scene: Scene, run: Run) -> None:
    state, until = scene.state, scene.clock.now + _MOVED_PODS_STAY
    state.failures = 0 if run.emptied else state.failures + 1
    if not run.emptied:  # Under the same load, the same plan would fail in the same way.
        state.failed_at, state.load_when_failed = scene.clock.now, run.load
    if run.evicted or run.moves:
        hosts = (host for host in scene.inventory.hosts if host.name not in run.go or run.moves)
        state.filled |= {h.name: until for h in hosts if _pods_on(scene, h.name) > run.pods_before.get(h.name, 0)}
        state.load_when_filled = _load(scene)
    # Under the same load, a further saving has been possible for as long as this one, and need not wait again.
    if not (run.emptied and _NOTABLE_FALL * run.load <= _load(scene) <= run.load / _NOTABLE_FALL):
        state.possible = []
    elif run.buy:
        state.replaced_at = scene.clock.now
    state.run, state.found, state.is_stale = None, None, True
