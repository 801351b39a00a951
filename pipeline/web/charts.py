"""Coordinates for step charts, which the templates draw as SVG."""

from typing import NamedTuple

from pipeline.model.base import Json
from pipeline.model.times import SECOND, format_time

WIDTH, HEIGHT = 300, 80


class Chart(NamedTuple):
    title: str
    lines: dict[str, str]  # name -> SVG path
    latest: dict[str, int]
    top: int
    start: str
    end: str


def _chart(title: str, series: dict[str, list[tuple[int, int]]], start: int, end: int) -> Chart:
    top = max(1, *(value for points in series.values() for _, value in points))

    def path(points: list[tuple[int, int]]) -> str:
        steps = [(WIDTH * (ts - start) / max(end - start, 1), HEIGHT * (1 - value / top)) for ts, value in points]
        return (
            f"M{steps[0][0]:.1f} {steps[0][1]:.1f}" + "".join(f"H{x:.1f}V{y:.1f}" for x, y in steps[1:]) + f"H{WIDTH}"
        )

    clock = [format_time(ts // SECOND * SECOND)[11:19] for ts in (start, end)]
    return Chart(
        title,
        {name: path(points) for name, points in series.items()},
        {name: points[-1][1] for name, points in series.items()},
        top,
        *clock,
    )


def cluster_charts(detail: Json) -> list[Chart]:
    samples = detail["samples"]
    if not samples:
        return []
    span = samples[0]["ts"], detail["now"]
    charts = [_chart("Pending pods", {"pending": [(s["ts"], s["pending"]) for s in samples]}, *span)]
    for pool in samples[-1]["pools"]:
        series = {
            name: [(s["ts"], s["pools"][pool][side]) for s in samples if pool in s["pools"]]
            for side, name in enumerate(("nodes", "target"))
        }
        charts.append(_chart(pool, series, *span))
    return charts
