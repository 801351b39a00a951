"""The journal of the audit sink. It folds nothing: its checkpoints are the agents'."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import orjson

from pipeline.audit import store, tails
from pipeline.audit.chain import entry_of
from pipeline.audit.journal import Journal
from pipeline.audit.local_journal import MARK
from pipeline.audit.space import Limits
from pipeline.audit.store import Entry
from pipeline.model.base import InputError


class KafkaJournal(Journal):
    def __init__(self, directory: Path, limits: Limits) -> None:
        self._replayable: set[int] = set()  # partitions with a checkpoint in this file, and no gap since
        self._hub = b""
        super().__init__(directory, limits)

    def _read_back(self) -> None:
        if MARK in self.places:
            raise InputError(f"{self._directory}: was written by fleetscale run; give another --data")
        for entry in store.read_entries(self._chain.path, "checkpoint", "gap"):
            if entry.kind == "checkpoint":
                self._replayable.add(entry.part)
            elif orjson.loads(entry.body)["topic"] == "changes":
                self._replayable.discard(entry.part)

    def _start_of_file(self) -> Iterator[Entry]:
        self._replayable = set()
        if self._hub:
            yield entry_of("hub", self._hub)

    def note_hub(self, partitions: int, permits: Collection[str]) -> None:
        """What a replay must know of the `control` topic."""
        if (hub := orjson.dumps({"partitions": partitions, "permits": sorted(permits)})) != self._hub:
            self._hub = hub
            with self._writing():
                self._chain.append(entry_of("hub", hub))

    def add_gap(self, topic: str, part: int, reason: str) -> None:
        with self._writing():
            self._note_gap(topic, part, reason)
        if topic == "changes":
            self._replayable.discard(part)

    def needs_checkpoint(self, part: int) -> bool:
        return part not in self._replayable and part not in self._in_gap and not self._space.shortage

    def add_checkpoint(self, part: int, offset: int, data: bytes, tail: Iterable[tuple[str, bytes]]) -> None:
        """`tail` is the records from the checkpoint's `offset` up to those that are stored next."""
        packed = list(tails.pack(part, offset, tail))  # Reading them may fail, and must then leave nothing behind.
        with self._writing():
            self._close_runs()
            for entry in (entry_of("checkpoint", data, part, self.places.get(("changes", part), 0)), *packed):
                self._chain.append(entry)
        self._replayable.add(part)
