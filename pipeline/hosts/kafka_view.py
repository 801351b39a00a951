"""Feeds the dashboard on Kafka: the fleet's table all the time, and one cluster's whole state when it is asked for."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson

from pipeline.engine import checkpoint
from pipeline.engine.cluster import Cluster
from pipeline.engine.shard import Shard
from pipeline.model import summary
from pipeline.model.base import MALFORMED, Fault
from pipeline.model.wire import RESET_PREFIX
from pipeline.summaries import Row
from pipeline.telemetry import Trouble
from pipeline.transport import checkpoints
from pipeline.transport.access import Access
from pipeline.transport.clients import Reader, key_of
from pipeline.transport.control import Control
from pipeline.transport.topics import TABLE_TOPICS
from pipeline.web.view import FleetView

log = logging.getLogger(__name__)

_MOST_KEPT = 3  # clusters
_KEPT_SECONDS = 60


class KafkaView:
    def __init__(self, access: Access, control: Control, view: FleetView) -> None:
        self._access, self._control, self._view = access, control, view
        self._lock = threading.Lock()
        self._kept: dict[str, tuple[float, Shard]] = {}  # with when each was last asked for
        view.pauses, view.open_clusters = control.pauses, self.open_clusters

    def follow(self, stop: threading.Event) -> None:
        trouble = Trouble(log, "reading the fleet's table")
        places = {(topic, part): 0 for topic in TABLE_TOPICS for part in range(self._control.partitions)}
        while not stop.is_set():
            try:
                with Reader(self._access) as reader:
                    reader.start(places)
                    while not stop.is_set():
                        records = reader.poll()
                        for record in {(record.topic, record.key): record for record in records}.values():
                            self._take(record)
                        trouble.clear()
                        self._kept = {
                            n: own for n, own in self._kept.copy().items() if time.monotonic() - own[0] < _KEPT_SECONDS
                        }
                        stop.wait(0.5 * (len(records) < 100))
            except Fault as error:
                trouble.report(error)
                stop.wait(2)

    def _take(self, record: Any) -> None:
        try:
            if record.topic == self._access.topic("contents"):
                self._view.catalogue.see(key_of(record), record.value)
                return
            row = orjson.loads(record.value) if record.value else None
            if row and row["schema"] != summary.VERSION:
                raise ValueError("its schema is newer than this release")
            self._view.see(Row(key_of(record), row))
        except MALFORMED as error:
            log.warning("record %d of %s is skipped: %r", record.offset, record.topic, error)

    @contextmanager
    def open_clusters(self, names: list[str]) -> Iterator[Iterator[Cluster]]:
        """From the agents' checkpoint and the records since, one partition at a time."""
        by_partition: dict[int, list[str]] = {}
        for name in names:
            by_partition.setdefault(self._control.partition(name), []).append(name)
        with self._lock:
            yield (own for part, wanted in by_partition.items() for own in self._fold(part, wanted))

    def _fold(self, part: int, names: list[str]) -> list[Cluster]:
        kept = self._kept.pop(names[0], None) if len(names) == 1 else None
        shard = kept[1] if kept else self._load(part, names)
        with Reader(self._access) as reader:
            reader.start({("changes", part): shard.next_offset})
            for record in reader.catch_up():
                if (key := key_of(record)) in names or key.startswith(RESET_PREFIX):
                    shard.fold(key, record.value or b"")
                shard.next_offset = record.offset + 1
        if len(names) == 1:
            self._kept = dict([*self._kept.items(), (names[0], (time.monotonic(), shard))][-_MOST_KEPT:])
        return [shard.clusters[name] for name in names if name in shard.clusters]

    def _load(self, part: int, names: list[str]) -> Shard:
        try:
            return checkpoint.load(checkpoints.newest(self._access, part)[1], Shard(hub=self._control.hub(part)), names)
        except (checkpoint.BadCheckpoint, checkpoint.NewerCheckpoint) as error:
            raise Fault(str(error)) from None
