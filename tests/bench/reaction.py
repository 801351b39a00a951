"""From a pod marked Unschedulable in a real API server to its decision, read from Kafka.

As a program, this is the watcher with a large cluster added to what it lists.
"""

import sys
import time
from itertools import islice

from pipeline.cli.main import main
from pipeline.sim import manifests
from pipeline.watch.api import Api
from tests.bench.large import REFUSED, Generator
from tests.bench.report import figure
from tests.bench.roles import decisions, role
from tests.conftest import Bus, write_json
from tests.stack.kubernetes import Kubernetes

TRIALS = 200


def run(kafka, folder, seed):
    bus, timings, rng = Bus(kafka, 1), [], Generator(seed, 0).rng
    config = write_json(folder / "reaction.yaml", {"pool_label": "pool"})
    with (
        Kubernetes(folder, scheduler=False, controllers=False) as cluster,
        role(folder, bus, "agents"),
        role(
            folder,
            bus,
            "watch",
            "--kubeconfig",
            cluster.kubeconfig,
            "--config",
            config,
            program=(sys.executable, "-m", __name__),
        ),
        decisions(bus) as wait,
    ):
        wait(lambda decision: True)
        for trial in range(TRIALS):
            cluster.create(
                manifests.pod(
                    "default", f"p{trial}", manifests.pod_spec({"cpu": "15"}, nodeSelector={"pool": "pool-0"})
                )
            )
            time.sleep(rng.uniform(0.1, 0.7))
            if trial % 5 == 0:  # A node that changes makes the round sort all nodes again.
                cluster.create(manifests.node(f"other-{trial}", {}, {"cpu": "1"}))
            started = time.perf_counter()
            cluster.api.call(
                "PATCH", f"/api/v1/namespaces/default/pods/p{trial}/status", {"status": {"conditions": [REFUSED]}}
            )
            wait(lambda decision: decision["target"] - decision["current"] == trial + 1)  # noqa: B023
            timings.append(1000 * (time.perf_counter() - started))
    timings.sort()
    p99 = timings[round(0.99 * TRIALS) - 1]
    figure(
        "reaction", f"median {timings[TRIALS // 2]:.0f} ms, p99 {p99:.0f} ms, worst {timings[-1]:.0f} ms", p99 <= 500
    )


def _with_large_cluster(self, path, pages=Api.pages, **params):
    yield from pages(self, path, **params)
    objects = Generator(1, 5000).objects() if path == "/api/v1/pods" else iter(())
    if path == "/api/v1/nodes":
        objects = map(Generator(1, 5000).node, range(5000))
    while items := list(islice(objects, 500)):
        yield {"metadata": {}, "items": [obj for obj in items if obj["kind"].lower() in path]}


if __name__ == "__main__":
    Api.pages = _with_large_cluster
    main()
