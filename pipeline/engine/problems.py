"""What a person should know of a cluster that is otherwise served. `status`, `explain` and the metrics show it."""

from typing import NamedTuple

from pipeline.engine.cluster import Cluster
from pipeline.model.base import plural, some
from pipeline.model.times import MINUTE, SECOND, format_duration
from pipeline.model.wire import PRESENCE_EVERY

RIVAL_SHOWS_FOR = 30 * SECOND
_REFUSAL_SHOWS_FOR = 15 * MINUTE
_MISSED_PRESENCE = 2 * PRESENCE_EVERY + MINUTE
_MOST_NAMED = 20


class Problem(NamedTuple):
    code: str
    reason: str


def _missing_actuator(cluster: Cluster) -> str | None:
    memory = cluster.memory
    if silent := sorted(name for name, pool in memory.history.pools.items() if pool.is_unanswered(memory.now)):
        return f"no actuator answers the decisions for {some(silent)}"
    if memory.actuator_seen is not None and memory.now - memory.actuator_seen > _MISSED_PRESENCE:
        is_needed = any(pool.live for pool in cluster.config.pools.values()) or cluster.config.policy.answers_gangs
        return (
            f"no actuator has reported for {format_duration(memory.now - memory.actuator_seen)}" if is_needed else None
        )
    return None


def set_aside(cluster: Cluster) -> dict[str, str]:
    """By subject, the cause."""
    found = dict(cluster.tables.set_aside)
    excluded = cluster.memory.history.excluded
    found |= {name: cause for name, cause in excluded.items() if not name.startswith("shape/")}
    for (shape, *_), pods in cluster.tables.cohorts.items() if excluded else ():
        if cause := excluded.get(f"shape/{shape.id}"):
            found |= {f"pod/{pod.key}": cause for pod in pods}
    return dict(sorted(found.items()))


def _listed(causes: dict[str, str]) -> str:
    named = [f"{name} ({cause})" for name, cause in list(causes.items())[:_MOST_NAMED]]
    return "; ".join(named) + f" and {len(causes) - len(named)} more" * (len(causes) > len(named))


def problems_of(cluster: Cluster) -> list[Problem]:
    memory, link, found = cluster.memory, cluster.link, []
    if memory.failure:
        found.append(Problem("engine_error", f"no decisions are made, because the engine fails: {memory.failure}"))
    if reason := _missing_actuator(cluster):
        found.append(Problem("actuator_missing", reason))
    if link.rival_heard is not None and memory.now - link.rival_heard < RIVAL_SHOWS_FOR:
        found.append(Problem("second_watcher", "a second watcher with another config reports this cluster"))
    if link.trust.refused_at is not None and memory.now - link.trust.refused_at < _REFUSAL_SHOWS_FOR:
        found.append(Problem("records_refused", "records without this cluster's signature, or copies, were refused"))
    if cluster.can_decide and link.down:
        found.append(Problem("kind_unwatched", f"cannot watch {', '.join(link.down)}; decisions that need them wait"))
    if objects := set_aside(cluster):
        found.append(Problem("objects_set_aside", f"{plural(len(objects), 'object')} set aside: {_listed(objects)}"))
    if gangs := {subject: held.reason for subject, held in memory.held_gangs.items()}:
        found.append(Problem("gangs_held", f"{plural(len(gangs), 'gang')} cannot get nodes: {_listed(gangs)}"))
    return found
