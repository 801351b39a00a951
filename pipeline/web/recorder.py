"""Keeps the dashboard's index up to date: with the audit files, and with samples of the fleet's table."""

import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from pipeline.audit.index import COARSE, FINE, FLEET, KEPT, Index
from pipeline.model.base import Fault, Json
from pipeline.model.times import HOUR, MINUTE, SECOND
from pipeline.telemetry import Trouble, now_ms
from pipeline.web.costs import totals
from pipeline.web.view import FleetView

log = logging.getLogger(__name__)

# Even if nothing changes, so that a longer hole in a chart means that nothing was known.
SAMPLED_EVERY = {FINE: MINUTE, COARSE: COARSE}
_CLUSTERS_A_SECOND = 200


def sample_of(cluster: Json) -> Json:
    money = totals([cluster])
    return {
        "pending": cluster["pending_pods"],
        "queued": cluster["queued_jobs"],
        "cost": money.monthly and round(money.monthly, 2),
        "saving": money.monthly and round(money.monthly_saving or 0, 2),
        "pools": {pool["pool"]: [pool["current"], pool["target"]] for pool in cluster["pools"]},
    }


def _fleet_sample(samples: list[Json]) -> Json:
    known = {
        name: [own[name] for own in samples if own[name] is not None]
        for name in ("pending", "queued", "cost", "saving")
    }
    return {name: round(sum(values), 2) if values else None for name, values in known.items()} | {"pools": {}}


class Recorder:
    def __init__(self, view: FleetView, index: Index) -> None:
        self._view, self._index = view, index
        self._last: dict[tuple[int, str], tuple[int, Json]] = {}  # by step and cluster: when it was stored, and what

    def _due(self, samples: dict[str, Json], now: int) -> Iterator[tuple[int, str, Json]]:
        for name, present in samples.items():
            for step, every in SAMPLED_EVERY.items():
                at, last = self._last.get((step, name), (0, present))
                sample = present
                if at // step == now // step:
                    sample = present | {"pending": max(present["pending"], last["pending"])}  # A short burst must show.
                if sample != last or at // every != now // every:
                    self._last[step, name] = now, sample
                    yield step, name, sample

    def turn(self, now: int) -> int:
        """Returns how many clusters there are."""
        clusters = self._view.clusters()
        if samples := {own["cluster"]: sample_of(own) for own in clusters if not own["stale"]}:
            samples[FLEET] = _fleet_sample(list(samples.values()))
        self._index.add_samples(self._due(samples, now), now)
        return len(clusters)

    def run(self, stop: threading.Event) -> None:
        trouble, tidied, rest = Trouble(log, "the dashboard's history"), 0, 0.0
        while not stop.wait(rest):
            rest = FINE / SECOND / 2
            try:
                rest = max(rest, self.turn(now_ms()) / _CLUSTERS_A_SECOND)
                while self._index.read_on() and not stop.is_set():
                    pass
                if now_ms() - tidied > HOUR:
                    self._index.forget_the_old(tidied := now_ms())
                trouble.clear()
            except Fault as error:
                trouble.report(error)


def keep_history(view: FleetView, directory: Path, kept: int | None, stop: threading.Event) -> None:
    """`kept` is how long the audit files are, if that is limited."""
    view.index = Index(directory, kept or KEPT)
    Recorder(view, view.index).run(stop)
