"""Commands that read an audit directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import orjson

from pipeline.cli import options, render
from pipeline.cli.options import flag
from pipeline.cli.terminal import emit, progress, say, table, warn
from pipeline.model.base import Fault, Json, plural

if TYPE_CHECKING:
    from pipeline.audit.replay import Replay

directory = click.argument("directory", type=options.PATH, metavar="DIR")


@contextmanager
def replaying(path: Path, window: Json) -> Iterator[Replay]:
    from pipeline.audit.archive import fetched
    from pipeline.audit.replay import Replay, Window
    from pipeline.engine import tune_collector

    tune_collector()
    with fetched(path, window.get("since") or 0) as local, progress("reading") as report:
        yield Replay(local, Window(**{name: value for name, value in window.items() if value is not None}), report)


def _show_verified(result: Json) -> None:
    say(f"The chain is whole: {result['entries']} entries in {plural(result['files'], 'file')}, head {result['head']}")
    say(f"Recomputed and equal byte for byte: {plural(result['matched'], 'event')}")
    if result["signed"] or result["refused"]:
        say(f"Records: {result['signed']} validly signed, {result['unsigned']} unsigned, {result['refused']} refused")
    if result["not_stored"]:
        say(f"Recomputed but not stored here (at a gap, or at the start or end): {result['not_stored']}")
    if result["not_recomputed"]:
        say(
            "Stored but not recomputed (their input is not here, or another engine version "
            f"made them): {result['not_recomputed']}"
        )
    for note in result["notes"]:
        say(f"Note: {note}")


@click.command()
@directory
@click.option("--verify", is_flag=True, help="Check the hash chain, and compare every event with a recomputation.")
@flag("--head", metavar="HASH", help="With --verify: a head kept elsewhere, which the chain must contain.")
@click.option("--config", "config_path", metavar="FILE", help="Show what this config would have decided differently.")
@click.option("--totals", "with_totals", is_flag=True, help="With --config and -o json or yaml: end with the totals.")
@options.window
@options.output
def replay(
    directory: Path,
    verify: bool,
    head: str | None,
    config_path: str | None,
    with_totals: bool,
    output: str,
    **window: Any,
) -> None:
    """Recompute the decisions in an audit directory, one file of it, or an archive.

    \b
    Examples:
      fleetscale replay fleetscale-data --verify
      fleetscale replay s3://audit/fleetscale --verify --since 2027-01-01T00:00:00Z
      fleetscale replay fleetscale-data --config lower-max.yaml --cluster prod-east
    """
    from pipeline.audit import verify as verifying
    from pipeline.audit import what_if
    from pipeline.inputs.config_file import load_config

    if config_path and (verify or head):
        raise click.UsageError("--verify checks the recorded config's decisions; run --config on its own")
    with replaying(directory, window) as log:
        if verify or head:
            emit(asdict(verifying.verify(log, head)), output, _show_verified)
            return
        if config_path:
            rows, totals = 0, what_if.Totals()
            for row in what_if.differences(log, load_config(config_path), totals):
                emit(row, output, render.what_if_row)
                rows += 1
            if output == "table" or with_totals:
                emit({"totals": totals.rows()}, output, render.what_if_totals)
            (say if output == "table" else warn)(f"{plural(rows, 'decision')} would have differed. {what_if.LIMIT}")
        else:
            for event in log.events("decision", "admission", "gang"):
                emit(event, output, lambda event: say(f"{render.event_line(event)}  [{event['id']}]"))
    for note in log.notes:
        warn(note)


@click.command()
@directory
@options.window
@options.output
def compare(directory: Path, output: str, **window: Any) -> None:
    """Set a dry run's decisions beside what really happened.

    \b
    Example:
      fleetscale compare fleetscale-data --since 2027-01-01T00:00:00Z
    """
    from pipeline.audit.compare import compare

    with replaying(directory, window) as log:
        result = compare(log)
    emit(result, output, render.comparison)
    for note in log.notes:
        warn(note)


@click.command()
@directory
@flag("--to", type=options.PATH, required=True, help="The directory for the Parquet files.")
@options.window
def export(directory: Path, to: Path, **window: Any) -> None:
    """Write an audit directory's events as Parquet, one table per kind. Run again, it adds only what is new.

    \b
    Example:
      fleetscale export fleetscale-data --to parquet
    """
    from pipeline.audit.export import export

    with replaying(directory, window) as log:
        rows = export(log, to)
    table(("TABLE", "NEW ROWS"), [(to / f"{kind}.parquet", count) for kind, count in rows.items()])


@click.command()
@flag("--to", type=options.PATH, required=True, help="The directory for the schema files.")
def schemas(to: Path) -> None:
    """Write each topic's JSON Schema."""
    from pipeline.audit.schemas import topic_schemas
    from pipeline.model.events import SCHEMA_VERSION

    try:
        to.mkdir(parents=True, exist_ok=True)
        for topic, schema in topic_schemas().items():
            path = to / f"{topic}.v{SCHEMA_VERSION}.json"
            path.write_bytes(orjson.dumps(schema, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
            say(str(path))
    except OSError as error:
        raise Fault(f"{to}: cannot write: {error.strerror}") from None


COMMANDS = (replay, compare, export, schemas)
