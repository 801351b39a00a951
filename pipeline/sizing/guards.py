"""What to do when the scheduler keeps refusing a pod that, by our model, has room."""

from dataclasses import dataclass, field

from pipeline.diagnose.messages import classify_message
from pipeline.model.base import plural, some
from pipeline.model.config import Policy
from pipeline.model.times import DAY, MINUTE, SECOND
from pipeline.sizing.board import Board
from pipeline.sizing.groups import Group
from pipeline.sizing.history import Clock, History
from pipeline.sizing.neighbours import Neighbours
from pipeline.sizing.supply import Limit, Stock, Supply
from pipeline.sizing.templates import Host

PATIENCE = 30 * SECOND
REFUSAL_MEMORY = DAY
LONG_DOWN = 20 * MINUTE

_CURABLE = {
    "InsufficientResource", "VolumeCount", "VolumeCapacity", "VolumeConflict", "NoPorts", "PodAntiAffinity",
    "TopologySpread", "Other",
}  # fmt: skip


def could_be_cured(group: Group) -> bool:
    return bool(_CURABLE.intersection(classify_message(group.pods[0].message or "").classes))


@dataclass
class Purchases:
    """How earlier purchases turned out. Entries are (pool, group identity)."""

    refused: dict[Group, dict[Stock, Limit]] = field(default_factory=dict)
    failed: list[tuple[str, str]] = field(default_factory=list)
    open: list[tuple[str, str]] = field(default_factory=list)


class Guards:
    def __init__(self, board: Board, supply: Supply, policy: Policy, history: History, clock: Clock) -> None:
        self._board, self._supply, self._policy, self._history, self._clock = (board, supply, policy, history, clock)
        self._pool_objections: dict[Stock, tuple[Limit | None, Limit | None]] = {}

    def objection(self, stock: Stock, group: Group) -> Limit | None:
        """The first guard that keeps a refused pod from earning its pool one node."""
        if stock not in self._pool_objections:
            self._pool_objections[stock] = self._unsettled(stock), self._fresh_node(stock)
        unsettled, fresh_node = self._pool_objections[stock]
        return unsettled or self._stale_message(group) or fresh_node

    def _unsettled(self, stock: Stock) -> Limit | None:
        pool = stock.pool
        if not pool.hosts:
            return Limit("no_nodes", f"{pool.name} has no node to judge by")
        if upcoming := pool.states["upcoming"] + stock.asked:
            return Limit("nodes_upcoming", f"{pool.name} has {plural(upcoming, 'node')} on the way")
        unsettled = [
            host.name
            for host in pool.hosts
            if host.state != "removed"
            and not self._clock.passed(
                self._history.nodes[host.name].changed, self._policy.settle if host.state == "ready" else LONG_DOWN
            )
        ]
        return (
            Limit("nodes_unsettled", f"{some(unsettled)} in {pool.name} changed readiness too recently")
            if unsettled
            else None
        )

    def _stale_message(self, group: Group) -> Limit | None:
        """Only kube-scheduler's and Volcano's messages count nodes; the others cannot be dated."""
        nodes = self._board.registered
        counted = {classify_message(message or "").total_nodes for message in {pod.message for pod in group.pods}}
        if not counted or counted & {nodes, None}:
            return None
        stale = max(count or 0 for count in counted)
        return Limit(
            "stale_message", f"the scheduler last tried it on {plural(stale, 'node')}; the cluster has {nodes}"
        )

    def _is_vacant(self, host: Host) -> bool:
        load = self._board.tables.loads.get(host.name)
        return (
            host.state == "ready"
            and host.offers_room
            and not (load and (load.busy or not all(s.role for s in load.shapes)))
        )

    def _fresh_node(self, stock: Stock) -> Limit | None:
        zones = stock.next_zones()
        fresh = next((host for host in stock.pool.hosts if host.zone in zones and self._is_vacant(host)), None)
        if fresh is None:
            return None
        return Limit("fresh_node_refused", f"the scheduler refused it on {fresh.name}, which is as good as a new node")

    def review_purchases(self, groups: list[Group]) -> Purchases:
        """Call before anything is placed."""
        found = Purchases()
        for name, stock in self._supply.stocks.items():
            past = self._history.pool(name)
            for group in groups if past.purchases or past.refusals else ():
                entry = (name, group.identity)
                limit = None
                if not self._clock.passed(past.refusals.get(group.identity), REFUSAL_MEMORY):
                    limit = Limit("purchase_failed", f"a node of {name} bought for it took none of its pods")
                elif group.identity in past.purchases:
                    limit = self._review(stock, group, past.purchases[group.identity], found, entry)
                if limit:
                    found.refused.setdefault(group, {})[stock] = limit
        return found

    def _review(
        self, stock: Stock, group: Group, bought_at: int, found: Purchases, entry: tuple[str, str]
    ) -> Limit | None:
        nodes, loads = self._history.nodes, self._board.tables.loads
        arrived = [host for host in stock.pool.hosts if host.started and nodes[host.name].born >= bought_at]
        if any(group.is_like(shape) for host in arrived if host.name in loads for shape in loads[host.name].shapes):
            return None
        found.open.append(entry)
        suspects = self._should_have_taken(stock, group, arrived) if arrived else []
        if not suspects:
            return None
        started = min(self._clock.now if (at := nodes[host.name].started) is None else at for host in suspects)
        # A pod that does fit the node may only be waiting for a busy scheduler.
        fits = any(group.rule.admits(host.labels, host.taints) for host in suspects)
        if not self._clock.passed(started, PATIENCE) or (fits and self._stale_message(group)):
            return Limit("checking_purchase", f"{suspects[0].name} was bought for it and has not taken it yet")
        found.failed.append(entry)
        return Limit("purchase_failed", f"{suspects[0].name} was bought for it and took none of its pods")

    def _should_have_taken(self, stock: Stock, group: Group, arrived: list[Host]) -> list[Host]:
        """The new nodes that would take the pod if they were as their template promised."""
        board, blueprint = self._board, stock.pool.blueprint
        if blueprint is None:
            return list(filter(self._is_vacant, arrived))
        promised = [h for h in arrived if group.rule.admits(blueprint.host(h.zone).labels, blueprint.taints)]
        if not promised and not stock.asked and not stock.pool.states["upcoming"]:
            return arrived  # They all landed in the wrong zone, and the next ones may well do so too.
        if not group.pods:
            # Pods that do not exist yet can only be let down by a node's labels and taints.
            promised = [host for host in promised if not group.rule.admits(host.labels, host.taints)]
        free, neighbours = board.free_for(group), Neighbours(board, group)
        rows = [(host, board.fleet.rows[host.name]) for host in promised if host.offers_room]
        return [
            host
            for host, row in rows
            if all(free[position, row] >= amount for position, amount in enumerate(group.size) if amount)
            and neighbours.allows(blueprint.host(host.zone) if self._is_vacant(host) else host, row)
        ]
