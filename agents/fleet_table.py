"""The Faust Table `clusters`: each cluster's present summary. Its changelog is the public topic of that name."""

import asyncio
from collections.abc import Container, Iterable, Iterator
from typing import Any

import orjson

from agents.delivery import Delivery, Outgoing
from pipeline.model.records import Pin
from pipeline.model.summary import Summary
from pipeline.model.times import SECOND, format_time, parse_time
from pipeline.summaries import REPEAT_SECONDS, Row
from pipeline.telemetry import now_ms
from pipeline.transport.access import Access
from pipeline.transport.clients import read_compacted
from pipeline.transport.control import Control


class FleetTable:
    def __init__(self, table: Any, access: Access, control: Control, delivery: Delivery) -> None:
        self._table, self._access, self._control, self._delivery = table, access, control, delivery
        self._unsent: list[Outgoing] = []

    def add(self, rows: Iterable[Row]) -> None:
        """They leave with the next flush, so that no decision waits for them."""
        for name, summary, contents in rows:
            partition, key = self._control.partition(name), name.encode()
            # Assigning to the table would need a current event, and would only log a write that Kafka refuses.
            if summary:
                self._table.data[key] = orjson.dumps(summary)
            else:
                self._table.data.pop(key, None)
            self._unsent.append(("clusters", partition, key, self._table.data.get(key)))
            if contents or not summary:
                self._unsent.append(("contents", partition, key, contents))

    async def flush(self) -> None:
        records, self._unsent = self._unsent, []
        if records:
            await self._delivery.send(records)

    def summaries(self, partitions: Container[int], but: Container[str] = ()) -> Iterator[Summary]:
        """The table also holds standby copies of other workers' partitions."""
        for key, value in list(self._table.data.items()):
            if (name := key.decode()) not in but and self._control.partition(name) in partitions:
                yield orjson.loads(value)

    def repeat_the_silent(self, partitions: Container[int], heard: Container[str]) -> None:
        """For clusters that this worker has had no record of. A row that stood still would mean that it is down."""
        now = now_ms()
        for summary in self.summaries(partitions, heard):
            if now - parse_time(summary["ts"]) > REPEAT_SECONDS * SECOND:
                summary["ts"], summary["trouble"] = format_time(now), summary["trouble"] or "watcher silent"
                self.add([Row(summary["cluster"], summary)])

    async def pins(self, partition: int) -> dict[str, Pin]:
        """From the topic, as this is asked when the partition's state is lost."""
        stored = await asyncio.to_thread(read_compacted, self._access, "clusters", [partition])
        pinned = (own for own in map(orjson.loads, stored.values()) if own["keys"])
        return {
            own["cluster"]: {"keys": own["keys"], "heard": parse_time(own["as_of"]) if own["as_of"] else 0}
            for own in pinned
        }
