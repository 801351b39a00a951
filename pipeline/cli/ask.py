"""Commands that answer a question and change nothing."""

import sys
import time
from pathlib import Path
from typing import Any

import click

from pipeline.cli import options, render
from pipeline.cli.history import replaying
from pipeline.cli.options import flag
from pipeline.cli.terminal import emit, say, warn, write_json
from pipeline.model.base import Fault, InputError, Json
from pipeline.model.times import SECOND, parse_time

FILE = click.Path(readable=False, allow_dash=True)

at_time = flag("--now", type=options.TIME, help="Set the clock, and read a recording only up to this time.")
of_server = flag("--server", metavar="URL", help="Ask a running pipeline about its whole fleet.")


@click.command()
@click.argument("files", nargs=-1, type=FILE, metavar="[FILE]...")
@options.clusters
@options.namespace
@options.output
@at_time
def plan(
    files: tuple[str, ...],
    config_path: str | None,
    kubeconfig: str | None,
    contexts: tuple[str, ...],
    cluster: str | None,
    namespace: str | None,
    output: str,
    now: int | None,
) -> None:
    """Size every pool once, from files or a live cluster.

    \b
    Examples:
      fleetscale plan --config config.yaml
      kubectl get nodes,pods,daemonsets -A -o json | fleetscale plan -
    """
    from pipeline.cli.sources import each_cluster
    from pipeline.explain.report import plan_document
    from pipeline.inputs.config_file import load_config

    def show(own: Any, _: object) -> None:
        document = plan_document(own, own.plan())
        if namespace:
            document["pods"] = [pod for pod in document["pods"] if pod["pod"].startswith(f"{namespace}/")]
        emit(document, output, render.plan)

    each_cluster(files, load_config(config_path), kubeconfig, contexts, cluster, now, show)


@click.command()
@click.argument("subject", required=False, metavar="[KIND/NAME]")
@flag(
    "-f",
    "--filename",
    "files",
    multiple=True,
    type=FILE,
    metavar="FILE",
    help="Read a snapshot or recording; - is stdin.",
)
@options.clusters
@options.namespace
@options.output
@click.option("-A", "--all-namespaces", is_flag=True, help="The default; accepted as kubectl's habit.")
@at_time
@of_server
@options.token_file
@flag("--data", type=options.PATH, default=options.DEFAULT_DATA, help="The audit directory, for --decision and --at.")
@flag("--decision", metavar="ID", help="Rebuild what stood behind a past decision.")
@flag("--at", type=options.TIME, help="Rebuild what was pending at a past time.")
def explain(
    subject: str | None,
    cluster: str | None,
    namespace: str | None,
    all_namespaces: bool,
    output: str,
    server: str | None,
    token_file: str | None,
    data: Path,
    decision: str | None,
    at: int | None,
    **source: Any,
) -> None:
    """Say why a pod, job or workload (or everything) is pending, or why a node is still here.

    \b
    Examples:
      fleetscale explain
      fleetscale explain job/train -n ml
      fleetscale explain node/ip-10-0-1-17
      fleetscale explain --server http://127.0.0.1:8470
      fleetscale explain --data fleetscale-data --at 2027-01-02T13:59:00Z
    """
    namespace = None if all_namespaces else namespace
    found: list[str] = []

    def show(document: Json) -> None:
        if document["found"]:
            if found and output == "table":
                say()
            found.append(document["cluster"])
            age = (int(time.time()) * SECOND - parse_time(document["as_of"])) // SECOND
            emit(document | {"subject": subject, "age_seconds": 0 if age == -1 else age}, output, render.explanation)

    if decision:
        _explain_decision(data, decision, output)
        return
    if server and at is None and not source["files"] and not source["contexts"]:
        from pipeline.cli.client import ask_server

        for document in ask_server(
            server,
            "explain",
            options.dashboard_token(token_file),
            subject=subject,
            namespace=namespace,
            cluster=cluster,
        )["clusters"]:
            show(document)
        if not found and not subject and output == "table":
            say("Nothing is pending in any cluster.")
    else:
        _explain_here(subject, namespace, cluster, data, at, source, show)
    if subject and not found:
        where = f" in namespace {namespace}" if namespace else ""
        rest = (
            "" if subject.lower().startswith(("node/", "nodes/", "no/")) else f"{where}, or has no pods and no Workload"
        )
        raise Fault(f"{subject} was not found{rest}")


