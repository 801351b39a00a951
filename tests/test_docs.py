"""The manual's commands, queries, configs, links and codes are real."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import duckdb
import orjson
import pytest

from pipeline.cli.main import cli
from pipeline.diagnose.message_rules import CLASSES
from pipeline.diagnose.workload_cause import MESSAGE_RULES
from pipeline.inputs.config_file import load_config
from pipeline.model.config import Policy, PoolConfig
from pipeline.sim import manifests
from tests.builders import disruption_budget, fixture_text, node, owned_by, pod, pods
from tests.conftest import fleetscale, json_lines, write_json
from tests.stack.processes import FLEETSCALE, wait_for

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(language, text=MANUAL):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def page_text(name):
    return (ROOT / "docs" / name).read_text()


def transcripts(text=MANUAL):
    """Each `console` block, as the arguments after `$ fleetscale` and the lines that the command printed."""
    for block in blocks("console", text):
        command, *lines = block.splitlines()
        yield shlex.split(command.removeprefix("$ fleetscale").partition(">")[0]), lines


def missing_from(output, lines):
    """The shown lines that the output lacks, however it is wrapped."""
    flowing = " ".join(output.split())
    return [line for line in lines if line != "..." and " ".join(line.split()) not in flowing]


def write_list(path, objects):
    return write_json(path, {"apiVersion": "v1", "kind": "List", "items": objects})


def shell(script, folder, **env):
    path = f"{Path(FLEETSCALE).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path, **env},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, script + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, story):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "snapshot.json").write_text(fixture_text("snapshot"))
    (folder / "config.yaml").write_text("pool_label: pool\npools: {general: {max: 8}}\n")
    fleetscale("run", *story, "--data", folder / "fleetscale-data")
    fleetscale("export", folder / "fleetscale-data", "--to", folder / "parquet")
    return folder


@pytest.mark.parametrize("script", blocks("sh"), ids=lambda script: script.split("\n")[0][:50])
def test_commands_run(script, workspace):
    assert shell(script, workspace)


def test_the_readmes_path_to_a_dry_run_works_on_a_real_cluster(world, spawn, tmp_path):
    world.add_pool("general", 1)
    (script,) = blocks("sh cluster")
    *before, run = [line.partition("#")[0].strip() for line in script.splitlines()]
    env = {"KUBECONFIG": str(world.cluster.kubeconfig), "FLEETSCALE_LISTEN": "0"}
    shell("\n".join(before), tmp_path, **env)
    spawn(*run.split()[1:], env=env).wait_for_line("general: none at 1 (dry_run)")


def test_the_demo_tells_its_three_stories_as_the_manual_shows(demo):
    shown = [line[7:] for block in blocks("text demo") for line in block.splitlines()]
    assert missing_from(demo.text, shown) == []


def test_the_transcripts_use_real_commands_and_flags():
    for (name, *arguments), _ in transcripts():
        command = cli.get_command(click.Context(cli), name)
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("-")} <= flags


def test_the_example_of_a_scale_up_gives_what_it_shows(tmp_path, monkeypatch):
    text, web = page_text("sizing.md"), {"cpu": "1500m", "app": "web", "metadata": owned_by("Deployment", "web")}
    logs = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "logs", "namespace": "shop", "uid": "logs"},
        "spec": {"template": {"spec": manifests.pod_spec({"cpu": "200m"})}},
    }
    cluster = [logs]
    for name in ("small-1", "small-2"):
        daemon = pod(f"logs-{name}", "200m", on=name, metadata=owned_by("DaemonSet", "logs"))
        cluster += [node(name, "small"), daemon, *pods(f"web-{name}", 2, on=name, **web)]
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text(blocks("yaml config", text)[0])
    for (arguments, lines), pending in zip(transcripts(text), (9, 30), strict=True):
        write_list(Path(arguments[1]), cluster + pods("web", pending, **web))
        assert missing_from(fleetscale(*arguments).stdout, lines) == []


def test_the_example_of_a_drain_starts_as_it_shows(tmp_path):
    cluster = [disruption_budget("db", allowed=0, maxUnavailable=0)]
    for number in range(1, 7):
        name = f"general-{number}"
        cluster += [node(name, cpu="3920m"), pod(f"web-{number}", "900m", name, metadata=owned_by("Deployment", "web"))]
        if number not in (4, 5):
            cluster.append(pod(f"db-{number}", "500m", name, metadata=owned_by("Deployment", "db")))
    snapshot, config = write_list(tmp_path / "snapshot.json", cluster), tmp_path / "config.yaml"
    config.write_text(blocks("yaml config", page_text("tutorial.md"))[0])
    flags = "--cluster", "prod", "--config", config
    outputs = fleetscale("savings", snapshot, *flags), fleetscale("explain", "node/general-1", "-f", snapshot, *flags)
    for output, (_, (_heading, *lines)) in zip(outputs, transcripts(page_text("consolidation.md")), strict=True):
        assert missing_from(output.stdout, lines) == []


def test_classify_gives_what_the_manual_shows(tmp_path):
    (script,) = [script for script in blocks("sh") if "classify" in script]
    assert json_lines(shell(script, tmp_path)) == [orjson.loads(text) for text in blocks("json classified")]


def test_the_queries_give_what_happened(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    pending, _, gpus, boots, _, waits = (duckdb.sql(query).fetchall() for query in blocks("sql"))
    assert {row[:3] for row in pending} >= {
        ("shop", "no_pool_fits", 2),
        ("shop", "nominated", 1),
        ("ml", "new_node", 1),
    }
    assert [(row[1], 0 < row[4] < 1) for row in gpus] == [("gpu", True)]
    assert {row[1]: 0 < row[3] < 80 for row in boots} == {"general": True, "gpu": True, "highmem": True}
    assert [(row[2], 70 < row[5] < 90) for row in waits] == [("training", True)]


def test_the_query_for_savings_gives_the_demos(demo, tmp_path, monkeypatch):
    fleetscale("export", demo.data, "--to", tmp_path / "parquet")
    monkeypatch.chdir(tmp_path)
    saved = duckdb.sql(blocks("sql")[4]).fetchall()
    assert [(row[0], row[2] > 0, row[3] == round(0.19 * row[2], 2)) for row in saved] == [("shop", True, True)]


def test_the_query_for_costs_adds_up(story, tmp_path, monkeypatch):
    config = write_json(tmp_path / "priced.yaml", {"pool_label": "pool", "pools": {"general": {"price": 100}}})
    events = json_lines(
        fleetscale("run", *story[:2], "--config", config, "--data", tmp_path / "data", "-o", "json").stdout
    )
    fleetscale("export", tmp_path / "data", "--to", tmp_path / "parquet")
    monkeypatch.chdir(tmp_path)
    costs = {team: cost for team, _, cost in duckdb.sql(blocks("sql")[1]).fetchall() if cost}
    hours = sum(event["node_hours"] for event in events if event["kind"] == "usage" and event["pool"] == "general")
    assert {"shop", "unrequested"} <= costs.keys()
    assert sum(costs.values()) == pytest.approx(100 * hours, abs=0.05)


def test_the_plain_consumer_reads_decisions(bus, story, spawn):
    fleetscale("watch", *bus.flags, *story)
    spawn("agents", *bus.flags)
    wait_for(lambda: bus.events("diagnoses"))
    command = [sys.executable, "-c", blocks("python")[0], bus.kafka.servers, bus.prefix + "decisions"]
    assert (
        "prod-east general 7 7 pods of deployment/shop/web"
        in subprocess.run(command, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("text", blocks("yaml config"), ids=lambda text: "")
def test_configs_load(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    config = load_config(str(tmp_path / "config.yaml"))
    assert all(config.cluster(name).pools for name in config.cluster_names or ["any"])


def test_links_and_make_targets_exist():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
    assert set(re.findall(r"(?m)(?:`|^)make ([\w-]+)", MANUAL)) <= set(
        re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    )


def test_links_to_headings_find_them():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())]
    assert [
        f"{page.name}: {file}#{anchor}"
        for page, file, anchor in links
        if anchor not in anchors(page.parent / file if file else page)
    ] == []


def test_every_code_class_and_key_is_documented():
    source = "".join(
        path.read_text()
        for package in ("sizing", "engine", "actuate")
        for path in (ROOT / "pipeline" / package).rglob("*.py")
    )
    codes = re.findall(
        r'(?:Verdict\(\s*"\w+",|Reply\(\s*"\w+",|Limit\(|Stay\(|code ?= ?|"(?:applied|skipped|failed)",)\s*"(\w+)"',
        source,
    )
    names = {*codes, *CLASSES, *(code for code, _ in MESSAGE_RULES), *Policy.model_fields, *PoolConfig.model_fields}
    assert len(names) > 90
    assert {name for name in names if f"`{name}`" not in MANUAL} <= {"skipped"}
