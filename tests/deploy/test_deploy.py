"""The chart, the compose file, the alert rules and the package, as far as they can be run without containers."""

import re
import shutil
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest
import urllib3
import yaml
from prometheus_client import REGISTRY

from pipeline import __version__, gauges
from pipeline.inputs.config_file import load_config
from pipeline.model.names import OUR_CONTROLLER
from pipeline.sim.manifests import KUEUE
from tests.conftest import fleetscale, json_lines, needing_stack, write_json
from tests.stack.install import DEPLOY_TOOLS, conda_bin, promtool
from tests.stack.processes import Process, free_port, wait_for
from tests.world import pool_config

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT} | options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tools():
    with needing_stack():
        return conda_bin(DEPLOY_TOOLS)


def get(port, path):
    return urllib3.request("GET", f"http://127.0.0.1:{port}/{path}", retries=False)


def test_alert_rules_are_valid_and_name_real_metrics_and_runbooks():
    with needing_stack():
        program = promtool()
    run(program, "check", "rules", "deploy/alerts.yaml")
    run(program, "test", "rules", "tests/deploy/alerts_test.yaml")
    rules = (ROOT / "deploy/alerts.yaml").read_text()
    gauges.show_as_metrics(tuple)
    assert {name.removesuffix("_total") for name in re.findall(r"fleetscale_\w+", rules)} <= {
        m.name for m in REGISTRY.collect()
    }
    assert all(name in (ROOT / "docs/operations.md").read_text() for name in re.findall(r"alert: (\w+)", rules))


def test_the_example_config_loads_and_the_chart_has_this_version():
    assert load_config(str(ROOT / "deploy/config.example.yaml")).cluster("prod-west").pools["gpu"].max == 8
    assert yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize("flags", [("--api-versions", "security.openshift.io/v1"), ("--set", "openshift=true")])
def test_on_openshift_the_chart_fixes_no_user_or_group(tools, flags):
    values = "kafka.servers=kafka:9092,hub.enabled=true,cluster.name=east,actuate.enabled=true"
    rendered = run(tools / "helm", "template", "fs", "deploy/chart", "--set", values, *flags)
    assert (rendered.count("runAsNonRoot: true"), re.findall("runAsUser|fsGroup", rendered)) == (4, [])


@pytest.mark.parametrize(
    ("values", "signs"),
    [("signing=null,audit.replicas=null,actuate.replicas=null", True), ("signing.enabled=false", False)],
)
def test_the_chart_signs_unless_told_not_to_even_with_the_values_of_0_1_0(tools, values, signs):
    values += ",kafka.servers=kafka:9092,hub.enabled=true,cluster.name=east,actuate.enabled=true"
    rendered = run(tools / "helm", "template", "fs", "deploy/chart", "--set", values)
    assert ("--signing-key-file" in rendered, "kind: Secret" in rendered, rendered.count("replicas: 2")) == (
        signs,
        signs,
        3,
    )


def test_the_charts_key_outlasts_an_upgrade_and_a_second_rendering(tools, k8s):
    flags = "deploy/chart", "--set", "kafka.servers=kafka:9092,cluster.name=east", "-n", "keyed"

    def key_after(*command):
        run(tools / "helm", *command, "--kubeconfig", k8s.kubeconfig)
        k8s.kubectl("delete", "deployments", "--all", "-n", "keyed")  # No kubelet could run their pods.
        return k8s.kubectl("get", "secret", "keyed-signing", "-n", "keyed", "-o", "jsonpath={.data.key}")

    first = key_after("install", "keyed", *flags, "--create-namespace")
    assert len(b64decode(first)) == 48
    assert key_after("upgrade", "keyed", *flags) == key_after("uninstall", "keyed", "-n", "keyed") == first
    with pytest.raises(Exception, match="immutable"):
        k8s.kubectl(
            "apply", "-f", "-", stdin=run(tools / "helm", "template", "keyed", *flags, "-s", "templates/signing.yaml")
        )
    assert key_after("install", "keyed", *flags) == first
    key_after("uninstall", "keyed", "-n", "keyed")


