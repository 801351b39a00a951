"""The audit sink on Kafka: stores every topic, and finds its way back after a gap."""

import logging
import time
from contextlib import suppress
from typing import Any

import orjson

from pipeline.audit.journal import HEAD_EVERY_SECONDS, Journal
from pipeline.engine import checkpoint
from pipeline.engine.output import split_id
from pipeline.engine.shard import Shard
from pipeline.hosts.service import Service
from pipeline.model.base import MALFORMED
from pipeline.model.times import parse_time
from pipeline.telemetry import LAG, RECORDS, Trouble
from pipeline.transport import checkpoints
from pipeline.transport.access import Access
from pipeline.transport.clients import KafkaFault, Reader, Writer
from pipeline.transport.control import Control
from pipeline.transport.topics import EVENT_TOPICS
from pipeline.web.view import FleetView

log = logging.getLogger(__name__)

_LOOK_EVERY_SECONDS = 3


class Sink:
    def __init__(self, service: Service, access: Access, journal: Journal, view: FleetView) -> None:
        self._service, self._access, self._journal, self._view = service, access, journal, view
        self._partitions = range(Control(access, "audit").partitions)
        self._writer = Writer(access)
        self._trouble = Trouble(log, "reading from Kafka")
        self._lost: set[int] = set()  # partitions that are paused until the agents have a checkpoint beyond the gap
        self._awaited: dict[int, Shard] = {}  # checkpoints that lie ahead of what has been read
        service.health.obstacle = lambda: (
            self._trouble.problem or (f"partitions {sorted(self._lost)} wait for a checkpoint" if self._lost else None)
        )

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
        self._lost = set()
        looked = headed = checked = time.monotonic()
        while not self._service.stop.is_set():
            records = reader.poll()
            with self._view.lock:
                for record in records:
                    self._store(reader, record)
                journal.commit()
            self._service.health.beat()
            now = time.monotonic()
            if now - looked > _LOOK_EVERY_SECONDS:
                looked = now
                for part in self._partitions:
                    LAG.labels("audit", part).set(
                        max(0, reader.highwater("changes", part) - journal.places.get(("changes", part), 0))
                    )
                for part in sorted(self._lost):
                    self._look_for_checkpoint(reader, part)
            if records or now - checked > 10:
                checked = now
                if not records:
                    reader.check_connection()
                self._trouble.clear()
            if now - headed > HEAD_EVERY_SECONDS:
                headed = now
                self.publish_head()

    def _store(self, reader: Reader, record: Any) -> None:
        journal, topic, part = self._journal, record.topic.removeprefix(self._access.prefix), record.partition
        if topic == "changes" and part in self._lost:
            return
        expected = journal.places.get((topic, part), 0)
        if record.offset != expected:
            cause = (
                f"offsets {expected} to {record.offset - 1} were deleted before they were read"
                if record.offset > expected
                else "the topic was made anew"
            )
            journal.add_gap(topic, part, cause)
            journal.places[topic, part] = record.offset
            if topic == "changes":
                self._awaited.pop(part, None)
        if topic == "changes":
            self._store_input(reader, record)
            return
        try:
            event = orjson.loads(record.value)
            if (
                not all(isinstance(event[field], str) for field in ("id", "cluster", "kind"))
                or parse_time(event["ts"]) < 0
            ):
                raise ValueError("it is no event")
        except MALFORMED:
            journal.add_gap(topic, part, f"the record at offset {record.offset} is not an event")
        else:
            if journal.add_event(event, record.value) and topic != "actuations":
                self._note_engine(part, event["id"])
        journal.places[topic, part] = record.offset + 1

    def _note_engine(self, part: int, event_id: str) -> None:
        """Beside agents of another version, our own fold drifts from theirs."""
        with suppress(ValueError):
            if (version := split_id(event_id)[-1]) != self._journal.agents_engine(part):
                self._journal.places["engine", part] = version
                self._journal.add_gap("changes", part, f"the agents run engine version {version} from here")
                self._awaited.pop(part, None)

    def _store_input(self, reader: Reader, record: Any) -> None:
        journal, part = self._journal, record.partition
        if part not in journal.shards and part not in self._awaited:
            if record.offset > 0:
                self._lost.add(part)
                reader.pause("changes", part, True)
                return
            journal.adopt(part, Shard())
        self._adopt_if_reached(part)
        journal.add_input(part, record.offset, (record.key or b"").decode(errors="replace"), record.value or b"")
        self._adopt_if_reached(part)
        RECORDS.labels("audit").inc()

    def _adopt_if_reached(self, part: int) -> None:
        if part in self._awaited and self._awaited[part].next_offset == self._journal.places.get(("changes", part), 0):
            self._journal.adopt(part, self._awaited.pop(part))
            log.info("partition %d can be replayed again, from the agents' checkpoint", part)

    def _look_for_checkpoint(self, reader: Reader, part: int) -> None:
        found = checkpoints.newest_complete(part, checkpoints.read_topic(self._access, part))
        offset = self._journal.places.get(("changes", part), 0)
        if found and found[0] >= offset:
            try:
                self._awaited[part] = checkpoint.load(found[1])
            except checkpoint.BadCheckpoint:
                return  # The agents will replace it.
            self._lost.discard(part)
            reader.seek("changes", part, offset)
            reader.pause("changes", part, False)

    def publish_head(self) -> None:
        if head := self._journal.announce_head():
            self._writer.send("audit-heads", 0, "head", orjson.dumps(head))

    def close(self) -> None:
        with suppress(KafkaFault):
            self.publish_head()
        self._writer.close(2)
