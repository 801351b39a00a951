"""Saves and loads a shard: zstd-compressed JSON lines, so that neither needs a second copy in memory."""

import io
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice

import orjson
import zstandard
from pydantic import TypeAdapter

from pipeline.engine import migrations
from pipeline.engine.cluster import Cluster
from pipeline.engine.memory import Link, Memory
from pipeline.engine.output import ENGINE_VERSION
from pipeline.engine.shard import Shard
from pipeline.model.base import MALFORMED, Json
from pipeline.model.config import LoggedConfig
from pipeline.model.tables import Tables

VERSION = 2
_LINE_CHANGES = 2000


class BadCheckpoint(ValueError):
    pass


class NewerCheckpoint(Exception):
    pass


@cache
def _state_reader() -> TypeAdapter[tuple[Link, Memory]]:
    return TypeAdapter(tuple[Link, Memory])


def _lines(shard: Shard) -> Iterator[Json]:
    yield {
        "schema": VERSION,
        "engine": ENGINE_VERSION,
        "next_offset": shard.next_offset,
        "spent_permits": shard.spent_permits,
    }
    for name, cluster in shard.clusters.items():
        yield {"cluster": name, "state": (cluster.link, cluster.memory)}
        for epoch, tables in {"": cluster.tables, **cluster.staged}.items():
            yield {"tables": epoch, "expendable_cutoff": tables.expendable_cutoff}
            changes = tables.as_changes()
            while part := list(islice(changes, _LINE_CHANGES)):
                yield {"changes": part}
    yield {"end": True}


def dump(shard: Shard) -> bytes:
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj()
    parts = [compressor.compress(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)) for line in _lines(shard)]
    return b"".join([*parts, compressor.flush()])


def _parse(data: bytes, only: Container[str] | None) -> Iterator[Json]:
    is_wanted = True
    for line in io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(data), 2**20):
        if is_wanted or line.startswith((b'{"cluster"', b'{"end"')):
            entry = orjson.loads(line)
            is_wanted = only is None or "cluster" not in entry or entry["cluster"] in only
            if is_wanted:
                yield entry


def load(data: bytes, shard: Shard | None = None, only: Container[str] | None = None) -> Shard:
    """With `only`, other clusters are passed over."""
    try:
        return _read(_parse(data, only), shard or Shard())
    except (*MALFORMED, StopIteration, NameError, zstandard.ZstdError) as error:
        raise BadCheckpoint(f"the checkpoint cannot be read: {error!r:.200}") from None


def engine_of(data: bytes) -> int | None:
    """The version of the engine that saved it, if it says."""
    with suppress(*MALFORMED, StopIteration, zstandard.ZstdError):
        return int(next(_parse(data, None))["engine"])
    return None


def _read(lines: Iterator[Json], shard: Shard) -> Shard:
    header = next(lines)
    if header["schema"] > VERSION:
        raise NewerCheckpoint(
            f"a checkpoint has format {header['schema']}, and this release reads up to {VERSION}; upgrade"
        )
    shard.next_offset, shard.clusters = header["next_offset"], {}
    shard.spent_permits = header.get("spent_permits", [])
    while "end" not in (line := next(lines)):
        if "cluster" in line:
            cluster = shard.clusters[line["cluster"]] = Cluster(line["cluster"])
            if header["schema"] == 1:
                migrations.state_from_format_1(line["state"][1])
            cluster.link, cluster.memory = _state_reader().validate_python(line["state"])
            if header["schema"] == 1 and cluster.can_decide:
                cluster.link.fresh_at = cluster.link.ts
            cluster.config = LoggedConfig.model_validate(cluster.link.config)
        elif "tables" in line:
            tables = Tables(line["expendable_cutoff"])
            if line["tables"]:
                cluster.staged[line["tables"]] = tables
            else:
                cluster.tables = tables
        else:
            tables.apply(line["changes"])
    for cluster in shard.clusters.values():
        cluster.tables.forget_news()
        if header["schema"] == 1:
            migrations.nodes_from_format_1(cluster)
    return shard
