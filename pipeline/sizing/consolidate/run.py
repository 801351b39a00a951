"""Makes one saving, a step in each round: mark, await replacements, evict, and give back what does not work out."""

from collections.abc import Iterator

from pipeline.model.events import Eviction
from pipeline.model.objects import Shape
from pipeline.model.tables import OWNER
from pipeline.model.times import HOUR, MINUTE, SECOND, format_duration
from pipeline.sizing.cluster.drain_history import Move, Run
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.consolidate.pins import is_replaced
from pipeline.sizing.consolidate.rehearsal import Pod
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.consolidate.steps import Stepper, next_in_line
from pipeline.sizing.consolidate.tenants import staying_pods
from pipeline.sizing.shrink.anchors import Stay
from pipeline.sizing.shrink.scale_in import at_floor

STUCK_AFTER = 5 * MINUTE
REST = HOUR
_UNANSWERED_AFTER = 30 * SECOND
_NO_REPLACEMENT_AFTER = 15 * SECOND  # once the old pod is gone: its workload may have shrunk meanwhile
# Causes that are no fault of the node's, and so do not rest it.
_BLAMELESS = ("no_room", "pending_pods", "not_consolidating", "min", "spare")


class Stopped(Exception):
    """The whole run is given up."""

    def __init__(self, code: str, reason: str, rests: bool = True) -> None:
        self.why, self.rests = Stay(code, reason), rests


