"""Folds an audit directory again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import orjson
from zstandard import ZstdError

from pipeline.audit import beats, store, tails
from pipeline.audit.store import Entry
from pipeline.engine import checkpoint
from pipeline.engine.cluster import Step
from pipeline.engine.output import ENGINE_VERSION
from pipeline.engine.shard import Shard
from pipeline.model.base import MALFORMED, Json
from pipeline.model.events import Event
from pipeline.model.wire import RESET_PREFIX
from pipeline.transport.topics import hub_of

_RELEASE_OF_ENGINE = {1: "0.1.0"}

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
    files: list[Path] | None = None  # if not all of those at `path`

    def __post_init__(self) -> None:
        self._tails = {file: store.read_tail(file) for file in self.files or store.files_to_read(self.path)}
        self.extents = {file: last for file, (last, _) in self._tails.items()}
        self.shards: dict[int, Shard] = {}
        self.notes: dict[str, None] = {}
        self.other_engines: dict[int, str | None] = {}  # each with its release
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

    def _singles(self, file: Path, entry: Entry) -> list[Entry]:
        try:
            return list(tails.inputs_in(entry) if entry.kind == "tail" else beats.inputs_in(entry))
        except (*MALFORMED, ZstdError) as error:
            raise store.Damaged(f"{file.name}, entry {entry.n}: its records cannot be read: {error}") from None

    def steps(self, any_engine: bool = True, skip_after: int = 2**62) -> Iterator[tuple[Path, Entry, Step]]:
        """Every record of the window's cluster. Those outside its time range must be folded too."""
        foreign = False
        foreign_parts: set[int] = set()
        for file, entry in self.entries("header", "checkpoint", "tail", "input", "beats", "gap"):
            shard = self.shards.get(entry.part)
            if entry.kind == "header":
                foreign = self._is_foreign(file, orjson.loads(entry.body)) and not any_engine
                if foreign:
                    self.shards = {}
                    self.on_break(None)
            elif foreign or (entry.ts > skip_after and entry.kind in ("checkpoint", "gap") and shard):
                continue
            elif entry.kind == "gap":
                gap = orjson.loads(entry.body)
                self.notes[f"{file.name}, entry {entry.n}: a gap in {gap['topic']}: {gap['reason']}"] = None
                self.on_break(entry.part)
                if gap["topic"] == "changes":
                    self.shards.pop(entry.part, None)
                    skipped = self._is_foreign(file, gap) and not any_engine
                    (foreign_parts.add if skipped else foreign_parts.discard)(entry.part)
            elif entry.kind == "checkpoint":
                if entry.part not in foreign_parts and (shard is None or shard.next_offset != entry.position):
                    self._load(file, entry)
            elif shard and (entry.kind != "tail" or entry.position == shard.next_offset):
                for single in self._singles(file, entry):
                    if single.ts > skip_after or not self._concerns(single):
                        shard.next_offset += 1
                    else:
                        yield file, single, shard.fold(single.cluster, single.body)

    def _is_foreign(self, file: Path, source: Json) -> bool:
        """`source` is a header or a gap. Notes which release recomputes what another engine decided."""
        if (engine := source["engine"]) == ENGINE_VERSION:
            return False
        release = source.get("release") or _RELEASE_OF_ENGINE.get(engine)
        if engine not in self.other_engines:
            self.other_engines[engine] = release
            who = f"fleetscale {release}" if release else "a release with that version"
            note = (
                f"engine version {engine} wrote part of this log, from {file.name} on, and this is version "
                f"{ENGINE_VERSION}, so decisions may differ; {who} recomputes that part"
            )
            self.notes[note] = None
        return True

    @cached_property
    def _hub_facts(self) -> tuple[int, set[str]]:
        """The log's partition count, and its permits. The sink may store a permit after its record."""
        stored = (entry for file, last in self.extents.items() for entry in store.read_entries(file, "hub", upto=last))
        notes = [orjson.loads(entry.body) for entry in stored]
        return notes[-1]["partitions"] if notes else 0, {permit for note in notes for permit in note["permits"]}

    def _concerns(self, entry: Entry) -> bool:
        return self.window.cluster in (None, entry.cluster) or entry.cluster.startswith(RESET_PREFIX)

    def _load(self, file: Path, entry: Entry) -> None:
        partitions, permits = self._hub_facts
        empty = Shard(edit=self.edit, hub=hub_of(entry.part, partitions, permits.__contains__) if partitions else None)
        try:
            only = None if self.window.cluster is None else [self.window.cluster]
            shard = self.shards[entry.part] = checkpoint.load(entry.body, empty, only)
        except checkpoint.BadCheckpoint as error:
            raise store.Damaged(f"{file.name}, entry {entry.n}: {error}") from None
        if shard.next_offset:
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
