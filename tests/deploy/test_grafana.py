"""The dashboard's queries, run by Prometheus's own engine on what the roles really export."""

import re
import subprocess
from pathlib import Path

import orjson
import urllib3
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from pipeline import telemetry
from pipeline.gauges import GAUGES
from tests.conftest import needing_stack, write_json
from tests.stack.install import promtool
from tests.stack.processes import free_port, wait_for
from tests.world import pool_config

PANELS = orjson.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_bytes())["panels"]
QUERIES = [target["expr"].replace("$cluster", ".*") for panel in PANELS for target in panel["targets"]]
# These have no series in a healthy cluster that has nothing to save.
QUIET = {
    **{
        f"fleetscale_{name}": ("cluster", *GAUGES[name][1])
        for name in ("cluster_problem", "gangs_held", "possible_saving")
    },
    "fleetscale_evictions_total": telemetry.EVICTIONS._labelnames,
}


def scrape(ports):
    for port in ports:
        text = urllib3.request("GET", f"http://127.0.0.1:{port}/metrics").data.decode()
        for sample in (own for family in text_string_to_metric_families(text) for own in family.samples):
            labels = ",".join(f'{name}="{value}"' for name, value in (sample.labels | {"instance": port}).items())
            if sample.name.startswith("fleetscale_"):
                yield {"series": f"{sample.name}{{{labels}}}", "values": f"0 {sample.value} {sample.value}"}


def test_quiet_metrics_have_the_labels_that_are_queried():
    exported = {metric.name for metric in REGISTRY.collect()}
    for name, known in QUIET.items():
        (query,) = (query for query in QUERIES if name in query)
        labels = {*", ".join(re.findall(r"by \((.*?)\)", query)).split(", "), *re.findall(r"(\w+)=", query)}
        assert (name.removesuffix("_total") in exported, labels - {*known}) == (True, set())


def test_every_query_finds_its_series(world, bus, spawn, tmp_path):
    world.add_pool("general", 0)
    config = write_json(
        tmp_path / "config.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general", max=1)}}
    )
    cluster = ("--kubeconfig", world.cluster.kubeconfig, "--config", config)
    roles = {"agents": (), "audit": ("--listen", "0"), "watch": cluster, "actuate": cluster}
    ports = {role: free_port() for role in roles}
    for role, flags in roles.items():
        spawn(role, *bus.flags, *flags, "--metrics", f"127.0.0.1:{ports[role]}")
    world.deploy("web", 2)
    wait_for(
        lambda: any(world.hosts()) and "fleetscale_pool_held" in str(list(scrape([ports["audit"]]))), "a bound pod"
    )

    def finds_one(query):
        least = 0 if any(name in query for name in QUIET) else 1
        found = f"(count({query}) or vector(0)) >= bool {least}"
        return {"expr": found, "eval_time": "2m", "exp_samples": [{"labels": "{}", "value": 1}]}

    case = {
        "interval": "1m",
        "input_series": list(scrape(ports.values())),
        "promql_expr_test": list(map(finds_one, QUERIES)),
    }
    with needing_stack():
        command = [promtool(), "test", "rules", write_json(tmp_path / "test.yaml", {"tests": [case]})]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
