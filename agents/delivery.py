"""Sends records with Faust's producer, and does not return until Kafka has them."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from aiokafka.errors import KafkaError

from pipeline.model.base import Fault, Json
from pipeline.model.events import TOPIC_OF, Event, event_bytes
from pipeline.model.pauses import roster_of
from pipeline.telemetry import Trouble, count_delivered
from pipeline.transport.access import Access

log = logging.getLogger(__name__)

# Topic, partition, key and value.
Outgoing = tuple[str, int, bytes, bytes | None]


async def client_of(app: Any) -> Any:
    """The aiokafka producer behind Faust's, which would make a future and a callback for every record."""
    return (await app.maybe_start_producer())._ensure_producer()


def _batches(client: Any, records: list[Outgoing]) -> list[tuple[str, int, Any]]:
    """Each partition's in order. An empty batch takes a record of any size."""
    batches, open_batches = [], dict[tuple[str, int], Any]()
    for topic, partition, key, value in records:
        batch = open_batches.get((topic, partition))
        if batch is None or batch.append(key=key, value=value, timestamp=None) is None:
            batch = open_batches[topic, partition] = client.create_batch()
            batch.append(key=key, value=value, timestamp=None)
            batches.append((topic, partition, batch))
    return batches


class Delivery:
    def __init__(self, app: Any, access: Access) -> None:
        self._app, self._access = app, access
        self.trouble = Trouble(log, "writing to Kafka")

    async def send(self, records: list[Outgoing]) -> list[Any]:
        """Returns where each batch went. A retry sends them all again; repeats have the same id and content."""
        while True:
            try:
                client = await client_of(self._app)
                futures = [
                    await client.send_batch(batch, self._access.topic(topic), partition=partition)
                    for topic, partition, batch in _batches(client, records)
                ]
                results = await asyncio.gather(*futures)
            except Exception as error:
                cause = error if isinstance(error, KafkaError) else error.__cause__
                if not isinstance(cause, KafkaError):
                    raise
                if not cause.retriable:
                    raise Fault(f"Kafka refused a record: {cause!r}") from None
                self.trouble.report(type(cause).__name__)
                await asyncio.sleep(1)
            else:
                self.trouble.clear()
                return results

    async def send_events(self, partition: int, events: list[Event]) -> None:
        if events:
            await self.send([self._address(partition, event) for event in events])
            count_delivered(events)
            await self.send_rosters(filter(None, map(roster_of, events)))

    async def send_rosters(self, rosters: Iterable[Json]) -> None:
        if records := [("control", 0, f"roster {own['cluster']}".encode(), event_bytes(own)) for own in rosters]:
            await self.send(list(records))

    @staticmethod
    def _address(partition: int, event: Event) -> Outgoing:
        if event["kind"] == "relist":
            return "control", 0, event["cluster"].encode(), event_bytes(event)
        return TOPIC_OF[event["kind"]], partition, event["cluster"].encode(), event_bytes(event)
