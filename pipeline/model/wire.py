"""The records of the `changes` log: zstd-compressed JSON. docs/events.md describes the fields."""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import cast

import orjson
import zstandard
from pydantic import ValidationError

from pipeline.model.base import Json
from pipeline.model.records import NAME_PATTERN, record_reader
from pipeline.model.signing import MOST_SEAL_BYTES, make_seal
from pipeline.model.times import MINUTE

VERSION = 1
BATCH_CHANGES = 500
MAX_RECORD_BYTES = 900_000  # under Kafka's and Faust's default of 1 MB
MAX_DECODED_BYTES = 4 * 2**20

_MOST_ERRORS_TO_LIST = 1000

# How often an actuator says that it is there.
PRESENCE_EVERY = 5 * MINUTE

# How often the engine repeats which nodes are marked for draining. The actuator unmarks them if it misses two.
MARKS_RENEWED_EVERY = 2 * MINUTE

WATCHER_TYPES = ("begin", "changes", "end", "trouble")
HUB_TYPES = ("retire", "reset")
RESET_PREFIX = "partition-"  # a reset is for no one cluster, and goes under this and its partition
CLUSTER_NAME = re.compile(NAME_PATTERN)


class BadRecord(ValueError):
    pass


def record(kind: str, cluster: str, epoch: str, seq: int, ts: int, **fields: object) -> Json:
    return {"schema": VERSION, "type": kind, "cluster": cluster, "epoch": epoch, "seq": seq, "ts": ts, **fields}


def encode(entry: Json) -> bytes:
    plain = orjson.dumps(entry)
    packed = zstandard.compress(plain, 1)
    if len(packed) > MAX_RECORD_BYTES or len(plain) > MAX_DECODED_BYTES:
        raise BadRecord(f"a record of {len(plain)} bytes ({len(packed)} compressed) is over the limit")
    return packed


def unpack(data: bytes) -> bytes:
    """A record's JSON, which is what its signatures cover."""
    if len(data) > MAX_RECORD_BYTES + MOST_SEAL_BYTES:
        raise BadRecord(f"the record has {len(data)} bytes; the limit is {MAX_RECORD_BYTES}")
    try:
        if not 0 <= zstandard.frame_content_size(data) <= MAX_DECODED_BYTES:
            raise BadRecord(f"the record does not state a decompressed size within {MAX_DECODED_BYTES} bytes")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise BadRecord(f"the record is not zstd-compressed JSON: {error}") from None


def signed(data: bytes, secrets: Sequence[str], cluster: str) -> bytes:
    return data + make_seal(unpack(data), secrets, cluster) if secrets else data


def permit_for(content: bytes) -> str:
    """What the hub puts on the `control` topic to vouch for a record of its own."""
    return sha256(content).hexdigest()


def decode(data: bytes) -> Json:
    return read(unpack(data))


def read(content: bytes) -> Json:
    try:
        entry = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise BadRecord(f"the record is not zstd-compressed JSON: {error}") from None
    if not isinstance(entry, dict) or entry.get("schema") != VERSION:
        found = entry.get("schema") if isinstance(entry, dict) else None
        raise BadRecord(f"the record's schema is {str(found)[:20]}, not {VERSION}; upgrade the agents first")
    try:
        return cast(Json, record_reader().validate_python(entry, strict=True))
    except ValidationError as failure:
        if failure.error_count() > _MOST_ERRORS_TO_LIST:
            raise BadRecord(f"{failure.error_count()} of the record's fields are wrong") from None
        first = failure.errors()[0]
        raise BadRecord(f"the record's {'.'.join(map(str, first['loc']))[:200]}: {first['msg'][:200]}") from None


class Stream:
    """Numbers and encodes the records of one epoch."""

    def __init__(self, cluster: str, epoch: str, **identity: object) -> None:
        self.cluster, self.epoch = cluster, epoch
        self._identity = identity
        self._seq = 0

    def write(self, kind: str, ts: int, **fields: object) -> bytes:
        data = encode(record(kind, self.cluster, self.epoch, self._seq, ts, **self._identity, **fields))
        self._seq += 1
        return data

    def batches(self, ts: int, changes: list[Json], size: int = BATCH_CHANGES, **fields: object) -> Iterator[bytes]:
        """With no changes this is a heartbeat. `more` keeps a round from seeing half of a flush."""
        for start in range(0, len(changes) or 1, size):
            part = changes[start : start + size]
            more = {"more": True} if start + size < len(changes) else {}
            try:
                yield self.write("changes", ts, changes=part, **fields | more)
            except BadRecord:
                if len(part) <= 1:
                    raise
                yield from self.batches(ts, part, len(part) // 2, **fields | more)
