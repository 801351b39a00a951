"""Where is the money? What each cluster, pool or team costs now, and what it has cost."""

from collections import defaultdict
from collections.abc import Iterator

from pipeline.model.base import Json
from pipeline.model.times import DAY, HOUR
from pipeline.telemetry import now_ms
from pipeline.web import charts
from pipeline.web.costs import Line
from pipeline.web.view import FleetView

PER = ("cluster", "pool", "team")
_NAMELESS = {"cluster": "", "pool": "(no pool)", "team": "(not requested)"}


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
        lines[row["name"]].add_past(row)
    for name, line in lines.items():
        line.name = name
    ranked = sorted(lines.values(), key=lambda own: (-(own.spent or 0), -(own.monthly or 0), -own.nodes, own.name))
    field, what = ("cost", "Spent") if any(line.spent for line in ranked) else ("node_hours", "Node-hours")
    title = f"{what} each {'hour' if step == HOUR else 'day'}, by {per}"
    return ranked, charts.spending(rows, [line.name for line in ranked], field, title, step) if rows else None
