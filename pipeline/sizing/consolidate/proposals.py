"""Thinks up end states for one cell: which nodes go, and which cheaper ones come. It looks only at sums.

That is quick, so many are made, each with other pseudo-random weights. Only those that promise more than the best so
far are rehearsed.
"""

from collections import Counter
from functools import cache, partial
from operator import sub
from typing import NamedTuple
from zlib import crc32

import numpy as np

from pipeline.sizing.cluster.drain_history import Cell, Findings, Saving
from pipeline.sizing.cluster.pools import Pool
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.grow.supply import Stock
from pipeline.sizing.shrink.anchors import Stay
from pipeline.sizing.shrink.scale_in import at_floor

_SUMMED = ["cpu", "memory", "pods"]
# As shares of what the cell's average pod costs: what a plan must save for each move, and what one more move must add.
# The second is lower, because moved pods stay for a long time: what a run leaves undone is not made up for soon.
MOVE_PRICE = 0.25
FURTHER_MOVE_PRICE = 0.02
USUAL_SCRAPS = 0.4  # of an average pod, on each node
_MOST_NEW = 10


class Proposal(NamedTuple):
    go: list[Host]
    new: list[Host]  # templates


def _chance(*seed: object) -> float:
    """From 0 to 1, and the same in every replay."""
    return crc32(repr(seed).encode()) * 2_654_435_761 % 2**32 / 2**32