def _explain_decision(data: Path, decision: str, output: str) -> None:
    from pipeline.audit.past import explain_decision

    with replaying(data, {}) as log:
        document = explain_decision(log, decision)
    emit(document, output, render.past_decision)


def _explain_here(
    subject: str | None, namespace: str | None, cluster: str | None, data: Path, at: int | None, source: Json, show: Any
) -> None:
    from pipeline.cli.sources import each_cluster
    from pipeline.explain.report import Subject, explain
    from pipeline.inputs.config_file import load_config

    about = Subject.parse(subject, namespace)
    if at is None:
        config = load_config(source["config_path"])
        each_cluster(
            source["files"],
            config,
            source["kubeconfig"],
            source["contexts"],
            cluster,
            source["now"],
            lambda own, startup: show(explain(own, about, startup)),
            for_explain=True,
        )
        return
    from pipeline.audit.past import clusters_at

    with replaying(data, {"cluster": cluster}) as log:
        clusters = clusters_at(log, at)
    for own in clusters:
        show(explain(own, about))


@click.command()
@click.argument("files", nargs=-1, type=FILE, metavar="[FILE]...")
@options.clusters
@options.output
@at_time
@of_server
@options.token_file
def savings(
    files: tuple[str, ...],
    config_path: str | None,
    kubeconfig: str | None,
    contexts: tuple[str, ...],
    cluster: str | None,
    output: str,
    now: int | None,
    server: str | None,
    token_file: str | None,
) -> None:
    """Show the nodes and money that could go, and what blocks more. It changes nothing.

    \b
    Examples:
      fleetscale savings
      kubectl get nodes,pods,daemonsets,pdb,pvc,pv -A -o json | fleetscale savings -
      fleetscale savings --server http://127.0.0.1:8470
    """
    if server and not files and not contexts:
        from pipeline.cli.client import ask_server

        for document in ask_server(server, "savings", options.dashboard_token(token_file), cluster=cluster)["clusters"]:
            emit(document, output, render.savings)
        return
    from pipeline.cli.sources import each_cluster
    from pipeline.explain.savings import savings_document
    from pipeline.inputs.config_file import load_config

    def show(own: Any, _: object) -> None:
        emit(savings_document(own), output, render.savings)

    each_cluster(files, load_config(config_path), kubeconfig, contexts, cluster, now, show)


@click.command()
@flag(
    "--server",
    metavar="URL",
    default=f"http://{options.DEFAULT_LISTEN}",
    show_default=True,
    help="The dashboard of run or audit.",
)
@options.token_file
@options.output
def status(server: str, token_file: str | None, output: str) -> None:
    """Show each cluster and pool of a running pipeline."""
    from pipeline.cli.client import ask_server

    emit(ask_server(server, "status", options.dashboard_token(token_file)), output, render.status)


@click.command()
@click.argument("file", default="-", type=FILE)
@flag(
    "--tier",
    type=click.Choice(["basic", "diagnostic"]),
    default="basic",
    help="diagnostic shows every admission check's message.",
)
def classify(file: str, tier: str) -> None:
    """Classify scheduler messages and Kueue Workloads, one JSON line for each line.

    \b
    Examples:
      echo '0/3 nodes are available: 3 Insufficient cpu.' | fleetscale classify
      kubectl get workloads -A -o json | jq -c '.items[]' | fleetscale classify
    """
    from pipeline.inputs.documents import display_name
    from pipeline.inputs.lines import classify_lines

    broken = 0
    interactive = file == "-" and not sys.stdin.seekable()
    for number, answer, problem in classify_lines(file, tier == "diagnostic"):
        if problem:
            broken += 1
            warn(f"{display_name(file)}:{number}: {problem}")
        write_json({"error": problem, "line": number} if problem else answer)
        if interactive:
            sys.stdout.buffer.flush()
    if broken:
        raise InputError(f"{broken} of the lines could not be read; the others were answered")


COMMANDS = (plan, explain, savings, status, classify)