class Runner:
    def __init__(self, scene: Scene, run: Run) -> None:
        self._scene, self._run, self._clock, self._tables = scene, run, scene.clock, scene.tables
        self.given_back: dict[str, Stay] = {}
        self.has_news = False

    def advance(self) -> list[Eviction]:
        """Raises `Stopped`. The run is over once it has neither nodes nor moves."""
        scene, run = self._scene, self._run
        self._follow_moves()
        hosts = list(self._nodes_to_go())
        self._check_pools(hosts)
        if self._awaits_replacements() or not run.go:
            return []
        if self._clock.passed(run.progress_at, 2 * STUCK_AFTER):
            raise Stopped("stuck", f"nothing has moved for {format_duration(2 * STUCK_AFTER)}")
        draining = self._still_draining()
        run.reserve = [
            name
            for name in run.reserve
            if (host := scene.inventory.host(name)) and scene.takes_pods(host) and host.pool in scene.acting
        ]
        if run.moves or self.given_back or not self._is_marked_as_ordered() or not self._clock.passed(run.retry_at):
            return []
        taken = run.draining.keys() | run.no_room.keys()
        waiting = [host for host in hosts if run.go.get(host.name) and host.name not in taken]
        following = [host for host in next_in_line(scene, draining, waiting) if not self._give_back_if_pinned(host)]
        draining = [host for host in draining if run.go[host.name]]
        if not (draining or following):
            for name in sorted(run.no_room.keys() & run.go.keys()) if not waiting else ():
                self._give_back(name, Stay("no_room", run.no_room[name]))
            return []
        return self._step(draining, following, [host for host in waiting if host.name in run.go])

    def _is_marked_as_ordered(self) -> bool:
        """A mark that has yet to come off would hide a node's room, from us and from the scheduler."""
        scene, marks = self._scene, self._run.marks
        stale = map(scene.inventory.host, scene.inventory.marked.difference(marks, scene.state.winding_down))
        has_stale = any(host and host.pool in scene.acting and scene.takes_pods(host) for host in stale)
        return marks <= scene.inventory.marked and not has_stale

    def _step(self, draining: list[Host], following: list[Host], waiting: list[Host]) -> list[Eviction]:
        run = self._run
        step = Stepper(self._scene, run, draining, following, waiting).step()
        run.draining |= dict.fromkeys(step.begin, self._clock.now)
        # Unmarked now, such a node would be the emptiest and draw the others' pods, which then could not move again.
        for name, why in step.no_room.items():
            run.no_room[name], self.has_news = why.reason, True
            run.draining.pop(name, None)
        if step.evict and step.closed != run.reserve:
            run.reserve, self.has_news = step.closed, True
            return []
        return self._evictions(step.evict)

    def _give_back(self, name: str, why: Stay) -> None:
        self._run.pods_before[name] = self._run.go.pop(name)
        self._run.draining.pop(name, None)
        self.given_back[name], self.has_news = why, True
        if why.code not in _BLAMELESS:
            self._scene.state.resting[name] = self._clock.now + REST, why.reason

    def _give_back_if_pinned(self, host: Host) -> bool:
        if why := self._scene.obstacle(host, despite_passing=True):
            self._give_back(host.name, why)
        return why is not None

    def _nodes_to_go(self) -> Iterator[Host]:
        scene, run = self._scene, self._run
        for name, pods in list(run.go.items()):
            host, load = scene.inventory.host(name), self._tables.loads.get(name)
            if host is None or host.state == "removed":
                del run.go[name]
                run.draining.pop(name, None)
                run.emptied, run.progress_at = run.emptied + 1, self._clock.now
            elif host.pool not in scene.acting:
                self._give_back(name, Stay("not_consolidating", f"{host.pool} is paused, or no longer consolidates"))
            elif not scene.takes_pods(host):
                self._give_back(name, Stay("not_ready", "it is down or cordoned"))
            elif (now := self._staying(name, pods, load.busy if load else 0)) > min(pods, run.evictions_left[name]):
                self._give_back(name, Stay("took_pods", "a pod has landed on it"))
            else:
                run.go[name] = now
                yield host

    def _staying(self, node: str, before: int, busy: int) -> int:
        """Counting each node's pods anew in every round would take long in a large run."""
        if busy == before and node not in self._run.draining:
            return before
        return sum(staying_pods(self._tables, node).values())

    def _check_pools(self, hosts: list[Host]) -> None:
        """Pending pods come before savings."""
        pools, run = self._scene.plan.pools, self._run
        if outage := next((own.stop for own in pools.values() if own.stop and own.stop.code == "outage"), None):
            raise Stopped(*outage, rests=False)
        for name in sorted({host.pool or "" for host in hosts}):
            own, going = pools[name], [host for host in hosts if host.pool == name]
            verdicts = (verdict for verdicts in own.groups.values() for verdict, _ in verdicts if verdict.pool == name)
            if any(verdict.name == "needs_node" for verdict in verdicts):
                why = Stay("pending_pods", f"pending pods need more nodes of {name}")
            else:
                surplus = (
                    len(own.pool.hosts)
                    - own.pool.states["removed"]
                    + run.buy.get(name, 0) * (name not in run.sizes)
                    - own.floor
                )
                why, going = at_floor(own.pool, own.floor), going[max(0, surplus) :]
            for host in going:
                self._give_back(host.name, why)

    def _awaits_replacements(self) -> bool:
        pools, run = self._scene.plan.pools, self._run
        is_waiting = False
        for name, count in run.buy.items():
            own = pools.get(name)
            is_granted = own is not None and (
                name in run.sizes or (own.grow_code == "replacement" and own.new == count)
            )
            if own is None or not is_granted or (own.stop and not run.evicted):
                cause = own.stop.reason if own and own.stop else "a limit or other pods stand in the way"
                raise Stopped("no_replacement", f"{name} gives no replacement: {cause}")
            is_waiting |= bool(own.new or own.asked or own.pool.states["upcoming"]) and not run.evicted
            run.sizes.setdefault(name, own.size)
            if found := self._scene.state.found:
                found.acted.buy.pop(name, None)  # They are paid for now, and no longer count against the saving.
        if is_waiting and self._clock.passed(run.since, self._scene.policy.provision_timeout + STUCK_AFTER):
            raise Stopped("no_replacement", "the replacements have not come")
        if is_waiting:
            run.progress_at = self._clock.now
        return is_waiting

    def _still_draining(self) -> list[Host]:
        run, hosts = self._run, []
        for name, since in list(run.draining.items()):
            host, load = self._scene.inventory.host(name), self._tables.loads.get(name)
            if host is None or load is None or not load.busy:
                del run.draining[name]
            elif self._clock.passed(since, STUCK_AFTER):
                pins = self._scene.pins_on(host)
                cause = (
                    pins[0].reason if pins else "its evictions are refused" if run.go[name] else "a pod does not end"
                )
                self._give_back(name, Stay("stuck", f"no pod has left it for {format_duration(STUCK_AFTER)}: {cause}"))
            elif not self._give_back_if_pinned(host):
                hosts.append(host)
        return hosts

    def _follow_moves(self) -> None:
        self._run.moves = [move for move in self._run.moves if not self._is_over(move)]

    def _is_over(self, move: Move) -> bool:
        run, tables, clock = self._run, self._tables, self._clock
        uid, _, _, state = tables.pods.get(move.pod) or ("", None, "", "")
        if uid == move.uid and not state:
            return clock.passed(move.at, _UNANSWERED_AFTER)
        if uid != move.uid and move.gone_at is None:
            move.gone_at = clock.now
        shapes = tables.shape_index.having(OWNER, move.owner)
        unbound = [pods[0] for (shape, *_), pods in tables.cohorts.items() if shape in shapes]
        if refused := min((pod.key for pod in unbound if pod.message is not None), default=None):
            raise Stopped("pod_refused", f"the scheduler has refused {refused}, whose workload had a pod evicted")
        has_recovered = sum(shape.pods - shape.ended for shape in shapes) >= move.replicas
        is_overdue = move.gone_at is not None and clock.passed(move.gone_at, _NO_REPLACEMENT_AFTER)
        if move.owner and (unbound or not (has_recovered or is_overdue)):
            return clock.passed(move.at, STUCK_AFTER)
        run.evicted, run.progress_at, run.refusals = run.evicted + 1, clock.now, 0
        run.evictions_left[move.node] -= 1
        if move.node in run.draining:
            run.draining[move.node] = clock.now
        return True

    def _evictions(self, chosen: list[tuple[Pod, int]]) -> list[Eviction]:
        hosts, evictions = self._scene.inventory.hosts, list[Eviction]()
        wanted: dict[tuple[Shape, str], list[str]] = {}
        for pod, _ in chosen:
            wanted[pod.tenant.shape, hosts[pod.row].name] = []
        nodes = {node for _, node in wanted}
        for key, (_, shape, node, state) in self._tables.pods.items() if chosen else ():
            if node in nodes and not state and (shape, node) in wanted:
                wanted[shape, node].append(key)
        self._scene.budget.spent += len(self._tables.pods) // 15 if chosen else 0
        for pod, target in chosen:
            shape, node = pod.tenant.shape, hosts[pod.row].name
            wanted[shape, node].remove(key := min(wanted[shape, node]))
            uid, owner = self._tables.pods[key][0], shape.owner["uid"] if shape.owner and is_replaced(shape) else ""
            self._run.moves.append(
                Move(key, uid, node, hosts[target].name, owner, self._scene.pins.replicas(shape)[0], self._clock.now)
            )
            evictions.append({"pod": key, "uid": uid, "node": node, "room_on": hosts[target].name})
        if chosen:
            self._clock.passed(self._clock.now, _UNANSWERED_AFTER)
        return evictions
