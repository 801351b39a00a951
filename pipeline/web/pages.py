"""What each page shows. The template of the same name lays it out."""

from collections.abc import Iterable
from heapq import nsmallest
from pathlib import Path

from aiohttp import web

from pipeline.audit import past, store
from pipeline.audit.index import COARSE, FINE, FLEET
from pipeline.audit.replay import Replay
from pipeline.explain.nodes import node_rows
from pipeline.explain.report import Subject, explain
from pipeline.explain.savings import savings_document
from pipeline.explain.summary import urgency
from pipeline.model.base import Fault, Json
from pipeline.telemetry import now_ms
from pipeline.web import charts, money
from pipeline.web.attention import Level, concerns_of
from pipeline.web.background import Background
from pipeline.web.costs import totals
from pipeline.web.request import PAGE_ROWS, RANGES, Page, Parameters
from pipeline.web.search import KINDS, Query, search
from pipeline.web.view import FleetView

_MOST_ITEMS = 50_000
_MOST_POOL_CHARTS = 5
_MOST_MARKS = 1000
_LATEST_DECISIONS = 10


def _with_words(rows: list[Json], text: str, fields: Iterable[str]) -> list[Json]:
    words = text.lower().split()
    return (
        [row for row in rows if all(any(word in str(row[field]).lower() for field in fields) for word in words)]
        if words
        else rows
    )


def find_decision(view: FleetView, decision_id: str) -> past.Recorded:
    found = past.find_decision(store.list_files(view.index.directory), decision_id) if view.index else None
    if found is None or found.event["kind"] != "decision":
        raise web.HTTPNotFound(
            text="There is no such decision in the audit files. They may have been archived or deleted."
        )
    return found