def test_the_charts_commands_close_the_loop_with_exactly_its_permissions(tools, world, bus, spawn, tmp_path):
    cluster = world.cluster
    cluster.define_kueue()
    cluster.create(
        {
            "apiVersion": KUEUE,
            "kind": "AdmissionCheck",
            "metadata": {"name": "capacity"},
            "spec": {"controllerName": OUR_CONTROLLER},
        }
    )
    world.add_pool("general", 0)
    config = {
        "pool_label": "pool",
        "policy": {"idle_after": "2s", "admission_checks": ["capacity"]},
        "pools": {"general": pool_config("general")},
    }
    target = {
        "namespace": "default",
        "apiGroup": "cluster.x-k8s.io",
        "resource": "machinedeployments",
        "names": ["general"],
    }
    values = write_json(
        tmp_path / "values.yaml",
        {
            "kafka": {"servers": bus.kafka.servers, "topicPrefix": bus.prefix},
            "hub": {"enabled": True},
            "audit": {"tokenSecret": "token", "deleteAfter": "90d"},
            "cluster": {"name": "east", "config": config},
            "actuate": {"enabled": True, "scaleTargets": [target]},
        },
    )
    run(tools / "helm", "lint", "--strict", "deploy/chart", "-f", values)
    rendered = run(tools / "helm", "template", "fs", "deploy/chart", "-f", values, "-n", "fleet")
    cluster.create(
        {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": "fleet", "labels": {"pod-security.kubernetes.io/warn": "restricted"}},
        }
    )
    # No kubelet could run the pods, and they would be demand.
    cluster.kubectl(
        "apply", "--warnings-as-errors", "-f", "-", stdin=re.sub(r"(?m)^  replicas: \d+", "  replicas: 0", rendered)
    )

    objects = {(obj["kind"], obj["metadata"]["name"]): obj for obj in yaml.safe_load_all(rendered) if obj}
    (tmp_path / "config.yaml").write_text(objects["ConfigMap", "fs-config"]["data"]["config.yaml"])
    (tmp_path / "key").write_bytes(b64decode(objects["Secret", "fs-signing"]["data"]["key"]))
    assert [
        objects[key]["spec"]["replicas"] for key in (("Deployment", "fs-actuate"), ("StatefulSet", "fs-audit"))
    ] == [2, 2]
    roles = {}
    for kind, role in (
        ("Deployment", "agents"),
        ("StatefulSet", "audit"),
        ("Deployment", "watch"),
        ("Deployment", "actuate"),
    ):
        spec, port, env = objects[kind, f"fs-{role}"]["spec"]["template"]["spec"], free_port(), {}
        local = {
            "0.0.0.0:9470": str(port),
            "0.0.0.0:8470": "0",
            "/etc/fleetscale/config/": "",
            "/etc/fleetscale/signing/": "",
            "/data/": "",
        }
        arguments = spec["containers"][0]["args"]
        for theirs, ours in local.items():
            arguments = [argument.replace(theirs, ours) for argument in arguments]
        if account := spec.get("serviceAccountName"):
            token = cluster.kubectl("create", "token", account, "-n", "fleet").strip()
            env["KUBECONFIG"] = str(cluster.write_kubeconfig(tmp_path / role, {"token": token}))
            assert (
                "FAIL" not in fleetscale("doctor", "--role", role, "--config", tmp_path / "config.yaml", env=env).stdout
            )
        roles[port] = spawn(*arguments, env=env)
    wait_for(
        lambda: all(get(port, "readyz").status == 200 for port in roles),
        "readiness",
        ignoring=urllib3.exceptions.HTTPError,
    )
    assert (
        "may not"
        in fleetscale(
            "doctor", "--config", tmp_path / "config.yaml", "--kubeconfig", tmp_path / "watch", status=1
        ).stdout
    )

    world.submit("train", 1)
    assert wait_for(lambda: world.answer("train"))["state"] == "Ready"
    cluster.kubectl("delete", "workloads", "train")
    wait_for(lambda: world.sizes["general"] == [0, 1, 0], "the node to go again")
    metrics = "".join(get(port, "metrics").data.decode() for port in roles)
    for series in (
        "lag_records",
        "watch_up",
        "pool_nodes",
        "decision_latency_seconds_count",
        "actuations_total",
        "audit_used_ratio",
    ):
        assert f"\nfleetscale_{series}" in metrics
    assert 'fleetscale_cluster_signed{cluster="east"} 1.0' in metrics
    assert "holderIdentity" in cluster.kubectl("get", "lease", "fleetscale-actuator", "-n", "fleet", "-o", "json")
    assert {line["level"] for process in roles.values() for line in json_lines(process.output())} == {"info"}


