"""Where is my job? Finds clusters, namespaces, teams, workloads and nodes across the fleet."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from pipeline.model.base import Json
from pipeline.model.summary import Contents
from pipeline.web.catalogue import name_stems
from pipeline.web.view import FleetView

KINDS = ("cluster", "team", "namespace", "workload", "node")


class Hit(NamedTuple):
    kind: str
    cluster: str
    name: str
    team: str = ""  # or a node's pool
    running: int = 0
    pending: int = 0
    why: str = ""  # it waits


class Query(NamedTuple):
    text: str = ""
    kind: str = ""
    cluster: str = ""
    namespace: str = ""
    team: str = ""
    only_waiting: bool = False

    def lets_through(self, hit: Hit) -> bool:
        namespace = hit.name.split("/")[1] if hit.kind == "workload" else None
        return (
            self.kind in ("", hit.kind)
            and self.namespace in ("", namespace)
            and (not self.team or (hit.kind == "workload" and hit.team == self.team))
            and bool(not self.only_waiting or hit.pending or hit.why)
        )


def _totals(kind: str, cluster: str, workloads: list[Hit]) -> Iterator[Hit]:
    running: Counter[str] = Counter()
    pending: Counter[str] = Counter()
    for hit in workloads:
        name = hit.team if kind == "team" else hit.name.split("/")[1]
        running[name] += hit.running
        pending[name] += hit.pending
    return (Hit(kind, cluster, name, "", count, pending[name]) for name, count in sorted(running.items()) if name)


def _everything_in(summary: Json, contents: Contents | None) -> Iterator[Hit]:
    """The summary is newer than the contents, so it has the last word on what waits."""
    cluster = summary["cluster"]
    rows = {
        row["subject"]: Hit("workload", cluster, row["subject"], row["team"], row["running"], row["pending"])
        for row in (contents["workloads"] if contents else ())
    }
    pods: Counter[str] = Counter()
    for waiter in summary["waiting"]:
        subject = waiter["subject"]
        pods[subject] += waiter["pods"]
        known = rows.get(subject) or Hit("workload", cluster, subject)
        rows[subject] = known._replace(pending=pods[subject], why=known.why or waiter["reason"])
    workloads = sorted(rows.values(), key=lambda hit: not (hit.pending or hit.why))
    yield from workloads
    yield from _totals("namespace", cluster, workloads)
    yield from _totals("team", cluster, [hit for hit in workloads if hit.team != hit.name.split("/")[1]])
    yield from (Hit("node", cluster, row["node"], row["pool"] or "") for row in (contents["nodes"] if contents else ()))


def _matches(view: FleetView, clusters: list[Json], query: Query) -> Iterator[Hit]:
    words = query.text.lower().split()
    for own in clusters:
        hit = Hit("cluster", own["cluster"], own["cluster"], "", own["pods"] - own["pending_pods"], own["pending_pods"])
        if all(word in hit.name.lower() for word in words) and query.lets_through(hit):
            yield hit
    for own in clusters if query.kind != "cluster" else ():
        name = own["cluster"]
        # A word may name the cluster, as long as another names something in it.
        rest = [word for word in words if word not in name.lower()] or words
        waiting = " ".join(waiter["subject"] for waiter in own["waiting"]).lower()
        needed = [word for word in (*rest, query.namespace.lower(), query.team.lower()) if word not in waiting]
        if (own["pending"] or not query.only_waiting) and view.catalogue.may_hold(name, needed):
            for hit in _everything_in(own, view.catalogue.of(name)):
                text = f"{hit.name} {hit.team}".lower()
                if all(word in text for word in rest) and query.lets_through(hit):
                    yield hit


def _owners(view: FleetView, clusters: list[Json], query: Query, ending: str) -> Iterator[Hit]:
    likely = [own for own in clusters if own["waiting"] or view.catalogue.may_hold(own["cluster"], [f"{ending}\n"])]
    return (hit for hit in _matches(view, likely, query._replace(text=ending)) if hit.name.lower().endswith(ending))


def search(view: FleetView, query: Query) -> Iterator[Hit]:
    """Lazily, so that a page costs only its own hits. A pod's name finds its owner."""
    clusters = [own for own in view.clusters() if query.cluster in ("", own["cluster"])]
    text = query.text.removeprefix("pod/")
    hits = _matches(view, clusters, query._replace(text=text))
    for stem in name_stems(text.lower())[1:]:
        if first := next(hits, None):
            return chain([first], hits)
        hits = _owners(view, clusters, query, f"/{stem}")
    return hits
