"""Follows the `control` topic: pauses, pools' names, requests for a listing, permits, and the log's partition count."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import orjson

from pipeline.engine.trust import Hub
from pipeline.model import wire
from pipeline.model.base import MALFORMED, Fault
from pipeline.model.pauses import Pauses, Switch
from pipeline.telemetry import Trouble
from pipeline.transport.access import Access
from pipeline.transport.clients import Reader, Writer
from pipeline.transport.topics import DEFAULT_PARTITIONS, RIGHTS, ensure_topics, hub_of, layout_record, partition_of

log = logging.getLogger(__name__)


def permit_entry(data: bytes) -> tuple[str, bytes]:
    """The key and value that vouch for a record of the log."""
    permit = wire.permit_for(wire.unpack(data))
    return f"permit {permit}", orjson.dumps({"schema": 1, "kind": "permit", "permit": permit})


class Control:
    """Making one connects to Kafka, creates missing topics and reads the topic to its end."""

    def __init__(self, access: Access, role: str, partitions: int = DEFAULT_PARTITIONS) -> None:
        self._access = access
        self.pauses = Pauses()
        self.rosters: dict[str, list[str]] = {}  # each cluster's configured pools
        self.permits: frozenset[str] = frozenset()
        self.on_relist: Callable[[str, str], None] = lambda cluster, epoch: None
        self.partitions = ensure_topics(access, role, partitions)
        self._has_layout = False
        self._offset = 0
        self.catch_up()
        if not self._has_layout and "control" in RIGHTS[role][1]:
            writer = Writer(access)
            writer.send("control", 0, "layout", layout_record(self.partitions))
            writer.finish()

    def partition(self, cluster: str) -> int:
        return partition_of(cluster, self.partitions)

    def hub(self, partition: int) -> Hub:
        return hub_of(partition, self.partitions, self._has_permit)

    def _has_permit(self, permit: str) -> bool:
        """A permit is written before its record, so one that is not there now never will be."""
        if permit not in self.permits:
            self.catch_up()
        return permit in self.permits

    def catch_up(self) -> None:
        with Reader(self._access) as reader:
            reader.start({("control", 0): self._offset})
            for record in reader.catch_up():
                self._read(record)

    def _read(self, record: Any) -> None:
        self._offset = record.offset + 1
        try:
            entry = orjson.loads(record.value)
            if entry["kind"] == "pause":
                self.pauses.add(Switch.read(entry))
            elif entry["kind"] == "roster":
                self.rosters[entry["cluster"]] = list(entry["pools"])
            elif entry["kind"] == "permit":
                self.permits |= {str(entry["permit"])}
            elif entry["kind"] == "relist":
                self.on_relist(entry["cluster"], entry["epoch"])
            elif entry["kind"] == "layout" and not self._has_layout:
                self.partitions, self._has_layout = (max(1, min(self.partitions, int(entry["partitions"]))), True)
        except MALFORMED:
            log.warning("record %d of the control topic cannot be read, and is skipped", record.offset)

    def follow(self, stop: threading.Event) -> None:
        trouble = Trouble(log, "reading the control topic")
        while not stop.is_set():
            try:
                with Reader(self._access) as reader:
                    reader.start({("control", 0): self._offset})
                    while not stop.is_set():
                        for record in reader.poll():
                            self._read(record)
                        trouble.clear()
            except Fault as error:
                trouble.report(error)
                stop.wait(2)
