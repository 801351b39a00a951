"""Packs a cluster's heartbeats, which differ only in number, time and signature, into one entry for many."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import orjson
import zstandard

from pipeline.audit.store import Entry
from pipeline.model import signing, wire
from pipeline.model.base import Json
from pipeline.model.times import LATEST

MOST_IN_A_RUN = 900
_MOST_IN_A_SIGNED_RUN = 30  # An open run is written again at each beat, and signatures do not compress.
_LARGEST = 1000  # bytes of JSON
_FIELDS = {"schema", "type", "cluster", "epoch", "seq", "ts", "uid", "recording", "changes", "down"}


class Heartbeat(NamedTuple):
    record: Json
    seal: bytes


def look_at(data: bytes) -> tuple[int | None, Heartbeat | None]:
    """A record's time, and the record if it is a heartbeat that can be made again byte for byte."""
    try:
        record = orjson.loads(content := wire.unpack(data))
        if not isinstance(record, dict) or type(ts := record.get("ts")) is not int or not 0 <= ts <= LATEST:
            return None, None
        if len(content) > _LARGEST or record.get("changes") or not record.keys() <= _FIELDS:
            return ts, None
        is_plain = wire.read(content)["type"] == "changes" and orjson.dumps(record) == content
    except wire.BadRecord, orjson.JSONDecodeError:
        return None, None
    return ts, Heartbeat(record, signing.seal_on(data)) if is_plain else None


class Run:
    """Heartbeats of one cluster that follow one another."""

    def __init__(self, part: int, position: int, cluster: str, first: Heartbeat) -> None:
        self._part, self._position, self._cluster, self._first = part, position, cluster, first.record
        self._times: list[int] = [first.record["ts"]]
        self._seals = [b64encode(first.seal).decode()] if first.seal else []

    def extend(self, beat: Heartbeat) -> bool:
        expected = self._first | {"seq": self._first["seq"] + len(self._times), "ts": beat.record["ts"]}
        is_full = len(self._times) >= (_MOST_IN_A_SIGNED_RUN if self._seals else MOST_IN_A_RUN)
        if is_full or bool(beat.seal) != bool(self._seals) or [*beat.record.items()] != [*expected.items()]:
            return False
        self._times.append(beat.record["ts"])
        self._seals += [b64encode(beat.seal).decode()] if beat.seal else []
        return True

    def entry(self) -> Entry:
        run = {"first": self._first, "steps": [later - earlier for earlier, later in pairwise(self._times)]}
        body = zstandard.compress(orjson.dumps(run | ({"seals": self._seals} if self._seals else {})))
        return Entry(0, "beats", self._part, self._position, self._cluster, self._times[0], None, body)


def inputs_in(entry: Entry) -> Iterator[Entry]:
    """An `input` entry itself, or one for each heartbeat of a `beats` entry."""
    if entry.kind == "input":
        yield entry
        return
    run = orjson.loads(zstandard.decompress(entry.body))
    record, seals = run["first"] | {"seq": run["first"]["seq"] - 1}, iter(run.get("seals", ()))
    for step in (0, *run["steps"]):
        record |= {"seq": record["seq"] + 1, "ts": record["ts"] + step}
        yield entry._replace(kind="input", ts=record["ts"], body=wire.encode(record) + b64decode(next(seals, "")))
