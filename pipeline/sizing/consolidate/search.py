"""Searches for the cheapest set of nodes that holds a cluster's pods, reached with the fewest moves.

A large cluster is cut into *cells* that are planned one by one, so that the cost grows with its size and no round
takes long. The scheduler knows nothing of cells, but it fills the nodes that stay evenly, and so does each cell.
"""

from collections import Counter
from itertools import batched, groupby

from pipeline.sizing.cluster.drain_history import Cell, Findings, Saving, Search
from pipeline.sizing.cluster.templates import Host
from pipeline.sizing.consolidate.proposals import USUAL_SCRAPS, Proposal, Proposer
from pipeline.sizing.consolidate.rehearsal import MOST_CLOSED, THRIFTS, Rehearsal
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.consolidate.tenants import Tenants

CELL_NODES = 60
THOROUGH_UP_TO = 3  # cells
ATTEMPTS = 400  # for each cell of a thorough search
PLAIN_ATTEMPTS = 5  # for each of the others, of which only the most promising is rehearsed
# Cells are cut to be alike. While the last rehearsals have kept nearly all that was proposed, only a sample of the
# cells is rehearsed, and the others give up the same share. Each step of a drain is rehearsed in any case.
_CONVINCING, _WELL_HELD, _SAMPLE_EVERY = 3, 0.9, 6
SLICE = 25_000  # the work that one round spends
MOST_GOING = 2000


