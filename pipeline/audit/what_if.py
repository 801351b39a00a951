"""Sets the recorded config's decisions beside those that another config would have given."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipeline.audit.replay import Replay
from pipeline.engine.cluster import Step
from pipeline.inputs.config_file import Config
from pipeline.model.base import Json
from pipeline.model.events import Decision
from pipeline.model.times import HOUR, format_time

LIMIT = "The recorded cluster does not react to the other decisions: nodes came and went as they really did."

_SHOWN = ("action", "current", "target", "code", "reason")


@dataclass
class _Side:
    """One config's target for a pool, summed over time."""

    target: int = 0
    price: float | None = None
    node_hours: float = 0
    cost: float | None = None

    def pass_time(self, hours: float) -> None:
        self.node_hours += self.target * hours
        if self.price is not None:
            self.cost = (self.cost or 0) + self.target * hours * self.price

    def figures(self) -> Json:
        return {"node_hours": round(self.node_hours, 4), "cost": None if self.cost is None else round(self.cost, 2)}


class Totals:
    """What each config's targets come to, over the time in which the cluster was seen."""

    def __init__(self) -> None:
        self._pools: dict[str, dict[str, tuple[_Side, _Side]]] = {}  # by cluster and pool
        self._clocks: dict[str, int] = {}

    def see(self, steps: tuple[Step, Step], counts: bool) -> None:
        if (cluster := steps[0].cluster) is None:
            return
        pools, now = self._pools.setdefault(cluster.name, {}), cluster.memory.now
        hours, self._clocks[cluster.name] = max(0, now - self._clocks.get(cluster.name, now)) / HOUR, now
        for index, step in enumerate(steps):
            for sides in pools.values():
                sides[index].pass_time(hours * counts)
                if step.plan:
                    sides[index].target = 0  # unless it still has the pool
            for name, plan in step.plan.pools.items() if step.plan else ():
                side = pools.setdefault(name, (_Side(), _Side()))[index]
                side.target, side.price = plan.target, plan.pool.rules.price

    def rows(self) -> list[Json]:
        return [
            {"cluster": cluster, "pool": pool, "recorded": recorded.figures(), "other": other.figures()}
            for cluster, pools in sorted(self._pools.items())
            for pool, (recorded, other) in sorted(pools.items())
        ]


def _note(step: Step, latest: dict[tuple[str, str], Decision]) -> set[tuple[str, str]]:
    decisions = {(e["cluster"], e["pool"]): e for e in step.out.events if e["kind"] == "decision"}
    latest |= decisions
    return set(decisions)


def differences(recorded: Replay, config: Config, totals: Totals) -> Iterator[Json]:
    """One row each time that the two come to differ in a pool's action or target, or differ anew."""

    def edit(record: Json) -> Json:
        if "config" not in record:
            return record
        other = config.cluster(record["cluster"]).logged()
        # Whether a pool was live or paused is a fact of the log: its results are in there.
        for name, pool in record["config"]["pools"].items():
            if name in other["pools"]:
                other["pools"][name] |= {"live": pool["live"], "paused": pool["paused"]}
        for name in other["pools"].keys() - record["config"]["pools"].keys():
            other["pools"][name]["live"] = False
        return record | {"config": other}

    other = replace(recorded, edit=edit, progress=lambda done, total: None)
    other.extents = recorded.extents
    was: dict[tuple[str, str], Decision] = {}
    would_be: dict[tuple[str, str], Decision] = {}
    shown: dict[tuple[str, str], object] = {}
    for (_, _, step), (_, _, other_step) in zip(recorded.steps(), other.steps(), strict=True):
        totals.see((step, other_step), recorded.window.holds(step.out.cluster, step.out.ts))
        for key in sorted(_note(step, was) | _note(other_step, would_be)):
            sides = was.get(key), would_be.get(key)
            outcome = [side and (side["target"], side["action"].replace("hold", "none")) for side in sides]
            if outcome[0] != outcome[1] and shown.get(key) != outcome and recorded.window.holds(key[0], step.out.ts):
                recorded_side, other_side = (side and {name: side.get(name) for name in _SHOWN} for side in sides)
                yield {
                    "ts": format_time(step.out.ts),
                    "cluster": key[0],
                    "pool": key[1],
                    "decision": sides[0] and sides[0]["id"],
                    "recorded": recorded_side,
                    "other": other_side,
                }
            shown[key] = outcome
