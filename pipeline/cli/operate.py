"""Commands for the person on call."""

import getpass
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import orjson

from pipeline.cli import options
from pipeline.cli.options import flag
from pipeline.cli.terminal import say, warn
from pipeline.model.base import InputError, plural
from pipeline.model.pauses import EVERY, Switch, unknown_name
from pipeline.model.times import format_time

if TYPE_CHECKING:
    from pipeline.transport.access import Access

data = flag(
    "--data",
    type=options.PATH,
    default=options.DEFAULT_DATA,
    show_default=True,
    help="Without --kafka: the directory of fleetscale run.",
)
by = flag("--by", default=getpass.getuser, help="Who is asking, for the audit log.  [default: your login]")
scope = options.together(
    flag("--cluster", metavar="NAME", default=EVERY, help="Only this cluster."),
    flag("--pool", metavar="NAME", default=EVERY, help="Only this pool."),
    click.option("--force", is_flag=True, help="Accept a cluster or pool that the pipeline does not know yet."),
    by,
    data,
    options.kafka(required=False),
)


def _check_names(switch: Switch, rosters: dict[str, list[str]], force: bool) -> None:
    if force or switch.cluster == switch.pool == EVERY:
        return
    if not rosters:
        warn("the pipeline has reported no cluster yet, so the names are not checked")
    elif problem := unknown_name(switch, rosters):
        raise InputError(f"{problem} Nothing was changed; for one that is still to come, add --force")


def _switch(
    paused: bool,
    duration: int | None,
    cluster: str,
    pool: str,
    force: bool,
    by: str,
    data: Path,
    access: Access | None,
) -> None:
    now = time.time_ns() // 1_000_000
    switch = Switch(cluster, pool, paused, now, None if duration is None else now + duration, by[:200])
    if access:
        from pipeline.transport.clients import Writer
        from pipeline.transport.control import Control

        _check_names(switch, Control(access, "operator").rosters, force)
        writer = Writer(access)
        writer.send("control", 0, switch.key, orjson.dumps(switch.as_json()))
        writer.finish()
    else:
        from pipeline.hosts.mailbox import post, read_rosters

        _check_names(switch, read_rosters(data), force)
        post(data, switch.as_json())
    where = f"{'every pool' if pool == EVERY else f'pool {pool}'} of {'every cluster' if cluster == EVERY else cluster}"
    say(
        f"{'Paused' if paused else 'Resumed'} acting on "
        f"{where}{f' until {format_time(switch.until)}' if switch.until else ''}. fleetscale status "
        "shows each pool's mode."
    )


@click.command()
@flag("--for", "duration", type=options.DURATION, help="Resume by itself after this long.")
@scope
def pause(duration: int | None, **scope: Any) -> None:
    """Stop acting, for the fleet, a cluster or a pool. Decisions go on as a dry run.

    \b
    Example:
      fleetscale pause --kafka kafka:9092 --cluster prod-east --pool gpu --for 2h
    """
    _switch(True, duration, **scope)


@click.command()
@scope
def resume(**scope: Any) -> None:
    """Act again, for the fleet, a cluster or a pool."""
    _switch(False, None, **scope)


@click.command()
@click.argument("cluster")
@data
@options.kafka(required=False)
def retire(cluster: str, data: Path, access: Access | None) -> None:
    """Drop a cluster's state and its pinned keys, and close its open diagnoses. Stop its watcher first.

    \b
    Example:
      fleetscale retire old-staging --kafka kafka:9092
    """
    from pipeline.hosts.mailbox import post
    from pipeline.hosts.parts import retire_record
    from pipeline.inputs.config_file import checked_cluster_name
    from pipeline.transport.clients import Writer
    from pipeline.transport.control import Control, permit_entry

    checked_cluster_name(cluster)
    if access:
        partition, record = Control(access, "operator").partition(cluster), retire_record(cluster)
        # The permit must be there before the agents meet the record.
        for entry in (("control", 0, *permit_entry(record)), ("changes", partition, cluster, record)):
            writer = Writer(access)
            writer.send(*entry)
            writer.finish()
    else:
        post(data, {"schema": 1, "kind": "retire", "cluster": cluster})
    say(f"Retired {cluster}. A watcher that still runs under that name will bring it back.")


@click.command()
@options.clusters
@by
def release(
    config_path: str | None, kubeconfig: str | None, contexts: tuple[str, ...], cluster: str | None, by: str
) -> None:
    """Answer Ready to every Workload that waits on our admission checks.

    This is the way out while the pipeline is down. It needs only the cluster.

    \b
    Example:
      fleetscale release --config config.yaml --context prod-east
    """
    from pipeline.actuate.kueue import release_all
    from pipeline.hosts.service import find_targets
    from pipeline.inputs.config_file import load_config

    config = load_config(config_path)
    for target in find_targets(config, kubeconfig, contexts, cluster):
        if not (checks := config.cluster(target.name).policy.admission_checks):
            raise InputError(f"the config names no admission_checks for {target.name}; pass the pipeline's --config")
        released = release_all(target.api, checks, by)
        say(
            f"{target.name}: released "
            f"{plural(len(released), 'Workload')}{': ' if released else ''}{', '.join(released)}"
        )


COMMANDS = (pause, resume, retire, release)
