"""Says when each cluster's row of the fleet's table is due, and makes it. Both hosts use this."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.engine.cluster import Cluster, Step
from pipeline.engine.shard import Shard
from pipeline.explain.contents import packed_contents
from pipeline.explain.summary import NOTHING_FOUND, findings_of, summary_of, trouble_of
from pipeline.model.summary import Findings, Summary
from pipeline.sizing import Plan
from pipeline.telemetry import now_ms

log = logging.getLogger(__name__)

REPEAT_SECONDS = 5
_LEEWAY_SECONDS = 2  # earlier or later, to fall together with a round
_SOONEST_SECONDS = 0.5
_REST_FOR_WORK = 200  # so that summing up takes a small share of a core, however large the cluster
_CONTENTS_SECONDS_A_POD = 0.02
_LONGEST_CONTENTS_SECONDS = 120


class Row(NamedTuple):
    cluster: str
    summary: Summary | None  # None once the cluster is retired
    contents: bytes | None = None  # None if they are as they were


@dataclass
class _Schedule:
    findings: Findings
    trouble: str | None = None
    soonest: float = 0  # if there is news
    latest: float = 0
    contents_due: float = 0
    contents_hash: int = 0
    has_news: bool = True
    has_had_round: bool = True  # since the findings were made
    has_changed: bool = True  # since the contents were listed

    def is_due(self, now: float, leeway: float) -> bool:
        return now >= (self.soonest if self.has_news else self.latest + leeway)


class Summaries:
    def __init__(self) -> None:
        self._schedules: dict[str, _Schedule] = {}

    def _schedule(self, name: str) -> _Schedule:
        return self._schedules.get(name) or self._schedules.setdefault(name, _Schedule(NOTHING_FOUND))

    def after(self, step: Step, is_behind: bool = False) -> Row | None:
        """A round's plan is only to be had now. Working it out again later would cost as much as the round."""
        if step.is_retirement:
            self._schedules.pop(step.out.cluster, None)
            return Row(step.out.cluster, None)
        if step.cluster is None:
            return None
        schedule = self._schedule(step.cluster.name)
        schedule.has_news |= bool(step.out.events)
        if step.plan or step.out.events:
            schedule.has_had_round = schedule.has_changed = True
        if step.plan and schedule.is_due(time.monotonic(), -_LEEWAY_SECONDS):
            return self._row(step.cluster, schedule, step.plan, is_behind)
        return None

    def overdue(self, shard: Shard, is_behind: bool = False) -> Iterator[Row]:
        """Call about once a second, for the clusters that have had no round lately."""
        now, wall = time.monotonic(), now_ms()
        for name, cluster in shard.clusters.items():
            schedule = self._schedule(name)
            schedule.has_news |= trouble_of(cluster, wall, is_behind) != schedule.trouble
            has_round_soon = cluster.memory.changed and not schedule.trouble
            if schedule.is_due(now - _LEEWAY_SECONDS * has_round_soon, _LEEWAY_SECONDS):
                yield self._row(cluster, schedule, None, is_behind)

    def _row(self, cluster: Cluster, schedule: _Schedule, plan: Plan | None, is_behind: bool) -> Row:
        started, used, contents = time.monotonic(), time.thread_time(), None
        try:
            if schedule.has_had_round and cluster.link.whole and not cluster.memory.failure:
                schedule.findings, schedule.has_had_round = findings_of(cluster, plan or cluster.plan()), False
            rest = _REST_FOR_WORK * (time.thread_time() - used)
            contents = self._contents(cluster, schedule, started)
        except Exception:
            # Showing a cluster must not stop its scaling. The engine reports what it fails on itself.
            log.debug("%s cannot be summed up", cluster.name, exc_info=True)
            rest = REPEAT_SECONDS
        schedule.soonest = started + min(max(_SOONEST_SECONDS, rest), REPEAT_SECONDS)
        schedule.latest, schedule.has_news = started + REPEAT_SECONDS, False
        now = now_ms()
        schedule.trouble = trouble_of(cluster, now, is_behind)
        return Row(cluster.name, summary_of(cluster, schedule.findings, now, schedule.trouble), contents)

    @staticmethod
    def _contents(cluster: Cluster, schedule: _Schedule, now: float) -> bytes | None:
        if not (schedule.has_changed and cluster.link.whole and now >= schedule.contents_due):
            return None
        rest = min(_CONTENTS_SECONDS_A_POD * len(cluster.tables.pods), _LONGEST_CONTENTS_SECONDS)
        schedule.contents_due, schedule.has_changed = now + rest, False
        contents, before = packed_contents(cluster), schedule.contents_hash
        schedule.contents_hash = hash(contents)
        return None if schedule.contents_hash == before else contents
