"""The journal of `fleetscale run`. It is that host's only log, so it holds the engine's state too."""

from collections.abc import Iterator
from pathlib import Path

import orjson

from pipeline.audit import beats, store
from pipeline.audit.chain import entry_of
from pipeline.audit.journal import Journal
from pipeline.audit.space import Limits
from pipeline.audit.store import Entry
from pipeline.engine import checkpoint
from pipeline.engine.cluster import Step
from pipeline.engine.shard import Shard
from pipeline.model.base import InputError

MARK = "embedded", 0  # among the places of such a journal


class LocalJournal(Journal):
    def __init__(self, directory: Path, limits: Limits) -> None:
        self.shard = Shard()
        super().__init__(directory, limits)
        self.places[MARK] = 0

    def _read_back(self) -> None:
        if self.places and MARK not in self.places:
            raise InputError(f"{self._directory}: was written by fleetscale audit; give another --data")
        path, start = self._chain.path, 0
        for entry in store.read_entries(path, "checkpoint"):
            start, newest = entry.n, entry.body
        if start:
            self.shard = checkpoint.load(newest)
        for entry in store.read_entries(path, "gap", "input", "beats", after=start):
            if entry.kind != "gap":
                for single in beats.inputs_in(entry):
                    self.shard.fold(single.cluster, single.body)
            elif orjson.loads(entry.body)["topic"] == "changes":
                self._in_gap.add(0)  # An old state is the best there is; the next listing renews it.

    def _start_of_file(self) -> Iterator[Entry]:
        yield entry_of("checkpoint", checkpoint.dump(self.shard), 0, self.shard.next_offset)

    def _last_entries(self) -> Iterator[Entry]:
        """So that the next start need not fold the file again."""
        return self._start_of_file()

    def add_input(self, key: str, data: bytes) -> Step:
        offset, step = self.shard.next_offset, self.shard.fold(key, data)
        self.store_input(0, offset, key, data, may_pack=not step.out.events)
        return step
