"""Applies one cluster's `drain` events: it marks nodes, and evicts pods through the Eviction API.

It keeps no record of its own. Each order for marks names all of them, so a repeat after a crash mends whatever was
half done. Marks that the engine stops renewing come off by themselves.
"""

import threading
from collections.abc import Callable
from urllib.parse import quote

from pipeline.actuate.provider import Refused
from pipeline.actuate.results import Results
from pipeline.actuate.scale import retry_conflicts
from pipeline.actuate.worker import OrderWorker
from pipeline.model.base import MALFORMED, Json, plural, some
from pipeline.model.config import ClusterConfig, LoggedConfig
from pipeline.model.events import Drain, Eviction, Outcome
from pipeline.model.names import DRAINING
from pipeline.model.objects import Node, Shape
from pipeline.model.slim import Slimmer
from pipeline.model.slim_objects import SLIMMERS
from pipeline.model.slim_shape import slim_shape
from pipeline.model.tables import Tables
from pipeline.model.times import MINUTE, SECOND
from pipeline.model.wire import MARKS_RENEWED_EVERY
from pipeline.sizing.cluster.pools import pool_of
from pipeline.sizing.consolidate.pins import lasting_pin
from pipeline.telemetry import now_ms
from pipeline.watch.api import Api, ApiError

LEASE = 2 * MARKS_RENEWED_EVERY + MINUTE
SWEEP_EVERY = 20 * SECOND
_TAINT = {"key": DRAINING, "effect": "PreferNoSchedule"}


def _node_path(name: str) -> str:
    return f"/api/v1/nodes/{quote(name, safe='')}"


def _has_mark(node: Json) -> bool:
    taints = (node.get("spec") or {}).get("taints") or ()
    return DRAINING in (node["metadata"].get("labels") or {}) or any(taint["key"] == DRAINING for taint in taints)


