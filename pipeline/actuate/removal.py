"""Removes nodes safely. Each step is recorded on the node, so that a crash at any point can be finished or undone.

tainted -> (wait, look at its pods) -> committed -> (provider removes it) -> done
"""

import secrets
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

import orjson

from pipeline.actuate.provider import Provider, Refused
from pipeline.actuate.scale import retry_conflicts
from pipeline.model.base import MALFORMED, Fault, Json
from pipeline.model.config import LoggedConfig
from pipeline.model.names import REMOVAL
from pipeline.model.objects import Shape
from pipeline.model.slim import Slimmer
from pipeline.model.slim_objects import condition_of
from pipeline.model.slim_shape import is_protected, slim_shape, time_of
from pipeline.model.tables import Tables
from pipeline.model.times import MINUTE, SECOND
from pipeline.sizing.cluster.pools import pool_of
from pipeline.sizing.shrink.anchors import Anchors
from pipeline.telemetry import now_ms
from pipeline.watch.api import Api
from pipeline.watch.kinds import CORE_PATHS

# Long enough for every scheduler to have seen the taint, and for bindings under way to have landed.
TAINT_WAIT = 5 * SECOND
ABANDONED_AFTER = MINUTE
GIVE_UP_AFTER = 30 * MINUTE
UNWANTED = "it is no longer to be removed"


class Intent(NamedTuple):
    pool: str
    decision: str
    key: str
    phase: str
    at: int


def intent_of(node: Json) -> Intent | None:
    try:
        found = orjson.loads(node["metadata"]["annotations"][REMOVAL])
        return Intent(*(found[field] for field in Intent._fields))
    except MALFORMED:
        return None