class Proposer:
    def __init__(self, scene: Scene, cell: Cell, earlier: Findings) -> None:
        self._scene, inventory, so_far = scene, scene.inventory, earlier.both
        gone = set(so_far.go)
        named = filter(None, (inventory.host(name) for name in cell.nodes if name not in gone))
        self.hosts = [host for host in named if scene.takes_pods(host)]
        rows = [inventory.rows[host.name] for host in self.hosts]
        free = inventory.free(scene.tables, _SUMMED)[:, rows].T.clip(0)
        self._room = {host: self._room_of(host) for host in self.hosts}
        self._load = {host: np.maximum(self._room[host] - own, 0) for host, own in zip(self.hosts, free, strict=True)}
        self._free = free.sum(axis=0)
        loads = scene.tables.loads
        self.pods = {host: loads[host.name].busy if host.name in loads else 0 for host in self.hosts}
        self.candidates = [h for h in self.hosts if (h.pool in scene.acting) == cell.acts and not scene.why_never(h)]
        self._by_price = all(self._pool(host).rules.price is not None for host in self.candidates)
        self._gone = Counter(host.pool for name in gone if (host := inventory.host(name)))
        self._templates = self._on_offer(cell.acts, so_far.buy)
        pods = max(1, sum(self.pods.values()))
        self._average_pod = sum(self._load.values(), np.zeros(len(_SUMMED))) / pods
        self._pod_price = sum(map(self.worth, self.candidates)) / pods
        self.obstacle = cache(scene.obstacle)
        scene.budget.spent += 20 * len(self.hosts) + len(gone) // 2 + len(inventory.hosts) // 20

    def _pool(self, host: Host) -> Pool:
        return self._scene.inventory.pools[host.pool or ""]

    def _room_of(self, host: Host) -> np.ndarray:
        """When it runs nothing but its daemons."""
        pool = self._scene.pool_of(host)
        like = pool.templates[0] if pool and pool.templates else None
        daemons = [like.allocatable.get(name, 0) - like.room.get(name, 0) if like else 0 for name in _SUMMED]
        return np.array([host.allocatable.get(name, 0) for name in _SUMMED], dtype=np.float64) - daemons

    def _on_offer(self, acts: bool, bought: dict[str, int]) -> dict[Pool, int]:
        """The pools that could give replacements, and how many."""
        scene, offers = self._scene, {}
        if not (self._by_price and self.candidates):
            return {}
        total = scene.policy.max_nodes_total
        in_all = _MOST_NEW if total is None else total - len(scene.inventory.hosts) - sum(bought.values())
        least_priority = max(self._pool(host).rules.priority for host in self.candidates)
        for name, plan in scene.plan.pools.items():
            pool, rules = plan.pool, plan.pool.rules
            is_able = (
                pool.templates and rules.price is not None and not (plan.stop or pool.is_control_plane or rules.spare)
            )
            if is_able and (pool.live or not acts) and rules.priority >= least_priority:
                room = _MOST_NEW if rules.limit is None else rules.limit - plan.size - bought.get(name, 0)
                offers[pool] = min(room, in_all, _MOST_NEW, scene.policy.max_nodes_per_scale_up)
        return {pool: most for pool, most in offers.items() if most > 0}

    @property
    def has_offers(self) -> bool:
        """Whether some node could be replaced by one of another pool."""
        return len({*self._templates, *map(self._pool, self.candidates)}) > 1 and bool(self._templates)

    def worth(self, host: Host) -> float:
        """Its price, or where some pool has none, its CPU."""
        return (self._pool(host).rules.price or 0) if self._by_price else host.allocatable.get("cpu", 0)

    def gain(self, proposal: Proposal) -> float:
        saved = sum(map(self.worth, proposal.go)) - sum(map(self.worth, proposal.new))
        moved = self._pod_price * sum(self.pods[host] for host in proposal.go)
        return round(saved - FURTHER_MOVE_PRICE * moved, 9) if saved > MOVE_PRICE * moved else 0

    def saving(self, proposal: Proposal) -> Saving:
        buy = Counter(host.pool or "" for host in proposal.new)
        return Saving([host.name for host in proposal.go], dict(buy), sum(self.pods[host] for host in proposal.go))

    def templates(self, buy: dict[str, int]) -> list[Host]:
        pools = self._scene.inventory.pools
        stocks = {name: Stock(pools[name], 0, None) for name in buy if name in pools and pools[name].templates}
        return [stock.templates[zone] for name, stock in stocks.items() for zone in stock.landing_zones(buy[name])]

    def size_limit(self, host: Host, going: list[Host]) -> Stay | None:
        """What its pool's size or zones have against one more node going."""
        pool, floor = self._pool(host), self._scene.plan.pools[host.pool or ""].floor
        if floor:
            left = (
                len(pool.hosts)
                - pool.states["removed"]
                - self._gone[pool.name]
                - sum(h.pool == pool.name for h in going)
            )
            # Moved pods leave other scraps, and a pool that then fell short of its spare room would grow again.
            if left <= floor + (bool(pool.rules.spare) and self.pods[host] > 0):
                return at_floor(pool, floor + bool(pool.rules.spare))
        if len(pool.zones) > 1 and self.pods[host]:
            sizes = Counter(own.zone for own in self.hosts if own.pool == pool.name and own not in going)
            if sizes[host.zone] < max(sizes.values()):
                return Stay(
                    "zone_balance", f"{pool.name} would have uneven zones, and its provider may then replace nodes"
                )
        return None

    def lightest_first(self, attempt: int = 0) -> list[Host]:
        chance = partial(_chance, attempt)
        by_load, noise = (chance("load"), chance("noise") ** 2) if attempt else (0.5, 0)
        cpu = self._average_pod[0] or 1

        def burden(host: Host) -> tuple[float, str]:
            pods = (1 - by_load) * self.pods[host] + by_load * self._load[host][0] / cpu
            was_winding_down = host.name in self._scene.state.winding_down
            return pods / (self.worth(host) or 1e-9) * (1 + 2 * noise * chance(host.name)) - was_winding_down, host.name

        return sorted(self.candidates, key=burden)

    def _replacements(self, attempt: int) -> list[Host]:
        chance, pools, buy = partial(_chance, attempt), list(self._templates), Counter[str]()
        for turn in range(int(chance("kinds") * 2.5) if attempt and pools else 0):
            pool = pools[int(chance("pool", turn) * len(pools))]
            most = self._templates[pool] - buy.total()
            buy[pool.name] += min(most, 1 + int(chance("count", turn) ** 3 * _MOST_NEW))
        return self.templates(+buy)

    def room_left(self, proposal: Proposal, scraps: float) -> np.ndarray:
        """`scraps`: the share of an average pod that each node is taken to leave unusable."""
        lost = self._average_pod * scraps
        new = sum((np.array([host.room.get(name, 0) for name in _SUMMED]) - lost for host in proposal.new), 0 * lost)
        left: np.ndarray = (
            self._free - lost * len(self.hosts) + new - sum((self._room[h] - lost for h in proposal.go), 0 * lost)
        )
        return left

    def _varied(self, attempt: int, buy: dict[str, int]) -> list[Host]:
        """The same replacements, with one more, one fewer, or one exchanged."""
        chance, pools, varied = partial(_chance, attempt), list(self._templates), Counter(buy)
        if varied and chance("drop") < 0.6:
            varied[sorted(varied)[int(chance("dropped") * len(varied))]] -= 1
        if pools and chance("add") < 0.7:
            pool = pools[int(chance("added") * len(pools))]
            varied[pool.name] += varied.total() < self._templates[pool]
        return self.templates(+varied)

    def propose(self, attempt: int, like: Saving | None = None) -> Proposal:
        """The first attempt is the plain one: the emptiest nodes go, and none comes. `like` is one to vary a little."""
        scraps = (
            0.8 * _chance(attempt, "scraps") * (attempt % 8 != 1) if attempt else USUAL_SCRAPS
        )  # Pods may fit exactly.
        new = self._varied(attempt, like.buy) if like else self._replacements(attempt)
        proposal = Proposal([], new)
        left, waiting = self.room_left(proposal, scraps).tolist(), self.lightest_first(attempt)
        if like:
            waiting.sort(key=lambda host: host.name not in like.go or _chance(attempt, "keep", host.name) < 0.1)
        lost = self._average_pod * scraps
        while waiting:
            later = []
            for host in waiting:
                after = list(map(sub, left, (self._room[host] - lost).tolist()))
                if (min(after) < 0 and self.pods[host]) or self.obstacle(host):
                    continue
                if self.size_limit(host, proposal.go):
                    later.append(host)  # Its zone may come to be the largest.
                else:
                    proposal.go.append(host)
                    left = after
            waiting = later if len(later) < len(waiting) else []
        self._scene.budget.spent += 30 + 8 * len(self.candidates)
        return self._without_needless_swaps(proposal)

    def _without_needless_swaps(self, proposal: Proposal) -> Proposal:
        """An empty node stays, rather than go while its like is bought."""
        for template in proposal.new.copy():
            alike = (host for host in proposal.go if (host.pool, host.zone) == (template.pool, template.zone))
            if empty := next((host for host in alike if not self.pods[host]), None):
                proposal.go.remove(empty)
                proposal.new.remove(template)
        return proposal