class Pages:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self._present, self._replays = Background(), Background(is_final=True)

    def fleet(self, asked: Parameters) -> Json:
        clusters = self._view.clusters()
        concerns = {own["cluster"]: list(concerns_of(own)) for own in clusters}
        for own in clusters:
            own["concerns"] = sum(concern.level < Level.NOTICE for concern in concerns[own["cluster"]])
        clusters.sort(key=lambda own: (not own["trouble"], -own["concerns"], -own["pending_pods"]))
        everything = [concern for own in concerns.values() for concern in own]
        worst = nsmallest(asked.page_number("concerns") * PAGE_ROWS + 1, everything, key=lambda own: own.rank)
        fresh = [own for own in clusters if not own["stale"]]
        changes = [
            (own["cluster"], pool) for own in fresh for pool in own["pools"] if pool["target"] != pool["current"]
        ]
        changes.sort(key=lambda entry: entry[1]["current"] - entry[1]["target"])
        return {
            "all": clusters,
            "concerns": asked.page("concerns", worst),
            "concern_count": len(everything),
            "actions": asked.page("actions", (entry for entry in changes if entry[1]["mode"] == "live")),
            "advice": asked.page("advice", (entry for entry in changes if entry[1]["mode"] != "live")),
            "draining": [own for own in fresh if own["draining"]][:PAGE_ROWS],
            "clusters": asked.page("page", clusters),
            "totals": totals(clusters),
        }

    def search(self, asked: Parameters) -> Json:
        names = asked.text("cluster"), asked.text("namespace"), asked.text("team")
        query = Query(asked.text("q"), asked.choice("kind", KINDS, ""), *names, bool(asked.text("waiting")))
        hits = asked.page("page", search(self._view, query))
        stale = {
            name: own
            for name in {hit.cluster for hit in hits.rows}
            if (own := self._view.cluster(name)) and own["stale"]
        }
        return {"query": query, "kinds": KINDS, "hits": hits, "stale": stale}

    def _timeline(self, cluster: str, span: int) -> charts.Timeline:
        """Fine samples as far back as they reach, and coarse ones before that."""
        now, index = now_ms(), self._view.index
        coarse, fine = (index.samples(cluster, now - span, step) if index else [] for step in (COARSE, FINE))
        return charts.Timeline([own for own in coarse if not fine or own["ts"] + COARSE <= fine[0]["ts"]] + fine, now)

    def _decisions(self, cluster: str, pool: str, span: int, most: int, skip: int = 0) -> list[Json]:
        return self._view.index.decisions(cluster, pool, now_ms() - span, most, skip) if self._view.index else []

    def _charts(self, cluster: Json | None, pool: str, span: int) -> list[Json]:
        """Of the pools that were asked for, or else of those that changed last."""
        name = cluster["cluster"] if cluster else FLEET
        timeline, marks = self._timeline(name, span), self._decisions(name, pool, span, _MOST_MARKS) if cluster else []
        pools = (
            dict.fromkeys([pool] if pool else [own["pool"] for own in (*marks, *cluster["pools"])]) if cluster else {}
        )
        return [timeline.waiting(), *(timeline.pool(own, marks) for own in list(pools)[:_MOST_POOL_CHARTS])]

    def history(self, asked: Parameters) -> Json:
        cluster = asked.cluster(self._view, "cluster") if asked.text("cluster") else None
        pool, span, number = asked.text("pool"), asked.choice("range", RANGES, "24h"), asked.page_number("page")
        rows = self._decisions(asked.text("cluster"), pool, RANGES[span], PAGE_ROWS + 1, (number - 1) * PAGE_ROWS)
        decisions = Page(rows[:PAGE_ROWS], number, len(rows) > PAGE_ROWS, "page")
        return {"c": cluster, "span": span, "charts": self._charts(cluster, pool, RANGES[span]), "decisions": decisions}

    def money(self, asked: Parameters) -> Json:
        cluster = asked.cluster(self._view, "cluster") if asked.text("cluster") else None
        per, span = (
            asked.choice("per", money.PER, "pool" if cluster else "cluster"),
            asked.choice("range", RANGES, "7d"),
        )
        clusters, name = [cluster] if cluster else self._view.clusters(), asked.text("cluster")
        rows, spent = money.breakdown(self._view, clusters, per, name, RANGES[span])
        return {
            "c": cluster,
            "per": per,
            "span": span,
            "totals": totals(clusters),
            "stale": sum(bool(own["stale"]) for own in clusters),
            "rows": asked.page("page", rows),
            "charts": [*filter(None, [spent]), self._timeline(name, RANGES[span]).money()],
        }

    def _inspect(self, name: str, subject: Subject | None = None) -> Json:
        with self._view.open_clusters([name]) as clusters:
            if (cluster := next(clusters, None)) is None or not cluster.link.whole:
                raise Fault("the engine has no whole view of this cluster")
            found = explain(cluster, subject or Subject(), most=_MOST_ITEMS)
            found["items"].sort(key=lambda item: urgency(item["verdict"]))
            if subject or cluster.memory.failure:
                return found | {"nodes": [], "savings": None}
            return found | {"nodes": node_rows(cluster), "savings": savings_document(cluster)}

    def cluster(self, asked: Parameters) -> Json:
        cluster, span = asked.cluster(self._view, "name"), asked.choice("range", RANGES, "6h")
        name, text = cluster["cluster"], asked.text("filter")
        detail = self._present.result(name, lambda: self._inspect(name)) or {}
        items = _with_words(detail.get("items", []), text, ("subject", "pods", "verdict", "pool", "cause"))
        nodes = _with_words(detail.get("nodes", []), text, ("node", "pool", "reason"))
        return {
            "c": cluster,
            "span": span,
            "detail": detail,
            "waiting": asked.page("waiting", items),
            "waiting_count": len(items),
            "nodes": asked.page("nodes", nodes),
            "fullness": charts.fullness(nodes),
            "charts": self._charts(cluster, "", RANGES[span]),
            "decisions": self._decisions(name, "", RANGES["30d"], _LATEST_DECISIONS),
        }

    def subject(self, asked: Parameters) -> Json:
        cluster, subject = asked.cluster(self._view, "cluster"), Subject.parse(asked.text("subject"), None)
        name = cluster["cluster"]
        detail = self._present.result((name, subject), lambda: self._inspect(name, subject)) or {}
        return {
            "c": cluster,
            "subject": asked.text("subject"),
            "detail": detail,
            "waiting": asked.page("page", detail.get("items", [])),
        }

    def decision(self, asked: Parameters) -> Json:
        found = find_decision(self._view, decision_id := asked.text("id"))

        def rebuild() -> Json:
            return past.explain_decision(Replay(Path(), files=found.files), decision_id)

        detail = self._replays.result(decision_id, rebuild) or {}
        return {
            "d": found.event,
            "results": found.results,
            "detail": detail,
            "nodes": asked.page("nodes", detail.get("nodes", [])),
        }
