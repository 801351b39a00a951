"""Each assigned partition's state: recovered from its checkpoint, folded record by record, and saved again."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from faust.types import TP

from agents.delivery import Delivery
from agents.fleet_table import FleetTable
from agents.stages import Stage
from pipeline.engine import checkpoint
from pipeline.engine.output import ENGINE_VERSION
from pipeline.engine.shard import Shard
from pipeline.gauges import show_as_metrics
from pipeline.model import wire
from pipeline.model.base import Fault
from pipeline.model.pauses import roster
from pipeline.summaries import Summaries
from pipeline.telemetry import LAG, RECORDS, Trouble, now_ms
from pipeline.transport import checkpoints
from pipeline.transport.access import Access
from pipeline.transport.clients import KafkaFault, Reader, key_of
from pipeline.transport.control import Control, permit_entry

log = logging.getLogger(__name__)

# Further behind than this, a new listing is quicker than folding what was missed.
MOST_RECORDS_TO_REFOLD = 100_000
_BEYOND_LOG_SECONDS = 20
_BEHIND_AT = 10  # records


@dataclass
class _Owned:
    shard: Shard
    saved_offset: int
    save_at: float
    log_end: int | None = None
    beyond_log_since: float | None = None
    is_behind: bool = False
    summaries: Summaries = field(default_factory=Summaries)


class Partitions:
    def __init__(
        self, app: Any, access: Access, control: Control, sizing: Stage, classify: Stage, checkpoint_seconds: float
    ) -> None:
        self._app, self._table, self._access, self._control = app, app.tables["checkpoints"], access, control
        self._sizing, self._classify = sizing, classify
        self._checkpoint_seconds = checkpoint_seconds
        self._delivery = Delivery(app, access)
        self._owned: dict[int, _Owned] = {}
        self._fleet = FleetTable(app.tables["clusters"], access, control, self._delivery)
        show_as_metrics(lambda: self._fleet.summaries(self._assigned()))
        self._reading = Trouble(log, "recovering from Kafka")
        # A checkpoint must not catch a record between its stages, or before its events are delivered.
        self._between_records = asyncio.Lock()
        self._interrupted = False

    def _assigned(self) -> set[int]:
        return {
            tp.partition for tp in self._app.assignor.assigned_actives() if tp.topic == self._access.topic("changes")
        }

    def obstacle(self) -> str | None:
        if self._app.rebalancing or not self._app.tables.actives_ready:
            return "waiting for partitions"
        return self._delivery.trouble.problem or self._reading.problem

    def keep_only_assigned(self) -> None:
        for partition in self._owned.keys() - self._assigned():
            del self._owned[partition]
            LAG.labels("agents", partition).set(0)
        log.info("ready, with partitions %s", sorted(self._assigned()))

    async def handle(self, message: Any) -> None:
        async with self._between_records:
            self._interrupted = True
            partition = message.partition
            owned = self._owned.get(partition)
            if owned is None or message.offset > owned.shard.next_offset:
                owned = await self._recover(partition, owned, message.offset)
            if message.offset == owned.shard.next_offset:
                await self._fold(owned, partition, message)
            self._interrupted = False

    async def _fold(self, owned: _Owned, partition: int, record: Any) -> None:
        shard = owned.shard
        step = shard.apply(key_of(record), record.value or b"")
        events, sent = step.out.events, 0

        async def deliver() -> None:
            nonlocal sent
            fresh, sent = events[sent:], len(events)
            await self._delivery.send_events(partition, fresh)

        async def size() -> None:
            shard.size(step)
            await deliver()

        async def classify() -> None:
            shard.classify(step)
            await deliver()

        if step.round_due:
            await self._sizing.run(size)
        if step.plan or step.workloads:
            await self._classify.run(classify)
        await deliver()
        if row := owned.summaries.after(step, owned.is_behind):
            self._fleet.add([row])
        RECORDS.labels("agents").inc()

    async def _recover(self, partition: int, owned: _Owned | None, offset: int) -> _Owned:
        """Brings the partition up to `offset`, wherever Faust's committed offset or its queues have left it."""
        while True:
            try:
                owned = self._owned[partition] = owned or await self._load(partition)
                if problem := await self._catch_up(owned, partition, offset):
                    owned = self._owned[partition] = await self._start_afresh(partition, problem)
            except KafkaFault as error:
                self._reading.report(error)
                await asyncio.sleep(1)
            else:
                self._reading.clear()
                return owned

    async def _load(self, partition: int) -> _Owned:
        found = checkpoints.newest_complete(partition, dict(self._table.data.items()))
        if found is None:
            # Faust pairs a table with its input only while both topics have as many partitions.
            stored = await asyncio.to_thread(checkpoints.read_topic, self._access, partition)
            self._table.data.update(stored)
            found = checkpoints.newest_complete(partition, stored)
        try:
            shard = Shard(hub=self._control.hub(partition))
            shard = checkpoint.load(found[1], shard) if found else shard
        except checkpoint.BadCheckpoint as error:
            return await self._start_afresh(partition, str(error))
        await self._delivery.send_rosters(roster(name, own.config.pools) for name, own in shard.clusters.items())
        log.info("partition %d: loaded %d clusters at offset %d", partition, len(shard.clusters), shard.next_offset)
        if found and checkpoint.engine_of(found[1]) != ENGINE_VERSION:
            return _Owned(shard, -1, 0)  # The sink waits for a checkpoint of this engine's.
        return _Owned(shard, shard.next_offset, time.monotonic() + self._checkpoint_seconds)

    async def _catch_up(self, owned: _Owned, partition: int, offset: int) -> str | None:
        """Returns why it cannot, if so."""
        shard = owned.shard
        if offset == shard.next_offset:
            return None
        if offset - shard.next_offset > MOST_RECORDS_TO_REFOLD:
            return f"the last checkpoint is {offset - shard.next_offset} records old"
        with await asyncio.to_thread(Reader, self._access) as reader:
            first, end = await asyncio.to_thread(reader.bounds, "changes", partition)
            if not first <= shard.next_offset <= end:
                return f"the log holds offsets {first} to {end}, and the state is at {shard.next_offset}"
            reader.start({("changes", partition): shard.next_offset})
            while shard.next_offset < offset:
                for record in await asyncio.to_thread(reader.poll):
                    if shard.next_offset == offset:
                        break
                    if record.offset != shard.next_offset:
                        return f"offsets {shard.next_offset} to {record.offset - 1} are gone from the log"
                    await self._fold(owned, partition, record)
        return None

    async def _start_afresh(self, partition: int, reason: str) -> _Owned:
        """The loss goes into the log, so that the audit sink and any replay drop their state at the same record."""
        log.warning("partition %d: %s; its clusters will be listed again", partition, reason)
        name = f"{wire.RESET_PREFIX}{partition}"
        await asyncio.to_thread(self._control.catch_up)
        kept = {"pins": await self._fleet.pins(partition), "spent": sorted(self._control.permits)}
        data = wire.encode(wire.record("reset", name, secrets.token_hex(8), 0, now_ms(), reason=reason, **kept))
        key, permit = permit_entry(data)
        await self._delivery.send([("control", 0, key.encode(), permit)])
        (written,) = await self._delivery.send([("changes", partition, name.encode(), data)])
        owned = _Owned(Shard(written.offset, hub=self._control.hub(partition)), -1, 0)
        await self._save(partition, owned)
        return owned

    async def _save(self, partition: int, owned: _Owned) -> None:
        started, offset = time.monotonic(), owned.shard.next_offset
        fresh = checkpoints.chunks(partition, offset, checkpoint.dump(owned.shard))
        # However large the state, saving it takes at most a hundredth of the time.
        owned.save_at = started + max(self._checkpoint_seconds, 100 * (time.monotonic() - started))
        stored = self._table.data
        old = [key for key in stored if checkpoints.belongs_to(partition, key) and key not in fresh]
        # Written here and not through the table, which only logs a write that Kafka refuses.
        await self._delivery.send([("checkpoints", partition, key, value) for key, value in fresh.items()])
        stored.update(fresh)
        await self._delivery.send([("checkpoints", partition, key, None) for key in old])
        for key in old:
            stored.pop(key, None)
        owned.saved_offset = offset

    async def tend(self, everything: bool = False) -> None:
        if not self._app.rebalancing:
            heard = {name for owned in self._owned.values() for name in owned.shard.clusters}
            self._fleet.repeat_the_silent(self._assigned(), heard)
        has_saved = False
        for partition in list(self._owned):
            async with self._between_records:
                owned = self._owned.get(partition)
                if owned is None or self._interrupted:
                    continue
                # One at a time, since records wait meanwhile.
                is_due = everything or (time.monotonic() >= owned.save_at and not has_saved)
                if is_due and owned.shard.next_offset != owned.saved_offset:
                    has_saved = True
                    await self._fleet.flush()  # Once it is saved, a retirement would not be met again.
                    await self._save(partition, owned)
                if not self._app.rebalancing and partition in self._assigned():
                    self._measure_lag(partition, owned)
                    self._fleet.add(owned.summaries.overdue(owned.shard, owned.is_behind))
        await self._fleet.flush()

    def _measure_lag(self, partition: int, owned: _Owned) -> None:
        end = self._app.consumer.highwater(TP(self._access.topic("changes"), partition))
        lag = 0 if end is None else end - owned.shard.next_offset
        LAG.labels("agents", partition).set(max(0, lag))
        owned.is_behind = lag > _BEHIND_AT
        cut_short = lag < 0 and end != owned.log_end  # it grows, and is still behind the state
        owned.beyond_log_since = (owned.beyond_log_since or time.monotonic()) if lag < 0 else None
        owned.log_end = end
        # Faust drops what lies below the offsets that it has seen, until it starts again.
        if cut_short and time.monotonic() - (owned.beyond_log_since or 0) > _BEYOND_LOG_SECONDS:
            raise Fault(f"partition {partition} of the log was cut short or made anew; a restart recovers")
