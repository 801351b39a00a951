"""Start-up, and each costly path at a tenth of its size and in full. Time may grow no faster than the work."""

import subprocess
import sys

import orjson
import yaml

from pipeline.audit.local_journal import LocalJournal
from pipeline.audit.space import Limits
from pipeline.engine.shard import Shard
from pipeline.model.events import event_bytes
from pipeline.model.names import HOSTNAME, ZONE
from tests.bench.large import Generator, Log, fold
from tests.bench.report import best_of, figure
from tests.builders import Lab, fixture_lines, fixture_text, pod, repelling, spread
from tests.conftest import fleetscale, write_json


def start_up(folder):
    (folder / "snapshot.json").write_text(fixture_text("snapshot"))
    config = ("--config", write_json(folder / "pool.yaml", {"pool_label": "pool"}))
    figure("starting Python", f"{best_of(5, lambda: subprocess.run([sys.executable, '-c', '']))[0]:.3f} s")
    for command, limit in (
        (("--help",), 0.2),
        (("plan", folder / "snapshot.json", *config), 0.5),
        (("explain", "-f", folder / "snapshot.json", *config), 0.5),
    ):
        median = sorted(best_of(1, lambda: fleetscale(*command))[0] for _ in range(9))[4]  # noqa: B023
        figure(command[0], f"{median:.2f} s", median <= limit)


def _folding(log, records):
    shard = fold(log.name, log.listing())[0]
    own = records(shard)
    return best_of(1, lambda: fold(log.name, own, shard))[0]


def burst(seed, scale, folder):
    log = Log(seed, 500 * scale)
    pods = (
        log.pod(f"burst-{n % (10 * scale)}", n, cpu=f"{2000 + n % (10 * scale) * 50}m") for n in range(3000 * scale)
    )
    return _folding(log, lambda _: log.records(log.slim(pods), 16) + log.records([], 5000))


def unfixable_under_churn(seed, scale, folder):
    log = Log(seed, 500 * scale)

    def records(shard):
        fold(
            log.name,
            log.records(log.slim(log.pod(f"huge-{n}", 0, cpu=f"{64_000 + n}m") for n in range(500 * scale)))
            + log.records([], 5000),
            shard,
        )
        return log.records(log.churn(20_000), 250)

    return _folding(log, records)


def spread_and_affinity(seed, scale, folder):
    log = Log(seed, 500 * scale)

    def rules(app, kind):
        options = [
            {"topologySpreadConstraints": spread(app) + spread(app, HOSTNAME)},
            {"affinity": repelling(app)},
            {"affinity": repelling("service-1", ZONE, "podAffinity") | repelling(app)},
        ]
        return options[kind % 3]

    pods = (log.pod(f"app-{g}", n, cpu="7", **rules(f"app-{g}", g)) for g in range(50 * scale) for n in range(20))
    return _folding(log, lambda _: list(log.stream.batches(log.ts, log.slim(pods))))


def pools(seed, scale, folder):
    log = Log(seed, 1000, pools=10 * scale)
    pods = (log.pod(f"app-{n % 100}", n, cpu=f"{7000 + n % 100 * 20}m") for n in range(3000))
    return _folding(log, lambda _: list(log.stream.batches(log.ts, log.slim(pods))))


def _small_clusters(seed, count):
    logs, shard = [Log(seed + n, 10, f"c{n}") for n in range(count)], Shard()
    for log in logs:
        for data in log.listing():
            shard.fold(log.name, data)
    return logs, shard


def small_clusters(seed, scale, folder):
    """One minute, in which each has a heartbeat every second and changes every fifth."""
    logs, shard = _small_clusters(seed, 50 * scale)
    records = [
        data
        for second in range(60)
        for log in logs
        for data in log.records(log.churn(10) if second % 5 == 0 else [], 1000)
    ]
    return best_of(1, lambda: fold("", records, shard))[0]


def _plan(seed, nodes, path, dump):
    path.write_bytes(dump({"apiVersion": "v1", "items": list(Generator(seed, nodes).objects()), "kind": "List"}))
    return best_of(1, lambda: fleetscale("plan", path, "-o", "json"))[0]


def plan_json(seed, scale, folder):
    return _plan(seed, 100 * scale, folder / "large.json", orjson.dumps)


def plan_yaml(seed, scale, folder):
    return _plan(
        seed,
        10 * scale,
        folder / "large.yaml",
        lambda d: yaml.dump(orjson.loads(orjson.dumps(d)), Dumper=yaml.CSafeDumper).encode(),
    )


def classify(seed, scale, folder):
    messages = [case["message"] for case in fixture_lines("scheduler") if case["message"]]
    lines = "".join(messages[n % len(messages)].replace("0/", f"0/{n}", 1) + f" {n}\n" for n in range(10_000 * scale))
    return best_of(1, lambda: fleetscale("classify", stdin=lines))[0]


def export(seed, scale, folder):
    data, event = folder / f"export-{scale}", Lab(pod("web")).of("diagnosis")[0]
    journal = LocalJournal(data, Limits())
    for n in range(20_000 * scale):
        journal.add_event(own := event | {"id": str(n)}, event_bytes(own))
    journal.close(clean=True)
    return best_of(1, lambda: fleetscale("export", data, "--to", folder / "parquet"))[0]


PATHS = {
    "a burst of 30,000 pods on 5,000 nodes": burst,
    "10 s of churn beside 5,000 different unfixable pods": unfixable_under_churn,
    "spread and affinity over 500 groups": spread_and_affinity,
    "3,000 pods among 100 pools": pools,
    "a minute of 500 small clusters": small_clusters,
    "plan on 30,000 pods of JSON": plan_json,
    "plan on 3,000 pods of YAML": plan_yaml,
    "classify on 100,000 messages": classify,
    "export of 200,000 events": export,
}


def run(folder, seed):
    for name, path in PATHS.items():
        tenth, full = path(seed, 1, folder), path(seed, 10, folder)
        figure(name, f"{full:.2f} s; at a tenth {tenth:.3f} s, so {full / tenth:.1f}x", full / tenth <= 15)
