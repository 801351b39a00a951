"""Writes the audit directory. It folds the log too, so that each file can open with checkpoints and replay alone."""

import fcntl
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import orjson

from pipeline import __version__
from pipeline.audit import store
from pipeline.audit.store import Entry
from pipeline.engine import checkpoint
from pipeline.engine.cluster import Step
from pipeline.engine.output import ENGINE_VERSION
from pipeline.engine.shard import Shard
from pipeline.model.base import Fault, InputError, Json
from pipeline.model.times import parse_time
from pipeline.telemetry import AUDIT_USED, Trouble, now_ms

log = logging.getLogger(__name__)

ROLL_AFTER_SECONDS = 6 * 3600
HEAD_EVERY_SECONDS = 60
_WARN_AT = 0.8


@dataclass(frozen=True)
class Limits:
    file_bytes: int = 64 * 2**20  # not counting the checkpoints that a file opens with
    total_bytes: int = 20 * 2**30
    delete_oldest: bool = False


class Journal:
    def __init__(
        self,
        directory: Path,
        limits: Limits,
        on_step: Callable[[Step, Shard], None],
        on_event: Callable[[Json], None],
        resync_after_upgrade: bool = False,
    ) -> None:
        """`on_step` and `on_event` also see what the last file holds."""
        self._directory, self._limits, self._on_step, self._on_event = directory, limits, on_step, on_event
        self.shards: dict[int, Shard] = {}
        self.places: dict[tuple[str, int], int] = {}
        self._saved_places: dict[tuple[str, int], int] = {}
        self._number = self._n = self._written = 0
        self._head = self._announced = store.NO_HASH
        self._previous: sqlite3.Connection | None = None
        self._filling = Trouble(log, str(directory))
        self._opened_at = self._measured_at = time.monotonic()
        with self._faults():
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._lock = (directory / "lock").open("w")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                raise InputError(
                    f"{directory}: another fleetscale is writing here; stop it, or give another --data"
                ) from None
            self._resume(resync_after_upgrade)
            self._keep_within_bounds()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise Fault(
                f"{self._directory}: cannot write the audit files: {getattr(error, 'strerror', None) or error}"
            ) from None

    def announce_head(self) -> Json | None:
        """Logs the chain's head and returns it, if it has moved."""
        if self._announced == self._head:
            return None
        self._announced = self._head
        log.info("the chain's head is entry %d, %s", self._n, self._head.hex())
        return {"schema": 1, "kind": "head", "file": self._number, "n": self._n, "hash": self._head.hex()}

    def _connect(self, path: Path) -> sqlite3.Connection:
        database = sqlite3.connect(path)
        store.check_format(path, database)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        return database

    def _resume(self, resync_after_upgrade: bool) -> None:
        files = store.list_files(self._directory)
        if not files:
            self._start_file()
            return
        path, self._number = files[-1], store.file_number(files[-1])
        self._database = self._connect(path)
        self._previous = sqlite3.connect(files[-2]) if len(files) > 1 else None
        self.places = {(topic, part): offset for topic, part, offset in self._database.execute("SELECT * FROM places")}
        self._n, self._head, last_kind = self._database.execute(
            "SELECT n, hash, kind FROM entries ORDER BY n DESC"
        ).fetchone()
        checkpoints = dict(
            self._database.execute("SELECT part, max(n) FROM entries WHERE kind = 'checkpoint' GROUP BY part")
        )
        engine = ENGINE_VERSION
        for entry in store.read_entries(path):
            self._written += len(entry.body) * (entry.kind != "checkpoint")
            if entry.kind == "header":
                engine = orjson.loads(entry.body)["engine"]
            elif entry.kind == "event":
                self._on_event(orjson.loads(entry.body))
            elif entry.kind == "checkpoint" and entry.n == checkpoints[entry.part]:
                self.shards[entry.part] = checkpoint.load(entry.body)
            elif entry.kind == "gap" and orjson.loads(entry.body)["topic"] == "changes":
                self.shards.pop(entry.part, None)
            elif entry.kind == "input":
                self._fold(entry.part, entry.cluster, entry.body)
        if engine != ENGINE_VERSION and resync_after_upgrade:
            self.shards = {}
        if last_kind == "seal":
            self._start_file()
        elif engine != ENGINE_VERSION:
            self._roll()

    def _append(
        self,
        kind: str,
        body: bytes,
        part: int = 0,
        position: int = 0,
        cluster: str = "",
        ts: int = 0,
        event_id: str | None = None,
    ) -> bool:
        entry = Entry(self._n + 1, kind, part, position, cluster, ts or now_ms(), event_id, body)
        head = entry.chained_to(self._head)
        with self._faults():
            added = self._database.execute(
                "INSERT OR IGNORE INTO entries VALUES (?,?,?,?,?,?,?,?,?)", (*entry[:-1], head)
            ).rowcount
        if added:
            self._n, self._head, self._written = entry.n, head, self._written + len(body) + 150
        return bool(added)

    def _fold(self, part: int, key: str, data: bytes) -> Step | None:
        if (shard := self.shards.get(part)) is None:
            return None
        step = shard.fold(key, data)
        self._on_step(step, shard)
        return step

    def add_input(self, part: int, offset: int, key: str, data: bytes) -> Step | None:
        """None while the partition waits for a checkpoint."""
        step = self._fold(part, key, data)
        self._append("input", data, part, offset, key[:253], step.out.ts if step else 0)
        self.places["changes", part] = offset + 1
        return step

    def add_event(self, event: Json, data: bytes) -> bool:
        """Returns False for a repeat."""
        if self._previous and self._previous.execute("SELECT 1 FROM entries WHERE id = ?", (event["id"],)).fetchone():
            return False
        added = self._append("event", data, cluster=event["cluster"], ts=parse_time(event["ts"]), event_id=event["id"])
        if added:
            self._on_event(event)
        return added

    def agents_engine(self, part: int) -> int:
        """The engine version of the partition's latest events."""
        return self.places.get(("engine", part), ENGINE_VERSION)

    def add_gap(self, topic: str, part: int, reason: str) -> None:
        log.warning("gap in %s, partition %d: %s", topic, part, reason)
        self._append("gap", orjson.dumps({"topic": topic, "reason": reason, "engine": self.agents_engine(part)}), part)
        if topic == "changes":
            self.shards.pop(part, None)

    def adopt(self, part: int, shard: Shard) -> None:
        self.shards[part], written = shard, self._written
        self._append("checkpoint", checkpoint.dump(shard), part, shard.next_offset)
        self._written = written

    def _save(self) -> None:
        moved = [(*place, offset) for place, offset in self.places.items() if self._saved_places.get(place) != offset]
        self._database.executemany("INSERT OR REPLACE INTO places VALUES (?,?,?)", moved)
        self._database.commit()
        self._saved_places = dict(self.places)

    def commit(self) -> None:
        """Entries, and the places that they were read from, are stored together or not at all."""
        with self._faults():
            self._save()
            if self._written > self._limits.file_bytes or time.monotonic() - self._opened_at > ROLL_AFTER_SECONDS:
                self._roll()
                self._keep_within_bounds()
            elif time.monotonic() - self._measured_at > 10:
                self._keep_within_bounds()

    def _roll(self) -> None:
        self._append("seal", b"")
        self._save()
        self._start_file()

    def _start_file(self) -> None:
        """Built under another name, so that a crash leaves no file without its checkpoints."""
        if self._number:
            self._release()
            self._previous = sqlite3.connect(store.file_path(self._directory, self._number))
        self._number += 1
        path = store.file_path(self._directory, self._number)
        draft = path.with_suffix(".new")
        for leftover in self._directory.glob("audit-[0-9]*.new*"):
            leftover.unlink()
        self._database = sqlite3.connect(draft)
        with closing(self._database):
            self._database.executescript(store.SCHEMA)
            header = {
                "format": store.FORMAT,
                "file": self._number,
                "previous": self._head.hex(),
                "engine": ENGINE_VERSION,
                "release": __version__,
            }
            self._append("header", orjson.dumps(header))
            for part, shard in sorted(self.shards.items()):
                self.adopt(part, shard)
            self._saved_places = {}
            self._save()
        draft.rename(path)
        self._database, self._written, self._opened_at = self._connect(path), 0, time.monotonic()

    def _release(self) -> None:
        if self._previous:
            self._previous.close()
        try:
            # Out of WAL mode the file stands alone, and can be read from read-only storage.
            self._database.rollback()
            self._database.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.Error as error:
            log.debug("the file stays in WAL mode: %s", error)
        self._database.close()

    def _keep_within_bounds(self) -> None:
        self._measured_at, most = time.monotonic(), self._limits.total_bytes
        used = sum(path.stat().st_size for path in self._directory.glob("audit-*"))
        for path in store.list_files(self._directory)[:-2] if self._limits.delete_oldest else ():
            if used > most:
                self._append("pruned", orjson.dumps({"file": store.file_number(path), "bytes": path.stat().st_size}))
                self._save()
                used -= path.stat().st_size
                path.unlink()
                log.warning("deleted %s to stay within --max-size", path.name)
        AUDIT_USED.set(0 if self._limits.delete_oldest else used / most)
        if not self._limits.delete_oldest and used > _WARN_AT * most:
            advice = "archive the oldest files, raise --max-size, or pass --delete-oldest"
            if used > most:
                raise Fault(f"{self._directory} has reached --max-size; {advice}")
            self._filling.report(f"is over {_WARN_AT:.0%} of --max-size, where writing stops; {advice}")

    def close(self, clean: bool) -> None:
        """After a clean stop, the next start need not fold the file again."""
        try:
            if clean:
                for part, shard in sorted(self.shards.items()):
                    self.adopt(part, shard)
                with self._faults():
                    self._save()
        finally:
            self._release()
            self._lock.close()
