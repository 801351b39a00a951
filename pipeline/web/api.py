"""The JSON API, which `status`, `savings` and `explain --server` read."""

from contextlib import suppress

from aiohttp import web

from pipeline.audit.index import FINE, FINE_KEPT
from pipeline.explain.report import Subject
from pipeline.model.base import Json
from pipeline.telemetry import now_ms
from pipeline.web.pages import find_decision
from pipeline.web.request import Parameters
from pipeline.web.view import FleetView

_MOST_DECISIONS = 100


class Api:
    def __init__(self, view: FleetView) -> None:
        self._view = view

    def _only_cluster(self, asked: Parameters) -> str | None:
        return asked.cluster(self._view, "cluster")["cluster"] if asked.text("cluster") else None

    def _decision(self, decision_id: str) -> Json:
        found = find_decision(self._view, decision_id)
        return found.event | {"results": found.results}

    def status(self, asked: Parameters) -> Json:
        return {"clusters": self._view.clusters()}

    def cluster(self, asked: Parameters) -> Json:
        summary, index, now = asked.cluster(self._view, "name"), self._view.index, now_ms()
        name, decisions = summary["cluster"], []
        for row in index.decisions(name, "", 0, _MOST_DECISIONS) if index else ():
            with suppress(web.HTTPNotFound):  # Its file is gone.
                decisions.append(self._decision(row["id"]))
        return summary | {
            "now": now,
            "samples": index.samples(name, now - FINE_KEPT, FINE) if index else [],
            "explanation": next(iter(self._view.explanations(Subject(), name)), None),
            "savings": next(iter(self._view.savings(name)), None) if summary["saving"] else None,
            "decisions": decisions,
        }

    def decision(self, asked: Parameters) -> Json:
        return self._decision(asked.text("id"))

    def savings(self, asked: Parameters) -> Json:
        return {"clusters": self._view.savings(self._only_cluster(asked))}

    def explain(self, asked: Parameters) -> Json:
        subject = Subject.parse(asked.text("subject"), asked.text("namespace") or None)
        return {"clusters": self._view.explanations(subject, self._only_cluster(asked))}
