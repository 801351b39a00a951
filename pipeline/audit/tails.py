"""A *tail* leads from one of the agents' checkpoints to the place in the log where the sink stored it."""

from collections.abc import Iterable, Iterator
from itertools import batched

import msgspec

from pipeline.audit import beats
from pipeline.audit.chain import entry_of
from pipeline.audit.store import Entry

_RECORDS_IN_AN_ENTRY = 200


def pack(part: int, offset: int, records: Iterable[tuple[str, bytes]]) -> Iterator[Entry]:
    for batch in batched(records, _RECORDS_IN_AN_ENTRY, strict=False):
        yield entry_of("tail", msgspec.msgpack.encode(batch), part, offset)
        offset += len(batch)


def inputs_in(entry: Entry) -> Iterator[Entry]:
    for index, (key, data) in enumerate(msgspec.msgpack.decode(entry.body, type=list[tuple[str, bytes]])):
        ts = beats.look_at(data)[0] or entry.ts
        yield entry._replace(kind="input", position=entry.position + index, cluster=key, ts=ts, body=data)