def begin_search(scene: Scene) -> Search:
    inventory, turns, keys = scene.inventory, Counter[tuple[str | None, str]](), {}
    for host in filter(scene.takes_pods, inventory.hosts):
        pool = scene.pool_of(host)
        turns[host.pool, host.zone] += 1
        # Spare room is not there for other pools' pods. Each cell gets an even share of a pool's zones.
        apart = pool.name if pool and pool.rules.spare else ""
        keys[host.name] = apart, host.taints, turns[host.pool, host.zone], host.pool or "", host.zone
    parts: list[tuple[str, ...]] = []
    for _, own in groupby(sorted(keys, key=keys.__getitem__), key=lambda name: keys[name][0]):
        names = list(own)
        parts += batched(names, -(-len(names) // -(-len(names) // CELL_NODES)), strict=False)
    pool_of = {host.name: host.pool for host in inventory.hosts}
    cells = [
        Cell(list(part), acts)
        for acts in (True, False)
        for part in parts
        if any(pool_of[name] and (pool_of[name] in scene.acting) == acts for name in part)
    ]
    scene.budget.spent += 3 * len(keys)
    return Search(cells, is_thorough=len(parts) <= THOROUGH_UP_TO)


def advance_search(scene: Scene, search: Search) -> None:
    """Spends one slice of work. The search is over when it has no cells left."""
    start = scene.budget.spent
    while search.cells and scene.budget.spent - start < SLICE // 2:
        cell = _CellSearch(scene, search)
        if search.is_thorough:
            cell.improve(deadline=start + SLICE)
        else:
            cell.take_the_most_promising()
        if search.tries >= ATTEMPTS:
            cell.find_what_blocks_more()
            (search.found.acted if search.cells.pop(0).acts else search.found.advised).add(search.best)
            search.tries, search.best, search.gain = 0, Saving(), 0
    search.work += scene.budget.spent - start


def search_at_once(scene: Scene) -> Findings:
    search = begin_search(scene)
    while search.cells:
        advance_search(scene, search)
    return search.found


class _CellSearch:
    def __init__(self, scene: Scene, search: Search) -> None:
        self._scene, self._search, self._rows = scene, search, scene.inventory.rows
        self._proposer = Proposer(scene, search.cells[0], search.found)
        self._tenants: Tenants | None = None
        # Steering takes a step for every pod or two, which a large cluster has no time for.
        # Advice is given as if every pool consolidated.
        pools = scene.acting if search.cells[0].acts else set(scene.inventory.pools)
        self._steers_in = pools if search.is_thorough else set()

    def _tenants_of(self, hosts: list[Host]) -> Tenants:
        if self._tenants is None or any(self._rows[host.name] not in self._tenants.on for host in hosts):
            self._tenants = self._scene.tenants(self._proposer.candidates if self._search.is_thorough else hosts)
        return self._tenants

    def _rehearsal(self, tenants: Tenants, proposal: Proposal, spreads: bool = True, thrift: float = 0) -> Rehearsal:
        going = [self._rows[host.name] for host in proposal.go]
        receivers = [row for host in self._proposer.hosts if (row := self._rows[host.name]) not in going]
        return Rehearsal(tenants, receivers, going, proposal.new, spreads, self._steers_in, thrift)

    def _rehearse(self, proposal: Proposal, spreads: bool, thrift: float = 0) -> Proposal:
        """What is left of it, in the order of draining. A node that cannot be emptied stays, and takes pods too."""
        tenants, emptied = self._tenants_of(proposal.go), []

        def hardest(host: Host) -> tuple[float, str]:
            return max((tenant.hardness[1] for tenant in tenants.on[self._rows[host.name]]), default=2), host.name

        with self._rehearsal(tenants, proposal, spreads, thrift) as rehearsal:
            for host in sorted(proposal.go, key=hardest, reverse=True):
                if rehearsal.drain(row := self._rows[host.name]):
                    rehearsal.open([row])
                else:
                    emptied.append(host)
        return proposal._replace(go=emptied)

    def _keep_if_better(self, proposal: Proposal) -> None:
        if (gain := self._proposer.gain(proposal)) > self._search.gain:
            self._search.best, self._search.gain = self._proposer.saving(proposal), gain
            self._search.best.reserve = MOST_CLOSED if self._steers_in else 0

    def improve(self, deadline: int) -> None:
        """Keeps only a proposal that works whole, and whether or not replicas avoid each other."""
        search, proposer = self._search, self._proposer
        while search.tries < ATTEMPTS and self._scene.budget.spent < deadline:
            varies = search.gain and search.tries > ATTEMPTS // 4 and search.tries % 4
            proposal, passes = proposer.propose(search.tries, search.best if varies else None), 0
            thrift = THRIFTS[search.tries % 3 == 2]
            search.tries += 1
            while passes < 2 and proposer.gain(proposal) > search.gain:
                left = self._rehearse(proposal, spreads=not passes, thrift=thrift)
                proposal, passes = left, passes + 1 if len(left.go) == len(proposal.go) else 0
            self._keep_if_better(self._within_limits(proposal) if passes == 2 else Proposal([], []))
            if search.tries == ATTEMPTS // 10 and not (search.gain or proposer.has_offers):
                search.tries = ATTEMPTS  # Most clusters have nothing to save, and should not pay for a long search.

    def take_the_most_promising(self) -> None:
        attempts = range(PLAIN_ATTEMPTS if self._proposer.has_offers else 1)
        proposal = max(map(self._proposer.propose, attempts), key=self._proposer.gain)
        search, share = self._search, min(self._search.held, default=0)
        search.tries = ATTEMPTS
        if self._proposer.gain(proposal) <= 0:
            return
        if len(search.held) == _CONVINCING and share >= _WELL_HELD and len(search.cells) % _SAMPLE_EVERY:
            left = proposal._replace(go=proposal.go[: round(share * len(proposal.go))])
        else:
            left = self._rehearse(proposal, spreads=True)
            search.held = [*search.held, len(left.go) / len(proposal.go)][-_CONVINCING:]
        self._keep_if_better(self._within_limits(left))

    def _within_limits(self, proposal: Proposal) -> Proposal:
        """The nodes that have dropped out may have left the rest uneven over the zones."""
        going: list[Host] = []
        while more := next(
            (h for h in proposal.go if h not in going and not self._proposer.size_limit(h, going)), None
        ):
            going.append(more)
        return proposal._replace(go=[host for host in proposal.go if host in going])

    def find_what_blocks_more(self) -> None:
        """The further nodes whose pods there would be room for."""
        proposer, best = self._proposer, self._search.best
        going = [host for name in best.go if (host := self._scene.inventory.host(name)) in proposer.candidates and host]
        whole, blocked = Proposal(going.copy(), proposer.templates(best.buy)), {}
        scraps = 0 if self._search.is_thorough else USUAL_SCRAPS  # A large cluster gets no second rehearsal.
        for host in (host for host in proposer.lightest_first() if host not in going):
            stay = proposer.obstacle(host) or proposer.size_limit(host, whole.go)
            if stay and proposer.room_left(whole._replace(go=[*whole.go, host]), scraps).min() >= 0:
                blocked[host] = stay
                whole.go.append(host)
        if blocked and self._search.is_thorough:
            with self._rehearsal(self._tenants_of(whole.go), whole._replace(go=going)) as rehearsal:
                for host in going:
                    rehearsal.drain(self._rows[host.name])
                blocked = {host: why for host, why in blocked.items() if not rehearsal.drain(self._rows[host.name])}
        best.blocked = {host.name: (why.code, why.reason) for host, why in blocked.items()}
