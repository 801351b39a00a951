"""Commands that run the pipeline, whole or one role at a time."""

import logging
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import options, render
from pipeline.cli.options import flag
from pipeline.cli.terminal import emit, say
from pipeline.model.base import Fault, InputError, Json, Printable
from pipeline.model.times import HOUR

if TYPE_CHECKING:
    from collections.abc import Iterator

    from pipeline.audit.space import Limits
    from pipeline.hosts.service import Service, Target
    from pipeline.inputs.config_file import Config
    from pipeline.transport.access import Access
    from pipeline.web.view import FleetView

log = logging.getLogger(__name__)


def start_service(flags: Json) -> Service:
    from pipeline.hosts.service import Service
    from pipeline.telemetry import configure_logging

    configure_logging(flags["log_format"], flags["verbose"])
    service = Service()
    service.take_over_process()
    if flags["metrics"]:
        service.health.serve(flags["metrics"])
    return service


def serve_dashboard(view: FleetView, flags: Json) -> str | None:
    from pipeline.web.server import serve

    try:
        return serve(
            view,
            flags["listen"] or options.ADDRESS(options.DEFAULT_LISTEN),
            partial(options.dashboard_token, flags["token_file"]),
        )
    except Fault as error:
        if flags["listen"] or isinstance(error, InputError):
            raise
        log.warning("running without the dashboard: %s", error)
        return None


