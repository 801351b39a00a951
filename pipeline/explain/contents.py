"""Lists a cluster's workloads, nodes and teams, so that the whole fleet can be searched."""

from collections.abc import Iterator

import orjson
import zstandard

from pipeline.engine.cluster import Cluster
from pipeline.engine.metering import nodes_by_pool, shares_of
from pipeline.explain.quota_holders import job_of
from pipeline.model import summary
from pipeline.model.objects import Shape
from pipeline.model.summary import Contents, NodeRow, TeamRow, WorkloadRow
from pipeline.model.teams import team_name, team_of
from pipeline.model.wire import MAX_DECODED_BYTES, MAX_RECORD_BYTES
from pipeline.sizing.consolidate.worth import HOURS_A_MONTH


def _pods_by_subject(cluster: Cluster) -> Iterator[tuple[str, Shape, int, int]]:
    """With how many run, and how many wait."""
    tables, has_bare_pods = cluster.tables, False
    for shape in tables.shapes.values():
        if subject := shape.owner_name:
            running = sum(shape.nodes.values()) - sum(shape.leaving.values())
            yield subject, shape, running, shape.pods - shape.ended - running
        else:
            has_bare_pods = True
    for key, (_, shape, node, state) in tables.pods.items() if has_bare_pods else ():
        if not shape.owner:
            yield f"pod/{key}", shape, int(bool(node and not state)), int(not (node or state))


def _workloads(cluster: Cluster) -> list[WorkloadRow]:
    rows: dict[str, WorkloadRow] = {}

    def row_of(subject: str, labels: dict[str, str]) -> WorkloadRow:
        if subject not in rows:
            namespace = subject.split("/")[1]
            team = team_of(namespace, labels, cluster.config.policy.team_labels, cluster.tables)
            rows[subject] = {"subject": subject, "team": team_name(namespace, team), "running": 0, "pending": 0}
        return rows[subject]

    for subject, shape, running, pending in _pods_by_subject(cluster):
        row = row_of(subject, shape.labels)
        row["running"] += running
        row["pending"] += pending
    for key, workload in cluster.tables.objects["Workload"].items():
        row_of(job_of(workload), told.labels if (told := cluster.memory.workloads.get(key)) else {})
    return [row for _, row in sorted(rows.items())]


def _teams(cluster: Cluster, by_pool: dict[str, list[str]]) -> list[TeamRow]:
    rows: dict[str | None, TeamRow] = {}
    for pool, nodes in sorted(by_pool.items()):
        price = cluster.config.pools[pool].price if pool in cluster.config.pools else None
        for (namespace, labels), part, _ in shares_of(nodes, cluster.tables, cluster.config.policy.team_labels):
            team = namespace and team_name(namespace, dict(labels))
            row = rows.setdefault(team, {"team": team, "nodes": 0, "monthly": None})
            row["nodes"] = round(row["nodes"] + part * len(nodes), 3)
            if price is not None:
                row["monthly"] = round((row["monthly"] or 0) + part * len(nodes) * price * HOURS_A_MONTH, 2)
    return list(rows.values())


def packed_contents(cluster: Cluster) -> bytes:
    by_pool = nodes_by_pool(cluster.tables, cluster.memory.history)
    nodes: list[NodeRow] = [
        {"node": name, "pool": pool or None} for pool, names in sorted(by_pool.items()) for name in sorted(names)
    ]
    workloads, teams = _workloads(cluster), _teams(cluster, by_pool)
    most = total = len(nodes) + len(workloads) + len(teams)
    while True:
        contents: Contents = {
            "schema": summary.VERSION,
            "kind": "contents",
            "cluster": cluster.name,
            "workloads": workloads[:most],
            "nodes": nodes[:most],
            "teams": teams[:most],
            "omitted": total - sum(len(rows[:most]) for rows in (workloads, nodes, teams)),
        }
        plain = orjson.dumps(contents)
        if len(plain) <= MAX_DECODED_BYTES and len(packed := zstandard.compress(plain, 1)) <= MAX_RECORD_BYTES:
            return packed
        most = most * 3 // 4
