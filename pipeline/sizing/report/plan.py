"""What a round of sizing found. Nothing in it changes once the round is over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pipeline.model.objects import WaitingPod
from pipeline.sizing.cluster.history import PutOff, Seats
from pipeline.sizing.demand.groups import Gang, Group, Verdict
from pipeline.sizing.grow.purchases import PurchaseReview
from pipeline.sizing.report.pool_plan import PoolPlan, Verdicts, verdict_runs
from pipeline.sizing.simulate.simulation import Simulation


@dataclass(frozen=True)
class Notes:
    """What the next round needs to know of this one. `History` describes the fields."""

    empty_since: dict[str, int] = field(default_factory=dict)
    stuck_since: dict[str, int] = field(default_factory=dict)
    freeing_since: dict[str, int] = field(default_factory=dict)
    seats: Seats = field(default_factory=dict)
    unseated: list[str] = field(default_factory=list)
    put_off: dict[str, PutOff] = field(default_factory=dict)
    fruitless: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    pools: Mapping[str, PoolPlan]
    groups: Mapping[Group, Verdicts]
    gangs: list[Gang]
    purchases: PurchaseReview
    notes: Notes
    unfinished: bool  # its budget ran out
    work: int
    simulation: Simulation  # for further questions, such as why another pool was passed over

    def verdicts(self) -> Iterator[tuple[Verdict, list[WaitingPod]]]:
        for group, verdicts in self.groups.items():
            if len(verdicts) == 1 and verdicts[0][1] == len(group.pods):
                yield verdicts[0][0], group.pods
            elif group.pods:
                yield from ((verdict, pods) for verdict, _, pods in verdict_runs(group, verdicts))
