"""Where is the money? What each cluster, pool or team costs now, and what it has cost."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.model.base import Json
from pipeline.model.times import DAY, HOUR
from pipeline.sizing.consolidate.worth import HOURS_A_MONTH
from pipeline.telemetry import now_ms
from pipeline.web import charts
from pipeline.web.view import FleetView

PER = ("cluster", "pool", "team")
_NAMELESS = {"cluster": "", "pool": "(no pool)", "team": "(not requested)"}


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

    def add_pool(self, pool: Json) -> None:
        monthly = None if pool["price"] is None else pool["price"] * pool["current"] * HOURS_A_MONTH
        self.add_present(pool["current"], monthly, pool["saving"])


def totals(clusters: list[Json]) -> Line:
    line = Line()
    for cluster in clusters:
        for pool in cluster["pools"]:
            line.add_pool(pool)
    return line


def _teams(view: FleetView, clusters: list[Json]) -> Iterator[Json]:
    for cluster in clusters:
        if contents := view.catalogue.of(cluster["cluster"]):
            yield from map(dict, contents["teams"])


def breakdown(view: FleetView, clusters: list[Json], per: str, scope: str, span: int) -> tuple[list[Line], Json | None]:
    """The dearest first, and a chart of the past. `scope` is a cluster's name, or empty for the fleet."""
    lines: dict[str, Line] = defaultdict(Line)
    for team in _teams(view, clusters) if per == "team" else ():
        lines[team["team"] or _NAMELESS[per]].add_present(team["nodes"], team["monthly"])
    for cluster in clusters if per != "team" else ():
        for pool in cluster["pools"]:
            lines[cluster["cluster"] if per == "cluster" else pool["pool"]].add_pool(pool)
    step = HOUR if span <= DAY else DAY
    rows = view.index.spending(per, scope, now_ms() - span, step) if view.index else []
    for row in rows:
        row["name"] = row["name"] or _NAMELESS[per]
        line = lines[row["name"]]
        line.spent = _plus(line.spent, row["cost"])
        line.node_hours += row["node_hours"]
        line.requested_hours += row["requested_hours"]
    for name, line in lines.items():
        line.name = name
    ranked = sorted(lines.values(), key=lambda own: (-(own.spent or 0), -(own.monthly or 0), -own.nodes, own.name))
    field, what = ("cost", "Spent") if any(line.spent for line in ranked) else ("node_hours", "Node-hours")
    title = f"{what} each {'hour' if step == HOUR else 'day'}, by {per}"
    return ranked, charts.spending(rows, [line.name for line in ranked], field, title, step) if rows else None
