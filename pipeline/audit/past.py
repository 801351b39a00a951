"""Rebuilds, from the log, what stood behind a past decision or moment."""

from collections.abc import Iterator

import orjson

from pipeline.audit.replay import Replay
from pipeline.engine.cluster import Cluster
from pipeline.explain.evidence import evidence
from pipeline.model.base import InputError, Json


def explain_decision(replay: Replay, decision_id: str) -> Json:
    for _, _, step in replay.steps():
        for event in step.out.events:
            if event["id"] == decision_id and event["kind"] == "decision" and step.plan and step.cluster:
                found = {"decision": event, **evidence(step.cluster, step.plan, event["pool"])}
                results = (
                    orjson.loads(entry.body)
                    for _, entry in replay.recorded()
                    if (entry.id or "").startswith(f"{decision_id}/")
                )
                return found | {"results": list(results)}
    raise InputError(
        f"{replay.path}: has no decision {decision_id} that can be rebuilt; fleetscale replay lists the ids"
    )


def clusters_at(replay: Replay, at: int) -> Iterator[Cluster]:
    """Each cluster as the engine held it after its last record up to `at`."""
    for _ in replay.steps(skip_after=at):
        pass
    found = {name: cluster for shard in replay.shards.values() for name, cluster in shard.clusters.items()}
    names = sorted(
        name for name, cluster in found.items() if replay.window.cluster in (None, name) and 0 < cluster.link.ts <= at
    )
    if not names:
        raise InputError(f"{replay.path}: holds no cluster's state for that time")
    return (found[name] for name in names)