class Nodes:
    """The cluster's side of a removal."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def get(self, name: str) -> Json | None:
        return self._api.find(f"/api/v1/nodes/{quote(name, safe='')}")

    def under_removal(self) -> list[Json]:
        return self._api.items("/api/v1/nodes", labelSelector=REMOVAL)

    def move(
        self, node: Json, old: Intent | None, new: Intent | None, allowed: Callable[[Json], bool] = lambda _: True
    ) -> Json | None:
        """Replaces the intent, and the taint with it. Returns None if someone else changed the node first."""

        def attempt() -> Json | None:
            live = self.get(node["metadata"]["name"])
            if (
                live is None
                or live["metadata"]["uid"] != node["metadata"]["uid"]
                or intent_of(live) != old
                or not allowed(live)
            ):
                return None
            taints = [taint for taint in (live.get("spec") or {}).get("taints") or () if taint["key"] != REMOVAL]
            metadata = {
                "resourceVersion": live["metadata"]["resourceVersion"],
                "labels": {REMOVAL: new and "true"},
                "annotations": {REMOVAL: new and orjson.dumps({"schema": 1, **new._asdict()}).decode()},
            }
            spec = {"taints": taints + [{"key": REMOVAL, "effect": "NoSchedule"}] * bool(new)}
            return self._api.find(f"/api/v1/nodes/{live['metadata']['name']}", {"metadata": metadata, "spec": spec})

        return retry_conflicts(attempt)

    def why_needed(self, node: Json, cutoff: int) -> str | None:
        """Asks the live API, not the log."""
        is_dead = condition_of(node, "Ready").get("status") != "True"
        for pod in self._api.items("/api/v1/pods", fieldSelector=f"spec.nodeName={node['metadata']['name']}"):
            metadata, status = pod["metadata"], pod.get("status") or {}
            if status.get("phase") not in ("Succeeded", "Failed"):
                shape = Shape(slim_shape(metadata, pod["spec"], status))
                deadline = time_of(metadata, "deletionTimestamp")
                # Without a kubelet, a pod stays Terminating long after its grace period.
                is_stuck = is_dead and 0 < deadline < now_ms()
                if not is_stuck and (shape.protected or deadline or shape.keeps_node_busy(cutoff)):
                    return f"pod {metadata['namespace']}/{metadata['name']} is on it"
        return None

    def tables(self, cutoff: int) -> Tables:
        """All that can tie something to a node which runs no pod."""
        tables, slimmer = Tables(cutoff), Slimmer(is_live=True)
        for kind in ("Node", "PersistentVolume", "PersistentVolumeClaim", "Pod"):
            params = {"fieldSelector": "spec.nodeName="} if kind == "Pod" else {}
            for page in self._api.pages(CORE_PATHS[kind], **params):
                tables.apply(change for item in page["items"] or () for change in slimmer.put(kind, item))
        return tables


class Removal:
    def __init__(self, nodes: Nodes, provider: Provider, pool: str, config: LoggedConfig, least: int) -> None:
        self._nodes, self._provider, self._pool, self._config, self._least = (nodes, provider, pool, config, least)
        self.removed: list[str] = []
        self.removed_before: list[str] = []  # under an earlier decision
        self.kept: dict[str, str] = {}
        self.size: int | None = None

    @cached_property
    def _live(self) -> tuple[Tables, Anchors]:
        """Read once the nodes are tainted, since no claim can choose one of them after that."""
        tables = self._nodes.tables(self._config.policy.expendable_cutoff)
        anchors = Anchors(tables)
        tainted = (name for name, node in tables.nodes.items() if any(taint.key == REMOVAL for taint in node.taints))
        anchors.leaving.update(tainted)
        return tables, anchors

    def _why_needed(self, node: Json) -> str | None:
        name, keep_volumes = node["metadata"]["name"], self._config.pools[self._pool].local_volumes == "keep"
        tables, anchors = self._live
        if name in tables.nodes and (stay := anchors.why_it_stays(tables.nodes[name], keep_volumes)):
            anchors.leaving.discard(name)
            return stay.reason
        return self._nodes.why_needed(node, self._config.policy.expendable_cutoff)

    def _is_ours_to_take(self, node: Json) -> bool:
        spec, metadata = node.get("spec") or {}, node["metadata"]
        return (
            pool_of(metadata.get("labels") or {}, self._config) == self._pool
            and not spec.get("unschedulable")
            and not is_protected(metadata)
        )

    def run(self, names: list[str], most: int, decision: str, still_wanted: Callable[[float], set[str]]) -> None:
        """`still_wanted` waits for so many seconds, and gives the nodes that the newest decision still names."""
        tainted: list[tuple[Json, Intent]] = []
        try:
            for name in names:
                intent = Intent(self._pool, decision, secrets.token_hex(8), "tainted", now_ms())
                node = self._nodes.get(name)
                if node and (earlier := intent_of(node)) and earlier.phase == "done":
                    self.removed_before.append(name)
                if node is None or intent_of(node) or len(tainted) >= most:
                    continue
                if node := self._nodes.move(node, None, intent, self._is_ours_to_take):
                    tainted.append((node, intent))
                else:
                    self.kept[name] = "it is cordoned, protected or in another pool"
            wanted = still_wanted(TAINT_WAIT / SECOND) if tainted else set()
            while tainted:
                node, intent = tainted[0]
                name = node["metadata"]["name"]
                if name in wanted & still_wanted(0):
                    self._commit(node, intent)
                else:
                    self.kept[name] = UNWANTED
                    self._nodes.move(node, intent, None)
                tainted.pop(0)
        finally:
            for node, intent in tainted:
                self._nodes.move(node, intent, None)

    def _commit(self, node: Json, intent: Intent) -> None:
        committed = intent._replace(phase="committed")
        if live := self._nodes.move(node, intent, committed, self._is_ours_to_take):
            self._finish(live, committed)
        else:
            self.kept[node["metadata"]["name"]] = "it was cordoned, protected or deleted in the meantime"
            self._nodes.move(node, intent, None)

    def resume(self, node: Json, intent: Intent, wanted: bool) -> None:
        """Goes on with a removal that was committed before a crash or a fault."""
        if self._provider.took_effect(node, intent.key):
            self._finish(node, intent, check_pods=False)
        elif wanted and self._is_ours_to_take(node):
            self._finish(node, intent)
        else:
            self.give_back(node, intent, UNWANTED)

    def give_back(self, node: Json, intent: Intent, why: str) -> None:
        self.kept[node["metadata"]["name"]] = why
        self._provider.cancel_removal(node, intent.key)
        self._nodes.move(node, intent, None)

    def _check(self, node: Json) -> None:
        try:
            problem = self._why_needed(node)
        except (Fault, *MALFORMED) as error:
            problem = f"cannot tell whether it is needed: {error}"
        if problem:
            raise Refused(problem)

    def _finish(self, node: Json, intent: Intent, check_pods: bool = True) -> None:
        """Safe to repeat. A fault leaves the intent in place, since the provider may have acted."""
        name = node["metadata"]["name"]
        try:
            if check_pods:
                self._check(node)
            self.size = self._provider.remove(node, intent.key, self._least)
        except Refused as refusal:
            self.give_back(node, intent, str(refusal))
        else:
            self.removed.append(name)
            self._nodes.move(node, intent, intent._replace(phase="done"))
