"""Rebuilds, from the log, what stood behind a past decision or moment."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import orjson

from pipeline.audit import store
from pipeline.audit.replay import Replay, Window
from pipeline.engine.cluster import Cluster
from pipeline.explain.evidence import evidence
from pipeline.model.base import InputError, Json, some


class Recorded(NamedTuple):
    event: Json
    results: list[Json]
    files: list[Path]  # that which holds it, and its neighbours


def find_decision(files: list[Path], decision_id: str) -> Recorded | None:
    """By each file's index of ids, the newest first."""
    for position in reversed(range(len(files))):
        if found := store.events_between(files[position], decision_id, decision_id):
            # A result's id is its decision's, a slash and more.
            later = files[max(0, position - 1) : position + 3]
            results = [
                own for file in later for own in store.events_between(file, f"{decision_id}/", f"{decision_id}0")
            ]
            return Recorded(
                orjson.loads(found[0]), list(map(orjson.loads, results)), files[max(0, position - 1) : position + 2]
            )
    return None


def explain_decision(replay: Replay, decision_id: str) -> Json:
    recorded = find_decision(list(replay.extents), decision_id)
    replay = replace(replay, window=Window(decision_id.rsplit("/", 4)[0]), files=recorded.files if recorded else None)
    for _, _, step in replay.steps():
        for event in step.out.events:
            if event["id"] == decision_id and event["kind"] == "decision" and step.plan and step.cluster:
                results = recorded.results if recorded else []
                return {"decision": event, **evidence(step.cluster, step.plan, event["pool"]), "results": results}
    if releases := sorted(filter(None, replay.other_engines.values())) if recorded else []:
        raise InputError(f"{decision_id} was made by another engine version; fleetscale {some(releases)} rebuilds it")
    if recorded:
        raise InputError(f"{decision_id} is recorded, but the input that it came from is not")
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