def test_the_compose_files_commands_run_as_processes(tools, kafka, spawn, tmp_path):
    program = next(
        path
        for path in (tools / "docker-compose", *tools.parent.glob("lib*/docker/cli-plugins/docker-compose"))
        if path.exists()
    )
    services = yaml.safe_load(run(program, "config"))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    port = free_port()
    local = {
        "kafka:19092": kafka.servers,
        "0.0.0.0:6443": "0",
        "0.0.0.0:8470": str(port),
        "^fleet$": "127.0.0.1",
        "^/(fleet|data)": str(tmp_path),
    }

    def localised(text):
        return next((re.sub(pattern, new, text) for pattern, new in local.items() if re.search(pattern, text)), text)

    for name in ("fleet", "agents", "watch", "actuate", "audit"):
        spawn(
            *map(localised, services[name]["command"]),
            env={k: localised(v) for k, v in services[name]["environment"].items()},
        )
        wait_for((tmp_path / "kubeconfig").exists, "the simulated fleet")
    wait_for(
        lambda: (
            {e["cluster"] for e in kafka.events("fleetscale.actuations") if e["outcome"] == "applied"} == {"shop", "ml"}
        ),
        "resizes",
    )
    token = {"FLEETSCALE_TOKEN": services["audit"]["environment"]["FLEETSCALE_TOKEN"]}
    wait_for(
        lambda: "did you mean general" in fleetscale("explain", "--server", f"127.0.0.1:{port}", env=token).stdout,
        "the typo",
    )
    (status,) = json_lines(fleetscale("status", "--server", f"127.0.0.1:{port}", "-o", "json", env=token).stdout)
    assert {cluster["signed"] for cluster in status["clusters"]} == {True}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_works(source, bus, story, tmp_path):
    project = tmp_path / "project"
    for name in ("pipeline", "agents"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/fleetscale"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "-w", tmp_path, project)
        run(pip, "install", *tmp_path.glob("*.whl"))
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Add"],
        ):
            run("git", *step, cwd=project)
        run(pip, "install", f"git+{project.as_uri()}")
    shutil.rmtree(project)
    assert "applied: raised general" in run(command, "demo", cwd=tmp_path)
    run(command, "watch", *bus.flags, *story, cwd=tmp_path)
    port = free_port()
    roles = [
        Process([command, *arguments, *bus.flags], tmp_path / "log", cwd=tmp_path)
        for arguments in (["agents"], ["audit", "--listen", port])
    ]
    try:
        wait_for(
            lambda: bus.events("decisions") and b"prod-east" in get(port, "").data,
            "the dashboard",
            ignoring=urllib3.exceptions.HTTPError,
        )
        assert {get(port, path).status for path in ("static/style.css", "library/htmx.js", "library/plotly.js")} == {
            200
        }
    finally:
        for role in roles:
            role.kill()
