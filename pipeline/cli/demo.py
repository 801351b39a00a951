"""Tells the demo's events as a story."""

import sys
import threading
import time

from pipeline.cli import render
from pipeline.cli.terminal import say, say_wrapped
from pipeline.explain.report import Subject
from pipeline.model.base import Printable
from pipeline.web.view import FleetView


class Narrator:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._said: set[tuple[str, str]] = set()
        self._decided: dict[tuple[str, str], tuple[str, int]] = {}

    def scene(self, cluster: str, text: str) -> None:
        self._line(cluster, f"* {text}")

    def _line(self, cluster: str, text: str) -> None:
        with self._lock:
            say_wrapped(text, f"{time.monotonic() - self._started:5.1f}s  {cluster:<6} ")
            sys.stdout.flush()

    def event(self, event: Printable) -> None:
        """Replicas share their news, and a pool that stays as it is makes none."""
        cluster, kind = event["cluster"], event["kind"]
        if kind == "decision":
            news = event["action"], event["target"]
            if event["action"] != "none" and self._decided.get((cluster, event["pool"])) != news:
                self._line(cluster, render.event_text(event))
            self._decided[cluster, event["pool"]] = news
        elif kind == "diagnosis" and (
            event["verdict"] == "unfixable" or event["ended"] == "bound" or event["code"] == "waiting_for_quota"
        ):
            owner = event["owner"] or event["subject"]
            if (owner, event["ended"] or "") not in self._said:
                self._said.add((owner, event["ended"] or ""))
                self._line(
                    cluster,
                    render.event_text(
                        dict(event) | {"subject": f"pods of {owner}" if event["ended"] == "bound" else owner}
                    ),
                )
        elif kind in ("admission", "drain", "rejected") or (kind == "actuation" and event["pool"]):
            self._line(cluster, render.event_text(event))

    def conclude(self, view: FleetView) -> None:
        documents = [document for document in view.explanations(Subject(), None) if document["items"]]
        say()
        say("Still pending, as fleetscale explain tells it:")
        for document in documents:
            say()
            render.explanation(document | {"subject": None, "age_seconds": -1})
