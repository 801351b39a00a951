"""The audit sink on Kafka: stores every topic, and opens each file with the agents' checkpoints."""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import orjson
from pydantic import TypeAdapter

from pipeline.audit.journal import HEAD_EVERY_SECONDS
from pipeline.audit.kafka_journal import KafkaJournal
from pipeline.engine import checkpoint
from pipeline.engine.output import ENGINE_VERSION, split_id
from pipeline.hosts.service import Service
from pipeline.model import signing
from pipeline.model.base import MALFORMED, Json
from pipeline.model.events import Actuation, event_bytes
from pipeline.model.times import parse_time
from pipeline.telemetry import LAG, RECORDS, Trouble
from pipeline.transport import checkpoints
from pipeline.transport.access import Access
from pipeline.transport.clients import KafkaFault, Reader, Writer, key_of, seal_of
from pipeline.transport.control import Control
from pipeline.transport.topics import EVENT_TOPICS

log = logging.getLogger(__name__)

_LOOK_EVERY_SECONDS = 3
_REST_SECONDS = 0.25  # between reads, once it has caught up: few large commits cost far less than many small ones
_LONGEST_TAIL = 100_000  # records


def _read_event(data: bytes) -> Json:
    event: Json = orjson.loads(data)
    if not all(isinstance(event[field], str) for field in ("id", "cluster", "kind")) or parse_time(event["ts"]) < 0:
        raise ValueError("it is no event")
    return event


@cache
def _actuation_reader() -> TypeAdapter[Actuation]:
    return TypeAdapter(Actuation)


def _read_actuation(record: Any) -> Json:
    """Any cluster can write these. With another event's id, one would get the real event dropped as a repeat."""
    event = _read_event(record.value)
    _actuation_reader().validate_python(event, strict=True)
    if event_bytes(event) != record.value or " " in event["id"] or _engine_of(event["id"]) is not None:
        raise ValueError("no actuator writes it so")
    keys = signing.signers(record.value, seal_of(record))
    return event | {"id": f"{event['id']} {keys[0][:16]}"} if keys else event


def _engine_of(event_id: str) -> int | None:
    with suppress(ValueError):
        return split_id(event_id)[-1]
    return None


class Sink:
    def __init__(self, service: Service, access: Access, control: Control, journal: KafkaJournal) -> None:
        self._service, self._access, self._control, self._journal = service, access, control, journal
        self._partitions = range(control.partitions)
        self._writer = Writer(access)
        self._trouble = Trouble(log, "reading from Kafka")
        self._look_at: dict[int, float] = {}  # when to look for a partition's checkpoint again
        service.health.obstacle = lambda: self._trouble.problem

    def run(self) -> None:
        while not self._service.stop.is_set():
            try:
                with Reader(self._access) as reader:
                    self._follow(reader)
            except KafkaFault as error:
                self._trouble.report(error)
                self._service.health.beat()
                self._service.stop.wait(2)

    def _follow(self, reader: Reader) -> None:
        journal = self._journal
        places = [(topic, part) for topic in ("changes", *EVENT_TOPICS) for part in self._partitions]
        reader.start({place: journal.places.get(place, 0) for place in places})
        looked = headed = checked = time.monotonic()
        while not self._service.stop.is_set():
            journal.note_hub(self._control.partitions, self._control.permits)
            self._add_checkpoints()
            records = reader.poll()
            for record in records:
                self._store(record)
            RECORDS.labels("audit").inc(sum(record.topic == self._access.topic("changes") for record in records))
            journal.commit()
            self._service.health.beat()
            now = time.monotonic()
            if now - looked > _LOOK_EVERY_SECONDS:
                looked = now
                for part in self._partitions:
                    LAG.labels("audit", part).set(max(0, reader.highwater("changes", part) - self._position(part)))
            if records or now - checked > 10:
                checked = now
                if not records:
                    reader.check_connection()
                self._trouble.clear()
            if now - headed > HEAD_EVERY_SECONDS:
                headed = now
                self.publish_head()
            if records and all(reader.highwater("changes", part) <= self._position(part) for part in self._partitions):
                self._service.stop.wait(_REST_SECONDS)

    def _position(self, part: int) -> int:
        return self._journal.places.get(("changes", part), 0)

    def _store(self, record: Any) -> None:
        journal, topic, part = self._journal, record.topic.removeprefix(self._access.prefix), record.partition
        expected = journal.places.get((topic, part), 0)
        if record.offset != expected:
            cause = (
                f"offsets {expected} to {record.offset - 1} were deleted before they were read"
                if record.offset > expected
                else "the topic was made anew"
            )
            journal.add_gap(topic, part, cause)
        if topic == "changes":
            journal.store_input(part, record.offset, key_of(record), record.value or b"")
            return
        try:
            event: Any = _read_actuation(record) if topic == "actuations" else _read_event(record.value)
        except MALFORMED:
            journal.add_gap(topic, part, f"the record at offset {record.offset} is not an event")
        else:
            if journal.add_event(event, record.value) and topic != "actuations":
                self._note_engine(part, event["id"])
        journal.places[topic, part] = record.offset + 1

    def _note_engine(self, part: int, event_id: str) -> None:
        """Agents of another version go on from their own checkpoint, so a replay must too."""
        if (version := _engine_of(event_id)) not in (None, self._journal.agents_engine(part)):
            self._journal.places["engine", part] = version or 0
            self._journal.add_gap("changes", part, f"the agents run engine version {version} from here")

    def _add_checkpoints(self) -> None:
        for part in self._partitions:
            if self._journal.needs_checkpoint(part) and time.monotonic() >= self._look_at.get(part, 0):
                if not self._add_checkpoint(part):
                    self._look_at[part] = time.monotonic() + _LOOK_EVERY_SECONDS
                self._service.health.beat()

    def _add_checkpoint(self, part: int) -> bool:
        position = self._position(part)
        offset, data = checkpoints.newest(self._access, part) if position else checkpoints.empty()
        # Agents that are about to be upgraded will save another, and their successors go on from that.
        engine = max(ENGINE_VERSION, self._journal.agents_engine(part))
        if not 0 <= position - offset <= _LONGEST_TAIL or checkpoint.engine_of(data) != engine:
            return False
        try:
            self._journal.add_checkpoint(part, offset, data, self._tail(part, offset, position))
        except LookupError:
            return False
        log.log(
            logging.INFO if position else logging.DEBUG, "partition %d can be replayed from offset %d", part, offset
        )
        return True

    def _tail(self, part: int, offset: int, end: int) -> Iterator[tuple[str, bytes]]:
        """Raises `LookupError` if Kafka no longer has it whole."""
        if offset == end:
            return
        with Reader(self._access) as reader:
            reader.start({("changes", part): offset})
            for record in reader.catch_up():
                if record.offset != offset:
                    break
                yield key_of(record), record.value or b""
                if (offset := offset + 1) == end:
                    return
        raise LookupError(offset)

    def publish_head(self) -> None:
        if head := self._journal.announce_head():
            self._writer.send("audit-heads", 0, "head", orjson.dumps(head | {"sink": socket.gethostname()}))

    def close(self) -> None:
        with suppress(KafkaFault):
            self.publish_head()
        self._writer.close(2)