class DrainWorker(OrderWorker[Drain]):
    def __init__(
        self,
        api: Api,
        results: Results,
        stop: threading.Event,
        config: Callable[[], ClusterConfig],
        is_paused: Callable[[str], bool],
    ) -> None:
        super().__init__(api, results, stop)
        self._config, self._is_paused = config, is_paused
        self._heard_at, self._next_sweep = now_ms(), 0
        self._pools_marked: set[str] = set()
        # An actuator that was never given a pool must not undo another's work, as a dry run beside it would.
        self._pools_given: set[str] = set()

    def _pool_of(self, node: Json) -> str:
        config = self._config()
        self._pools_given.update(name for name, pool in config.pools.items() if pool.actuator)
        return pool_of(node["metadata"].get("labels") or {}, LoggedConfig(pool_label=config.pool_label)) or ""

    def _why_not(self, pool: str) -> str | None:
        """By the actuator's own config, never by the log."""
        config = self._config()
        rules = config.pools.get(pool)
        if rules is None or rules.actuator is None or not rules.consolidates(config.policy):
            return f"the actuator's config does not let {pool or 'a node without a pool'} consolidate"
        return "acting is paused" if self._is_paused(pool) else None

    def apply(self, order: Drain) -> None:
        if order["action"] == "mark":
            self._heard_at = now_ms()
            self._mark_only(order)
        else:
            self._evict_all(order)

    # Marks.

    def _set_mark(self, name: str, is_marked: bool) -> None:
        def attempt() -> None:
            if (node := self.api.find(_node_path(name))) is None:
                return
            if is_marked and (why := self._why_not(pool := self._pool_of(node))):
                raise Refused(why)
            others = [taint for taint in (node.get("spec") or {}).get("taints") or () if taint["key"] != DRAINING]
            metadata = {
                "resourceVersion": node["metadata"]["resourceVersion"],
                "labels": {DRAINING: "true" if is_marked else None},
            }
            self.api.find(_node_path(name), {"metadata": metadata, "spec": {"taints": others + [_TAINT] * is_marked}})
            if is_marked:
                self._pools_marked.add(pool)

        retry_conflicts(attempt)

    def _marked(self, even_unlabelled: bool = False) -> dict[str, Json]:
        """Those in pools that are or were ours, or that have since lost their pool."""
        listed = self.api.items("/api/v1/nodes", **({} if even_unlabelled else {"labelSelector": DRAINING}))
        nodes = filter(_has_mark, listed)
        own = (
            node
            for node in nodes
            if (pool := self._pool_of(node)) in self._pools_given or (not pool and self._pools_given)
        )
        return {node["metadata"]["name"]: node for node in own}

    def _mark_only(self, order: Drain) -> None:
        # The engine says `released` again for as long as it sees a taint, which someone may have parted from its label.
        marked, wanted, kept = self._marked(order["code"] == "released"), set(order["nodes"]), dict[str, str]()
        released = sorted(marked.keys() - wanted)
        for name in released:
            self._set_mark(name, False)
        for name in order["nodes"]:
            if self.stop.is_set() or self.newest.get("mark", order) is not order:
                break
            try:
                if _TAINT not in marked.get(name, {}).get("spec", {}).get("taints", ()):
                    self._set_mark(name, True)
            except Refused as refusal:
                kept[name] = str(refusal)
        reason = (
            f"{plural(len(wanted) - len(kept), 'node')} marked" if wanted else "no node is marked any more"
        ) + f"; unmarked {some(released)}" * bool(released)
        if kept:
            self.results.tell(order, "skipped", "node_kept", f"{reason}; not {some(list(kept))}: {min(kept.values())}")
        else:
            self.results.tell(order, "applied", "marked", reason)

    def tend(self) -> None:
        has_stopped = any(map(self._why_not, self._pools_marked))
        is_ours = self._pools_given or any(pool.actuator for pool in self._config().pools.values())
        if not is_ours or (now_ms() < self._next_sweep and not has_stopped):
            return
        self._next_sweep, self._pools_marked = now_ms() + SWEEP_EVERY, set()
        for name, node in self._marked().items():
            if now_ms() - self._heard_at > LEASE or self._why_not(pool := self._pool_of(node)):
                self._set_mark(name, False)
            else:
                self._pools_marked.add(pool)

    # Evictions.

    def _has_room(self, name: str, shape: Shape) -> bool:
        tables, slimmer = Tables(0), Slimmer(is_live=True)
        if (found := self.api.find(_node_path(name))) is None:
            return False
        pods = self.api.items("/api/v1/pods", fieldSelector=f"spec.nodeName={name}")
        tables.apply([*slimmer.put("Node", found), *(change for pod in pods for change in slimmer.put("Pod", pod))])
        node, load = tables.nodes[name], tables.loads.get(name)
        is_open = node.ready == "True" and not node.cordoned and shape.rules.node.admits(node.labels, node.taints)
        return is_open and all(
            amount + (load.amount_of(resource) if load else 0) <= node.allocatable[resource]
            for resource, amount in shape.requests
            if resource in node.allocatable  # The others come from DRA drivers.
        )

    def _checked(self, eviction: Eviction) -> str:
        """The pod's path, if the live cluster agrees that it can go."""
        namespace, name = (quote(part, safe="") for part in eviction["pod"].split("/", 1))
        pod = self.api.find(path := f"/api/v1/namespaces/{namespace}/pods/{name}")
        if pod is None or pod["metadata"]["uid"] != eviction["uid"] or pod["spec"].get("nodeName") != eviction["node"]:
            raise Refused("it is gone")
        if (found := self.api.find(_node_path(eviction["node"]))) is None:
            raise Refused("its node is gone")
        node = Node.read({"key": eviction["node"], **SLIMMERS["Node"](found)})
        shape = Shape(slim_shape(pod["metadata"], pod["spec"], pod.get("status") or {}))
        if why := self._why_not(self._pool_of(found)):
            raise Refused(why)
        if not node.marked or node.protected or node.cordoned or node.is_control_plane:
            raise Refused("its node is not marked, or is protected or cordoned")
        if pin := lasting_pin(shape):
            raise Refused(pin.reason)
        if not self._has_room(eviction["room_on"], shape):
            raise Refused(f"{eviction['room_on']} no longer has room for it")
        return path

    def _evict_all(self, order: Drain) -> None:
        """All are checked before the first goes, since their replacements may rightly take each other's room."""
        paths, evicted, refusals, failure = {}, [], [], None
        for eviction in order["evictions"]:
            try:
                paths[eviction["pod"]] = eviction, self._checked(eviction)
            except (Refused, *MALFORMED) as refusal:
                refusals.append(f"{eviction['pod']}: {refusal}")
        pools = {self._pool_of(node) for name in order["nodes"] if (node := self.api.find(_node_path(name)))}
        for key, (eviction, path) in paths.items():
            if self.stop.is_set() or any(map(self._why_not, pools)):
                refusals.append("acting has stopped")
                break
            namespace, name = key.split("/", 1)
            body = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": name, "namespace": namespace},
                "deleteOptions": {"preconditions": {"uid": eviction["uid"]}},
            }
            try:
                self.api.call("POST", f"{path}/eviction", body)
                evicted.append(key)
            except ApiError as error:
                refusals.append(f"{key}: {error}")
                if error.status not in (404, 409, 429):
                    failure = error
                    break
        outcome: Outcome = "failed" if failure else "applied" if evicted else "skipped"
        code = "provider_error" if failure else "evicted" if evicted else "eviction_refused"
        reason = "; ".join([f"evicted {some(evicted, 10)}"] * bool(evicted) + refusals[:5])
        self.results.tell(order, outcome, code, reason, evicted=evicted)
