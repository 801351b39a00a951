"""Judges a dry run by what really happened to each pool."""

from collections import Counter
from dataclasses import dataclass, field

from pipeline.audit.replay import Replay
from pipeline.engine.cluster import Step
from pipeline.model.base import Json
from pipeline.model.events import Diagnosis
from pipeline.model.times import HOUR, SECOND
from pipeline.sizing import PoolPlan
from pipeline.sizing.consolidate.worth import possible_savings


@dataclass
class _Pool:
    start: int
    nodes: set[str]
    seen_at: int
    idle: int = 0
    unasked: int = 0  # of its present nodes
    asks: list[int] = field(default_factory=list)  # when each node that is still wanted was first asked for
    totals: Counter[str] = field(default_factory=Counter)
    leads: Counter[int] = field(default_factory=Counter)  # tenths of a second from our ask to the node
    peak_target: int = 0
    peak_nodes: int = 0
    idle_cost: float | None = None
    saving: int = 0  # nodes that consolidation could do without; fewer than none where it would buy replacements
    saved_cost: float | None = None

    def see(self, plan: PoolPlan, saving: int, now: int) -> None:
        nodes = {host.name for host in plan.pool.hosts}
        self.accrue(now, plan.pool.rules.price)
        for _ in nodes - self.nodes:
            self.totals["came"] += 1
            if self.asks:
                self.leads[(now - self.asks.pop(0)) // 100] += 1
            else:
                self.totals["came_unasked"] += 1
                self.unasked += 1
        self.totals["left"] += len(self.nodes - nodes)
        self.unasked = max(0, self.unasked - len(self.nodes - nodes))
        wanted = max(0, plan.target - len(nodes))
        self.totals["asked"] += max(0, wanted - len(self.asks))
        self.totals["never_came"] += max(0, len(self.asks) - wanted)
        self.asks = (self.asks + [now] * wanted)[:wanted]
        self.nodes, self.idle, self.saving = nodes, len(plan.idle), saving
        self.peak_target, self.peak_nodes = self._our_peak(plan), max(self.peak_nodes, len(nodes))

    def _our_peak(self, plan: PoolPlan) -> int:
        """A target counts the nodes that are there, whoever bought them. Those that came unasked are not ours."""
        return max(self.peak_target, plan.target - self.unasked)

    def accrue(self, now: int, price: float | None) -> None:
        elapsed = max(0, now - self.seen_at)
        idle_ms, saved_ms = self.idle * elapsed, self.saving * elapsed
        self.totals.update(idle_ms=idle_ms, saved_ms=saved_ms)
        self.seen_at = now
        if price is not None:
            self.idle_cost = (self.idle_cost or 0) + price * idle_ms / HOUR
            self.saved_cost = (self.saved_cost or 0) + price * saved_ms / HOUR

    def row(self) -> Json:
        leads = sorted(self.leads.elements())
        return {
            "start": self.start,
            "peak_target": self.peak_target,
            "peak_nodes": self.peak_nodes,
            "end": len(self.nodes),
            **{name: self.totals[name] for name in ("asked", "came", "came_unasked", "left")},
            "never_came": self.totals["never_came"] + len(self.asks),
            "median_lead_seconds": leads[len(leads) // 2] / 10 if leads else None,
            "idle_node_hours": round(self.totals["idle_ms"] / HOUR, 4),
            "idle_cost": None if self.idle_cost is None else round(self.idle_cost, 2),
            "saved_node_hours": round(self.totals["saved_ms"] / HOUR, 4),
            "saved_cost": None if self.saved_cost is None else round(self.saved_cost, 2),
        }


class _Comparison:
    def __init__(self) -> None:
        self.pools: dict[tuple[str, str], _Pool] = {}
        self._unfixable: dict[tuple[str, str], Diagnosis] = {}
        self._began: dict[str, int] = {}
        self.wrong: list[Json] = []

    def see(self, step: Step) -> None:
        name = step.out.cluster
        if step.cluster and not step.plan:
            for pool, rules in ((p, step.cluster.config.pools.get(p)) for p in step.cluster.memory.issued):
                if own := self.pools.get((name, pool)):
                    own.accrue(step.cluster.memory.now, rules.price if rules else None)
        elif step.cluster and step.plan:
            now, past = step.cluster.memory.now, step.cluster.memory.history.nodes
            began = self._began.setdefault(name, now)
            savings = possible_savings(step.plan.simulation.inventory, step.cluster.memory.history.consolidation)
            for pool, plan in step.plan.pools.items():
                own = self.pools.setdefault((name, pool), _Pool(0, set(), now))
                # A recording lists the nodes that were there before it in its first moments.
                before = {
                    host.name for host in plan.pool.hosts if past[host.name].born <= began + 2 * SECOND
                } - own.nodes
                before = set() if own.asks else before
                own.start, own.nodes = own.start + len(before), own.nodes | before
                own.see(plan, savings[pool].nodes if pool in savings else 0, now)
        for event in step.out.events:
            if event["kind"] == "diagnosis" and event["source"] == "scheduler":
                key = (name, event["subject"])
                if event["verdict"] == "unfixable":
                    self._unfixable.setdefault(key, event)
                elif not event["pending"] and (called := self._unfixable.pop(key, None)) and event["ended"] == "bound":
                    self.wrong.append(
                        {
                            "cluster": name,
                            "pod": event["subject"].removeprefix("pod/"),
                            "called_at": called["ts"],
                            "bound_at": event["ts"],
                            "reason": called["reason"],
                        }
                    )


def compare(replay: Replay) -> Json:
    found = _Comparison()
    for _, _, step in replay.steps():
        if replay.window.holds(step.out.cluster, step.out.ts):
            found.see(step)
    return {
        "pools": [
            {"cluster": cluster, "pool": name, **pool.row()} for (cluster, name), pool in sorted(found.pools.items())
        ],
        "unfixable_but_bound": found.wrong,
        "notes": list(replay.notes),
    }
