"""Sums of nodes and money, of which some may have no price."""

from dataclasses import dataclass

from pipeline.model.base import Json
from pipeline.sizing.consolidate.worth import HOURS_A_MONTH


def _plus(known: float | None, more: float | None) -> float | None:
    return known if more is None else (known or 0) + more


@dataclass
class Line:
    """Money is None where no price is known."""

    name: str = ""
    nodes: float = 0
    monthly: float | None = None
    nodes_to_save: int = 0
    monthly_saving: float | None = None
    has_unpriced: bool = False
    spent: float | None = None
    node_hours: float = 0
    requested_hours: float = 0

    def add_present(self, nodes: float, monthly: float | None, saving: Json | None = None) -> None:
        self.nodes, self.monthly = self.nodes + nodes, _plus(self.monthly, monthly)
        self.has_unpriced |= bool(nodes) and monthly is None
        if saving:
            self.nodes_to_save += saving["nodes"]
            self.monthly_saving = _plus(self.monthly_saving, saving["monthly"])

    def add_past(self, row: Json) -> None:
        self.spent = _plus(self.spent, row["cost"])
        self.node_hours += row["node_hours"]
        self.requested_hours += row["requested_hours"]

    def add_pool(self, pool: Json) -> None:
        monthly = None if pool["price"] is None else pool["price"] * pool["current"] * HOURS_A_MONTH
        self.add_present(pool["current"], monthly, pool["saving"])


def totals(clusters: list[Json]) -> Line:
    line = Line()
    for cluster in clusters:
        for pool in cluster["pools"]:
            line.add_pool(pool)
    return line
