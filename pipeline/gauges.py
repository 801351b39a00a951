"""Shows the fleet's table as metrics. A series goes when its pool, verdict or cluster does."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pipeline.model.summary import Summary
from pipeline.model.times import SECOND, parse_time
from pipeline.sizing.consolidate.worth import HOURS_A_MONTH

# Each one's meaning, and its labels after `cluster`.
GAUGES = {
    "cluster_fresh_timestamp_seconds": ("When the engine last had a whole, healthy view", ()),
    "cluster_signed": ("1 if the cluster has pinned a signing key", ()),
    "cluster_problem": ("1 while a cluster has this problem", ("code",)),
    "pending_pods": ("Unbound pods by verdict", ("verdict",)),
    "pending_pods_by_class": ("Refused pods by scheduler message class", ("class",)),
    "pool_nodes": ("A pool's current, wanted and target size", ("pool", "measure")),
    "pool_held": ("1 while a limit or guard holds a pool", ("pool", "code")),
    "gangs_held": ("Gangs that cannot get nodes, by cause", ("code",)),
    "possible_saving": ("Nodes, CPUs and hourly price that could go", ("pool", "measure")),
    "drain_nodes": ("Nodes being emptied, and those given back lately", ("state",)),
}


def _samples(summary: Summary) -> Iterator[tuple[str, tuple[str, ...], float]]:
    yield "cluster_fresh_timestamp_seconds", (), parse_time(summary["as_of"]) / SECOND if summary["as_of"] else 0
    yield "cluster_signed", (), bool(summary["keys"])
    yield from (("cluster_problem", (problem["code"],), 1) for problem in summary["problems"])
    pods: Counter[str] = Counter()
    for cause in summary["pending"]:
        pods[cause["verdict"]] += cause["count"]
    yield from (("pending_pods", (verdict,), count) for verdict, count in pods.items() if verdict != "queued")
    yield from (("pending_pods_by_class", (name,), count) for name, count in summary["pending_by_class"].items())
    yield from (("gangs_held", (code,), count) for code, count in summary["gangs_held"].items())
    yield "drain_nodes", ("emptying",), summary["draining"]
    yield "drain_nodes", ("given_back",), summary["given_back"]
    for pool in summary["pools"]:
        name, saving = pool["pool"], pool["saving"]
        yield from (("pool_nodes", (name, measure), pool[measure]) for measure in ("current", "wanted", "target"))
        yield from (("pool_held", (name, code), 1) for code in pool["held_by"])
        if saving:
            yield "possible_saving", (name, "nodes"), saving["nodes"]
            yield "possible_saving", (name, "cpus"), saving["cpus"]
            if saving["monthly"] is not None:
                yield "possible_saving", (name, "hourly"), round(saving["monthly"] / HOURS_A_MONTH, 4)


class _Table(Collector):
    def __init__(self) -> None:
        self.summaries: Callable[[], Iterable[Summary]] = tuple

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"fleetscale_{name}", meaning, labels=("cluster", *labels))
            for name, (meaning, labels) in GAUGES.items()
        }
        for summary in self.summaries():
            for name, labels, value in _samples(summary):
                families[name].add_metric((summary["cluster"], *labels), value)
        return families.values()


_TABLE = _Table()
REGISTRY.register(_TABLE)


def show_as_metrics(summaries: Callable[[], Iterable[Summary]]) -> None:
    """`summaries` is called from another thread, at each scrape."""
    _TABLE.summaries = summaries
