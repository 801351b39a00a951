"""Commands for setting up."""

import sys
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import options
from pipeline.cli.ask import FILE
from pipeline.cli.options import flag
from pipeline.cli.terminal import emit, say, say_wrapped, table, warn
from pipeline.model.base import Fault, Json, plural

if TYPE_CHECKING:
    from pipeline.transport.access import Access


@click.command()
@click.argument("files", nargs=-1, type=FILE, metavar="[FILE]...")
@options.kubeconfig
@options.contexts
@options.cluster
@flag("--pool-label", metavar="KEY", help="The label that names a node's pool, if it is not a well-known one.")
@click.option(
    "--groups",
    type=FILE,
    metavar="FILE",
    help="Auto Scaling groups or MachineDeployments, whose Cluster Autoscaler tags or annotations give templates.",
)
def init(
    files: tuple[str, ...],
    kubeconfig: str | None,
    contexts: tuple[str, ...],
    cluster: str | None,
    pool_label: str | None,
    groups: str | None,
) -> None:
    """Print a starting config for live clusters or a snapshot.

    \b
    Examples:
      fleetscale init --context prod-east --context prod-west > config.yaml
      aws autoscaling describe-auto-scaling-groups | fleetscale init --groups -
    """
    from pipeline.cli.sources import each_cluster
    from pipeline.explain.starter import Starter
    from pipeline.inputs.config_file import Config
    from pipeline.inputs.node_groups import read_node_groups

    starter = Starter(pool_label, warn, read_node_groups(groups) if groups else [])
    only_context = contexts[0] if cluster and contexts else None
    each_cluster(
        files,
        Config(),
        kubeconfig,
        contexts,
        cluster,
        None,
        lambda own, _: starter.add(own, only_context),
        for_init=starter.see,
    )
    sys.stdout.write(starter.text(top_level=bool(files)))


@click.command()
@options.clusters
@flag("--role", type=click.Choice(["watch", "actuate", "all"]), default="all", help="Check only this role's rights.")
@options.signing_key
@options.lease_namespace
@options.kafka(required=False)
def doctor(access: Access | None, role: str, **flags: Any) -> None:
    """Check the config, permissions, Kafka and actuators, and say how to fix each failure. Changes nothing.

    \b
    Example:
      fleetscale doctor --config config.yaml --kafka kafka:9092
    """
    from pipeline.hosts.doctor import examine
    from pipeline.telemetry import configure_logging

    configure_logging("text", False)
    failures = 0
    for finding in examine(access, role, **flags):
        failures += finding.state == "FAIL"
        say_wrapped(finding.text, f"{finding.state:<5}")
        if finding.fix:
            say_wrapped(finding.fix, "     fix: ")
    if failures:
        raise Fault(f"{plural(failures, 'check')} failed")


def _show_needs(needs: Json) -> None:
    settings = {
        name: " ".join(f"{key}={value}" for key, value in spec["configs"].items())
        for name, spec in needs["topics"].items()
    }
    table(
        ("TOPIC", "PARTITIONS", "REPLICAS", "SETTINGS"),
        [
            (name, spec["num_partitions"], spec["replication_factor"], settings[name])
            for name, spec in needs["topics"].items()
        ],
    )
    say()
    table(("ROLE", "OPERATION", "RESOURCE", "NAME"), [list(acl.values()) for acl in needs["acls"]])


@click.command()
@click.option("--print", "only_print", is_flag=True, help="Only print the topics, the group and each role's ACLs.")
@flag(
    "--partitions",
    type=click.IntRange(1, 10_000),
    default=12,
    show_default=True,
    help="Fixed for good: it bounds the number of workers.",
)
@options.output
@options.kafka(required=False)
def topics(access: Access | None, only_print: bool, partitions: int, output: str) -> None:
    """Create the Kafka topics, or print them with each role's ACLs.

    \b
    Examples:
      fleetscale topics --kafka kafka:9092 --partitions 24
      fleetscale topics --print -o yaml
    """
    from pipeline.telemetry import configure_logging
    from pipeline.transport.access import Access
    from pipeline.transport.control import Control
    from pipeline.transport.topics import acls, topic_specs

    if only_print or access is None:
        access = Access("", click.get_current_context().params["topic_prefix"])
        emit({"topics": topic_specs(access, partitions, brokers=3), "acls": acls(access)}, output, _show_needs)
        return
    configure_logging("text", False)
    say(
        f"The topics {access.prefix}* exist, with "
        f"{plural(Control(access, 'agents', partitions).partitions, 'partition')} for the "
        "log."
    )


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    \b
    Example:
      eval "$(fleetscale completion bash)"
    """
    from click.shell_completion import shell_complete

    shell_complete(
        click.get_current_context().find_root().command, {}, "fleetscale", "_FLEETSCALE_COMPLETE", f"{shell}_source"
    )


COMMANDS = (init, doctor, topics, completion)
