"""Folds an audit directory again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import orjson
from zstandard import ZstdError

from pipeline.audit import beats, store
from pipeline.audit.store import Entry
from pipeline.engine import checkpoint
from pipeline.engine.cluster import Step
from pipeline.engine.output import ENGINE_VERSION
from pipeline.engine.shard import Shard
from pipeline.model.base import MALFORMED, Json
from pipeline.model.events import Event
from pipeline.model.wire import RESET_PREFIX

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Window:
    cluster: str | None = None
    since: int = 0
    until: int = 2**62

    def holds(self, cluster: str, ts: int) -> bool:
        return self.cluster in (None, cluster) and self.since <= ts <= self.until


@dataclass
class Replay:
    """Each file's extent is fixed at the start, so a directory can be replayed while it grows."""

    path: Path
    window: Window = field(default_factory=Window)
    progress: Progress = lambda done, total: None
    edit: Callable[[Json], Json] | None = None

    def __post_init__(self) -> None:
        self._tails = {file: store.read_tail(file) for file in store.files_to_read(self.path)}
        self.extents = {file: last for file, (last, _) in self._tails.items()}
        self.shards: dict[int, Shard] = {}
        self.notes: dict[str, None] = {}
        self.on_break: Callable[[int | None], None] = lambda part: None

    def entries(self, *kinds: str, after: int = 0) -> Iterator[tuple[Path, Entry]]:
        first, total = None, max(self.extents.values())
        for file, last in self.extents.items():
            for count, entry in enumerate(store.read_entries(file, *kinds, after=after, upto=last)):
                first = entry.n if first is None else first
                if not count % 64:
                    self.progress(entry.n - first, total - first)
                yield file, entry
            if "beats" in kinds:
                yield from ((file, run) for run in self._tails[file][1])

    def _with_single_inputs(self) -> Iterator[tuple[Path, Entry]]:
        for file, entry in self.entries("header", "checkpoint", "input", "beats", "gap"):
            try:
                singles = list(beats.inputs_in(entry)) if entry.kind == "beats" else [entry]
            except (*MALFORMED, ZstdError) as error:
                raise store.Damaged(f"{file.name}, entry {entry.n}: its heartbeats cannot be read: {error}") from None
            yield from ((file, single) for single in singles)

    def steps(self, any_engine: bool = True, skip_after: int = 2**62) -> Iterator[tuple[Path, Entry, Step]]:
        """Every record of the window's cluster. Those outside its time range must be folded too."""
        foreign = False
        foreign_parts: set[int] = set()
        for file, entry in self._with_single_inputs():
            shard = self.shards.get(entry.part)
            if entry.kind == "header":
                engine = orjson.loads(entry.body)["engine"]
                if engine != ENGINE_VERSION:
                    self.notes[
                        (
                            f"engine version {engine} wrote part of this log, and this is version "
                            f"{ENGINE_VERSION}, so decisions may differ"
                        )
                    ] = None
                foreign = engine != ENGINE_VERSION and not any_engine
                if foreign:
                    self.shards = {}
                    self.on_break(None)
            elif foreign or (entry.ts > skip_after and entry.kind != "input" and shard):
                continue
            elif entry.kind == "gap":
                gap = orjson.loads(entry.body)
                self.notes[f"{file.name}, entry {entry.n}: a gap in {gap['topic']}: {gap['reason']}"] = None
                self.on_break(entry.part)
                if gap["topic"] == "changes":
                    self.shards.pop(entry.part, None)
                    skipped = gap["engine"] != ENGINE_VERSION and not any_engine
                    (foreign_parts.add if skipped else foreign_parts.discard)(entry.part)
            elif entry.kind == "checkpoint":
                if entry.part not in foreign_parts and (shard is None or shard.next_offset != entry.position):
                    self._load(file, entry)
            elif shard and (entry.ts > skip_after or not self._concerns(entry)):
                shard.next_offset += 1
            elif shard:
                yield file, entry, shard.fold(entry.cluster, entry.body)

    def _concerns(self, entry: Entry) -> bool:
        return self.window.cluster in (None, entry.cluster) or entry.cluster.startswith(RESET_PREFIX)

    def _load(self, file: Path, entry: Entry) -> None:
        try:
            shard = self.shards[entry.part] = checkpoint.load(entry.body, Shard(edit=self.edit))
        except checkpoint.BadCheckpoint as error:
            raise store.Damaged(f"{file.name}, entry {entry.n}: {error}") from None
        if entry.position:
            self.on_break(entry.part)
        for name, cluster in shard.clusters.items():
            if self.edit and cluster.link.config:
                cluster.configure(self.edit({"cluster": name, "config": cluster.link.config})["config"])

    def events(self, *kinds: str) -> Iterator[Event]:
        for _, _, step in self.steps():
            if self.window.holds(step.out.cluster, step.out.ts):
                yield from (event for event in step.out.events if event["kind"] in kinds)

    def recorded(self, after: int = 0) -> Iterator[tuple[Path, Entry]]:
        return (
            (file, entry)
            for file, entry in self.entries("event", after=after)
            if self.window.holds(entry.cluster, entry.ts)
        )