def _limits(service: Service, data: Path, flags: Json) -> Limits:
    """Also starts archiving, if that is asked for."""
    from pipeline.audit.archive import Archive
    from pipeline.audit.space import Limits

    if flags["delete_after"] is not None and flags["delete_after"] < HOUR:
        raise InputError("--delete-after: give at least 1h; to keep everything, leave it out")
    file_bytes = min(flags["file_size"], flags["max_size"] // 4)
    limits = Limits(file_bytes, flags["max_size"], flags["delete_oldest"], flags["delete_after"])
    if not flags["archive"]:
        return limits
    archive = Archive(flags["archive"])
    service.spawn(partial(archive.keep_up_with, data, service.stop))
    return replace(limits, may_delete=archive.has)


def _config(flags: Json) -> Config:
    from pipeline.inputs.config_file import load_config

    return load_config(flags["config_path"])


def _targets(config: Config, flags: Json) -> list[Target]:
    from pipeline.hosts.service import find_targets

    return find_targets(config, flags["kubeconfig"], flags["contexts"], flags["cluster"])


def _recorded(config: Config, flags: Json) -> Iterator[tuple[str, bytes]]:
    from pipeline.inputs.config_file import checked_cluster_name
    from pipeline.inputs.objects import read_entries
    from pipeline.inputs.recording import play

    return play(read_entries([flags["recording"]], checked_cluster_name(flags["cluster"] or "default")), config)


def show_event(event: Printable, output: str) -> None:
    from pipeline.model.events import event_bytes

    if output == "json":
        sys.stdout.buffer.write(event_bytes(event) + b"\n")
    else:
        emit(event, output, lambda event: say(render.event_line(event)))
    sys.stdout.flush()


@click.command()
@options.clusters
@options.recording
@flag(
    "--data", type=options.PATH, help=f"The journal's directory.  [default: {options.DEFAULT_DATA}; none with --from]"
)
@options.journal
@options.listen
@options.token_file
@options.output
@options.service
def run(data: Path | None, output: str, **flags: Any) -> None:
    """Run every role in one process, without Kafka.

    \b
    Examples:
      fleetscale run --config config.yaml --context prod-east --context prod-west
      fleetscale run --from recording.jsonl -o json
    """
    from pipeline.hosts.embedded import open_engine, run_live, run_recording
    from pipeline.web.recorder import keep_history
    from pipeline.web.view import FleetView

    service, config, view = start_service(flags), _config(flags), FleetView()
    with ExitStack() as stack:
        if flags["recording"]:
            data = data or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if flags["archive"]:
                raise InputError("--archive is for a run that goes on, and not for a recording")
            engine = stack.enter_context(open_engine(data, _limits(service, data, flags), view))
            if flags["listen"]:
                serve_dashboard(view, flags)
            run_recording(service, _recorded(config, flags), engine, lambda event: show_event(event, output))
            return
        data, targets = data or options.DEFAULT_DATA, _targets(config, flags)
        serve_dashboard(view, flags)
        engine = stack.enter_context(open_engine(data, _limits(service, data, flags), view))
        service.spawn(partial(keep_history, view, data, flags["delete_after"], service.stop))
        run_live(
            service,
            targets,
            flags["kubeconfig"],
            flags["config_path"],
            config,
            data,
            engine,
            view.pauses,
            lambda event: show_event(event, output),
        )


@click.command()
@options.clusters
@options.recording
@options.signing_key
@options.service
@options.kafka()
def watch(access: Access, **flags: Any) -> None:
    """Publish clusters' changes to Kafka.

    \b
    Example:
      fleetscale watch --kafka kafka:9092 --config config.yaml --context prod-east
    """
    from pipeline.hosts.kafka_watcher import publish_recording, run_watchers
    from pipeline.hosts.keys import Keys

    service, config = start_service(flags), _config(flags)
    if flags["recording"]:
        publish_recording(access, _recorded(config, flags))
    else:
        keys = Keys(flags["signing_key_file"])
        run_watchers(service, access, _targets(config, flags), flags["config_path"], config, keys)


@click.command()
@flag(
    "--session-timeout",
    type=options.DURATION,
    default="15s",
    show_default=True,
    help="How long a silent worker keeps its partitions.",
)
@flag(
    "--checkpoint-every",
    type=options.DURATION,
    default="60s",
    show_default=True,
    help="The least time between a partition's checkpoints.",
)
@options.service
@options.kafka()
def agents(access: Access, session_timeout: int, checkpoint_every: int, **flags: Any) -> None:
    """Run a Faust worker: tables, sizing and diagnosis.

    It needs no config. Start more workers to share the clusters.

    \b
    Example:
      fleetscale agents --kafka kafka:9092
    """
    from agents.worker import run_agents

    service = start_service(flags)
    run_agents(access, service.health, service.stop, session_timeout / 1000, checkpoint_every / 1000)


@click.command()
@options.clusters
@options.signing_key
@options.lease_namespace
@options.service
@options.kafka()
def actuate(access: Access, lease_namespace: str | None, **flags: Any) -> None:
    """Apply decisions to the pools that have an actuator, and answer Kueue.

    Start two: one acts, and the other stands by.

    \b
    Example:
      fleetscale actuate --kafka kafka:9092 --config config.yaml --context prod-east
    """
    from pipeline.hosts.kafka_actuator import run_actuators
    from pipeline.hosts.keys import Keys

    service, config = start_service(flags), _config(flags)
    targets, keys = _targets(config, flags), Keys(flags["signing_key_file"])
    run_actuators(service, access, targets, flags["kubeconfig"], flags["config_path"], config, keys, lease_namespace)


@click.command()
@flag("--data", type=options.PATH, default=options.DEFAULT_DATA, show_default=True, help="The audit directory.")
@options.journal
@options.listen
@options.token_file
@options.service
@options.kafka()
def audit(access: Access, data: Path, **flags: Any) -> None:
    """Store every topic in an audit directory, and serve the dashboard.

    \b
    Example:
      fleetscale audit --kafka kafka:9092 --data audit
    """
    from pipeline.audit.kafka_journal import KafkaJournal
    from pipeline.hosts.kafka_view import KafkaView
    from pipeline.hosts.sink import Sink
    from pipeline.transport.control import Control
    from pipeline.web.recorder import keep_history
    from pipeline.web.view import FleetView

    service, view = start_service(flags), FleetView(on_kafka=True)
    serve_dashboard(view, flags)
    with KafkaJournal(data, _limits(service, data, flags)) as journal:
        control = Control(access, "audit")
        history = partial(keep_history, view, data, flags["delete_after"])
        for work in (control.follow, KafkaView(access, control, view).follow, history):
            service.spawn(partial(work, service.stop))
        sink = Sink(service, access, control, journal)
        sink.run()
    sink.close()
    service.join(1)


@click.command()
@flag("--serve", is_flag=True, help="Serve the dashboard, and go on until interrupted.")
@flag("--data", type=options.PATH, help="Keep the journal here, to try replay and export on it.")
@options.listen
@options.token_file
@options.output
def demo(serve: bool, data: Path | None, output: str, **flags: Any) -> None:
    """Run a small simulated fleet through the real pipeline.

    \b
    Examples:
      fleetscale demo
      fleetscale demo --serve
    """
    from pipeline.cli.demo import Narrator
    from pipeline.sim.demo import run_demo
    from pipeline.web.view import FleetView

    service, view = start_service({"log_format": "text", "verbose": False, "metrics": None}), FleetView()
    logging.getLogger("pipeline").setLevel(logging.WARNING)
    if serve and (url := serve_dashboard(view, flags)):
        click.echo(f"The dashboard is at {url}; press Ctrl-C to stop.", err=True)
    if output != "table":
        run_demo(service, view, data, serve, lambda event: show_event(event, output), lambda cluster, text: None)
        return
    narrator = Narrator()
    run_demo(service, view, data, serve, narrator.event, narrator.scene)
    narrator.conclude(view)


@click.command(hidden=True)
@flag("--out", type=options.PATH, required=True, help="Where to write kubeconfig, config.yaml and signing-key.")
@flag("--listen", type=options.ADDRESS, default="127.0.0.1:0", help="The simulated API servers' address.")
@flag("--advertise", metavar="HOST", default="127.0.0.1", help="The host that the kubeconfig names.")
def simulate(out: Path, listen: tuple[str, int], advertise: str) -> None:
    """Serve the demo's simulated clusters, for roles that run as separate processes."""
    from pipeline.sim.demo import serve_fleet

    serve_fleet(start_service({"log_format": "text", "verbose": False, "metrics": None}), out, listen, advertise)


COMMANDS = (demo, run, watch, agents, actuate, audit, simulate)
