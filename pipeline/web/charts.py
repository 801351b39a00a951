"""Charts as Plotly traces. static/charts.js draws them, in the page's colours."""

from collections.abc import Callable
from html import escape
from math import ceil

from pipeline.model.base import Json, clip, plural
from pipeline.web.recorder import SAMPLED_EVERY

_MOST_POINTS = 600
_MOST_BARS = 150
_MOST_SERIES = 7
_MOST_MARKS = 200


def _label(text: str, most: int = 60) -> str:
    """Plotly reads some HTML in its labels."""
    return escape(clip(text, most), quote=False)


class Timeline:
    """Samples of one cluster or of the fleet, up to now."""

    def __init__(self, samples: list[Json], now: int) -> None:
        self._samples, self._now = samples, now

    def _points(self, value_of: Callable[[Json], float | None]) -> list[tuple[int, float | None]]:
        """Where it changes. A silence breaks the line."""
        points: list[tuple[int, float | None]] = []
        for sample, following in zip(self._samples, [*self._samples[1:], {"ts": self._now}], strict=False):
            value, is_last = value_of(sample), following["ts"] == self._now
            if not points or points[-1][1] != value:
                points.append((sample["ts"], value))
            if following["ts"] - sample["ts"] > 2 * SAMPLED_EVERY[sample["step"]]:
                points += [(sample["ts"], value), (sample["ts"] + 1, None)]
            elif is_last:
                points.append((self._now, value))
        return points if len(points) <= _MOST_POINTS else _thinned(points)

    def line(self, name: str, value_of: Callable[[Json], float | None], **style: str) -> Json:
        points = self._points(value_of)
        return {
            "name": _label(name),
            "x": [ts for ts, _ in points],
            "y": [value for _, value in points],
            "mode": "lines",
            "line": {"shape": "hv", **style},
        }

    def chart(self, key: str, title: str, traces: list[Json]) -> Json:
        span = [self._samples[0]["ts"], self._now] if self._samples else None
        return {"key": key, "title": title, "traces": traces, "time": True, "span": span}

    def waiting(self) -> Json:
        lines = [
            self.line("pods pending", lambda own: own["pending"]),
            self.line("jobs queued", lambda own: own["queued"]),
        ]
        return self.chart("waiting", "Waiting work", lines)

    def money(self) -> Json:
        lines = [self.line("cost", lambda own: own["cost"]), self.line("could be saved", lambda own: own["saving"])]
        return self.chart("money", "Cost and possible savings, a month", lines)

    def pool(self, name: str, decisions: list[Json]) -> Json:
        def side(index: int) -> Callable[[Json], float | None]:
            return lambda own: own["pools"][name][index] if name in own["pools"] else None

        own = [decision for decision in decisions if decision["pool"] == name][:_MOST_MARKS]
        marks = {
            "name": "decisions",
            "mode": "markers",
            "x": [decision["ts"] for decision in own],
            "y": [decision["target"] for decision in own],
            "text": [_label(decision["reason"], 50) for decision in own],
            "customdata": [decision["id"] for decision in own],
        }
        lines = [self.line("nodes", side(0)), self.line("target", side(1), dash="dot")]
        return self.chart(f"pool {name}", f"Pool {name}", [*lines, marks] if own else lines)


def _thinned(points: list[tuple[int, float | None]]) -> list[tuple[int, float | None]]:
    """Keeps each stretch's lowest, highest and last point, and its breaks."""
    size, kept = ceil(3 * len(points) / _MOST_POINTS), set()
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept |= {min(stretch, key=lambda own: own[1] or 0), max(stretch, key=lambda own: own[1] or 0), stretch[-1]}
    return sorted(kept | {point for point in points if point[1] is None}, key=lambda own: own[0])


def fullness(nodes: list[Json]) -> Json:
    """`nodes` are sorted, the emptiest first."""
    step = ceil(len(nodes) / _MOST_BARS) or 1
    shown = nodes[::step]
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": list(range(1, len(nodes) + 1, step)),
            "y": [round(100 * node[field]) for node in shown],
            "hovertext": [_label(node["node"]) for node in shown],
        }
        for name, field in (("% of CPU", "cpu"), ("% of memory", "memory"))
    ]
    title = f"What is requested of {plural(len(nodes), 'node')}, the emptiest first" + f" (one in {step})" * (step > 1)
    return {"key": "fullness", "title": title, "traces": traces, "percent": True}


def spending(rows: list[Json], names: list[str], field: str, title: str, step: int) -> Json:
    """`names` are sorted, the largest first. The smaller ones are summed up."""
    series: dict[str, dict[int, float]] = {name: {} for name in names[:_MOST_SERIES]}
    for row in rows:
        values = series[row["name"]] if row["name"] in series else series.setdefault("all others", {})
        values[row["start"]] = values.get(row["start"], 0) + (row[field] or 0)
    traces = [
        {
            "type": "bar",
            "name": _label(name, 30),
            "x": list(values),
            "y": [round(own, 2) for own in values.values()],
            "offset": 0,
            "width": step * 0.9,
        }
        for name, values in series.items()
    ]
    return {"key": "spending", "title": title, "traces": traces, "time": True, "stacked": True}
