"""The fleet as the dashboard and its API know it: the table of summaries, and a way to one cluster's whole state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from pipeline.audit.index import Index
from pipeline.engine.cluster import Cluster
from pipeline.explain.report import Subject, explain
from pipeline.explain.savings import savings_document
from pipeline.gauges import show_as_metrics
from pipeline.model.base import Json
from pipeline.model.pauses import Pauses
from pipeline.model.summary import PoolSummary, Summary
from pipeline.model.times import SECOND, format_time, parse_time
from pipeline.summaries import Row
from pipeline.telemetry import now_ms
from pipeline.web.catalogue import Catalogue

AGENTS_SILENT_AFTER = 20 * SECOND

OpenClusters = Callable[[list[str]], AbstractContextManager[Iterator[Cluster]]]


class FleetView:
    """One thread feeds it, and any may read it."""

    def __init__(self, on_kafka: bool = False) -> None:
        self._on_kafka = on_kafka
        self._summaries: dict[str, Summary] = {}
        self.catalogue = Catalogue()
        self.pauses = Pauses()
        self.open_clusters: OpenClusters = lambda names: nullcontext(iter(()))
        self.index: Index | None = None
        show_as_metrics(lambda: list(self._summaries.values()))

    def see(self, row: Row) -> None:
        if row.summary:
            self._summaries[row.cluster] = row.summary
        else:
            self._summaries.pop(row.cluster, None)
        if row.contents or not row.summary:
            self.catalogue.see(row.cluster, row.contents)

    def _pause_of(self, cluster: str, pool: PoolSummary, now: int) -> Json | None:
        switch = self.pauses.deciding(cluster, pool["pool"], now) if pool["mode"] in ("live", "paused") else None
        if not (switch and switch.paused):
            return None
        return {"by": switch.by, "since": format_time(switch.ts), "until": switch.until and format_time(switch.until)}

    def cluster(self, name: str) -> Json | None:
        """Its summary, with what depends on the time of asking."""
        if (summary := self._summaries.get(name)) is None:
            return None
        now, trouble = now_ms(), summary["trouble"]
        if now - parse_time(summary["ts"]) > AGENTS_SILENT_AFTER:
            trouble = "no news from the agents"
        counts = {True: 0, False: 0}
        for cause in summary["pending"]:
            counts[cause["verdict"] == "queued"] += cause["count"]
        return {
            **summary,
            "stale": trouble,
            "trouble": trouble or next((own["code"].replace("_", " ") for own in summary["problems"]), None),
            "age_seconds": max(0, now - parse_time(summary["as_of"])) // SECOND if summary["as_of"] else None,
            "signed": bool(summary["keys"]) if self._on_kafka else None,
            "pending_pods": counts[False],
            "queued_jobs": counts[True],
            "pools": [{**pool, "pause": self._pause_of(name, pool, now)} for pool in summary["pools"]],
        }

    def clusters(self) -> list[Json]:
        return list(filter(None, map(self.cluster, sorted(self._summaries.copy()))))

    def savings(self, only: str | None) -> list[Json]:
        with self.open_clusters([only] if only else sorted(self._summaries.copy())) as clusters:
            found = [savings_document(own) for own in clusters if own.link.whole and not own.memory.failure]
        return sorted(found, key=lambda document: document["cluster"])

    def _explain(self, subject: Subject, names: list[str]) -> list[Json]:
        with self.open_clusters(names) as clusters:
            found = [explain(own, subject) for own in clusters]
        for document in found:
            document["stale"] = (self.cluster(document["cluster"]) or document)["stale"]
        return sorted(found, key=lambda document: document["cluster"])

    def explanations(self, subject: Subject, only: str | None) -> list[Json]:
        """Opening a cluster is costly on Kafka, so the table says which are worth it."""
        if only:
            return self._explain(subject, [only])
        clusters = self.clusters()
        likely = {own["cluster"] for own in clusters if own["pending"] or own["trouble"] or own["queues"]}
        if not subject.name:
            return self._explain(subject, sorted(likely))
        named = self.catalogue.clusters_with(subject.name) | {
            own["cluster"] for own in clusters if any(subject.name in waiter["subject"] for waiter in own["waiting"])
        }
        found = self._explain(subject, sorted(named))
        if any(document["found"] for document in found):
            return found
        return self._explain(subject, [own["cluster"] for own in clusters if own["cluster"] not in named])
