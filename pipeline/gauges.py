"""Keeps the per-cluster metrics in step with the engine."""

from collections import defaultdict
from collections.abc import Iterable

from prometheus_client import Gauge

from pipeline.diagnose.messages import classify_message
from pipeline.engine.cluster import Step
from pipeline.engine.problems import problems_of
from pipeline.engine.shard import Shard
from pipeline.model.times import SECOND
from pipeline.sizing.consolidate.worth import possible_savings
from pipeline.telemetry import (
    DRAIN_NODES,
    GANGS_HELD,
    LAST_RECORD,
    PENDING,
    PENDING_CLASS,
    POOL_HELD,
    POOL_NODES,
    PROBLEM,
    SAVING,
)

Values = dict[tuple[Gauge, tuple[str, ...]], float]

_PROBLEMS_EVERY = 5 * SECOND


class Gauges:
    """A series goes when its pool, verdict or cluster does, so their number stays bounded."""

    def __init__(self) -> None:
        self._shown: dict[str, Values] = {}
        self._problems: dict[str, tuple[int, set[str]]] = {}  # when they were looked for, and their codes

    def see(self, step: Step, shard: Shard) -> None:
        cluster = step.cluster
        if cluster is None:
            return
        name = cluster.name
        if name not in shard.clusters:
            self.forget([name])
            return
        if name not in self._shown or cluster.can_decide:
            self._shown.setdefault(name, {})
            LAST_RECORD.labels(name).set(cluster.link.ts / SECOND)
        if step.out.events or abs(cluster.link.ts - self._problems.get(name, (0,))[0]) >= _PROBLEMS_EVERY:
            self._show_problems(name, cluster.link.ts, {problem.code for problem in problems_of(cluster)})
        if step.plan is None:
            return
        values: Values = defaultdict(float)
        for verdict, pods in step.plan.verdicts():
            values[PENDING, (name, verdict.name)] += len(pods)
        for (_, _, message, _), cohort in cluster.tables.cohorts.items():
            for reason in classify_message(message or "").classes:
                values[PENDING_CLASS, (name, reason)] += len(cohort)
        for pool, plan in step.plan.pools.items():
            for measure, nodes in (
                ("current", len(plan.pool.hosts)),
                ("wanted", plan.wanted),
                ("target", plan.target),
            ):
                values[POOL_NODES, (name, pool, measure)] = nodes
            for limit in plan.held:
                values[POOL_HELD, (name, pool, limit.code)] = 1
        for held in cluster.memory.held_gangs.values():
            values[GANGS_HELD, (name, held.code)] += 1
        state = cluster.memory.history.consolidation
        for pool, worth in possible_savings(step.plan.simulation.inventory, state).items():
            values[SAVING, (name, pool, "nodes")] = worth.nodes
            values[SAVING, (name, pool, "cpus")] = worth.millicores / 1000
            if worth.hourly is not None:
                values[SAVING, (name, pool, "hourly")] = worth.hourly
        values[DRAIN_NODES, (name, "emptying")] = len(state.run.go) if state.run else 0
        values[DRAIN_NODES, (name, "given_back")] = len(state.resting)
        self._show(name, values)

    def _show_problems(self, name: str, now: int, codes: set[str]) -> None:
        for code in self._problems.get(name, (0, set()))[1] - codes:
            PROBLEM.remove(name, code)
        for code in codes:
            PROBLEM.labels(name, code).set(1)
        self._problems[name] = now, codes

    def _show(self, name: str, values: Values) -> None:
        before, self._shown[name] = self._shown[name], values
        for gauge, labels in before.keys() - values.keys():
            gauge.remove(*labels)
        for (gauge, labels), value in values.items():
            if before.get((gauge, labels)) != value:
                gauge.labels(*labels).set(value)

    def forget(self, names: Iterable[str]) -> None:
        for name in self._shown.keys() & set(names):
            self._show(name, {})
            self._show_problems(name, 0, set())
            del self._shown[name], self._problems[name]
            LAST_RECORD.remove(name)
