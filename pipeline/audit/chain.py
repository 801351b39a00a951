"""Appends entries to the newest audit file, and starts the next. It raises what SQLite and the disk raise."""

import logging
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import orjson

from pipeline import __version__
from pipeline.audit import store
from pipeline.audit.store import Entry
from pipeline.engine.output import ENGINE_VERSION
from pipeline.model.base import Json
from pipeline.telemetry import now_ms

log = logging.getLogger(__name__)

Places = dict[tuple[str, int], int]  # by topic and partition, the next offset to read
_ROW_BYTES = 150
_OPENING = ("checkpoint", "tail")


def entry_of(kind: str, body: bytes, part: int = 0, position: int = 0) -> Entry:
    return Entry(0, kind, part, position, "", now_ms(), None, body)


class Chain:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.number = self.n = 0
        self.head, self.is_sealed = store.NO_HASH, True
        self.header: Json = {}
        self.opened_at = 0
        self.checkpoint_bytes = self.other_bytes = 0  # of this file
        self.places: Places = {}
        self._database = sqlite3.connect(":memory:")
        self._previous: sqlite3.Connection | None = None
        if files := store.list_files(directory):
            self._previous = sqlite3.connect(files[-2]) if len(files) > 1 else None
            self._open(files[-1])

    @property
    def path(self) -> Path:
        return store.file_path(self._directory, self.number)

    def _open(self, path: Path) -> None:
        self._database.close()
        self._database = sqlite3.connect(path)
        store.check_format(path, self._database)
        query = self._database.execute
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        self.number = store.file_number(path)
        self.places = {(topic, part): offset for topic, part, offset in query("SELECT * FROM places")}
        self.n, self.head, last_kind = query("SELECT n, hash, kind FROM entries ORDER BY n DESC").fetchone()
        self.opened_at, header = query("SELECT ts, body FROM entries ORDER BY n").fetchone()
        self.is_sealed, self.header = last_kind == "seal", orjson.loads(header)
        sizes = dict(query(f"SELECT kind IN {_OPENING}, sum(length(body) + {_ROW_BYTES}) FROM entries GROUP BY 1"))
        self.checkpoint_bytes, self.other_bytes = sizes.get(1, 0), sizes.get(0, 0)

    def append(self, entry: Entry) -> bool:
        """Returns False for an event that this file or the one before it holds."""
        known = "SELECT 1 FROM entries WHERE id = ?"
        if entry.id and self._previous and self._previous.execute(known, (entry.id,)).fetchone():
            return False
        entry = entry._replace(n=self.n + 1)
        head = entry.chained_to(self.head)
        insert = "INSERT OR IGNORE INTO entries VALUES (?,?,?,?,?,?,?,?,?)"
        if not self._database.execute(insert, (*entry[:-1], head)).rowcount:
            return False
        self.n, self.head = entry.n, head
        if entry.kind in _OPENING:
            self.checkpoint_bytes += len(entry.body) + _ROW_BYTES
        else:
            self.other_bytes += len(entry.body) + _ROW_BYTES
        if entry.kind == "beats":
            self._database.execute("DELETE FROM open_beats WHERE part = ? AND cluster = ?", (entry.part, entry.cluster))
        return True

    def keep_open(self, runs: Iterable[Entry]) -> None:
        """Stores runs of heartbeats that may still grow, and so are not yet part of the chain."""
        for run in runs:
            row = (run.part, run.position, run.cluster, run.ts, run.body)
            self._database.execute("INSERT OR REPLACE INTO open_beats VALUES (?,?,?,?,?)", row)

    def save(self, places: Mapping[tuple[str, int], int]) -> None:
        """Entries, and the places that they were read from, are stored together or not at all."""
        moved = [(*place, offset) for place, offset in places.items() if self.places.get(place) != offset]
        self._database.executemany("INSERT OR REPLACE INTO places VALUES (?,?,?)", moved)
        self._database.commit()
        self.places = dict(places)

    def start_next(self, checkpoints: Iterable[Entry], places: Places) -> None:
        """The file is built under another name, so that a crash leaves none without its checkpoints."""
        if not self.is_sealed:
            self.append(entry_of("seal", b""))
            self.save(places)
        self.close()
        self._previous = sqlite3.connect(self.path) if self.number else None
        self.number, self.places = self.number + 1, {}
        draft = self.path.with_suffix(".new")
        for leftover in self._directory.glob("audit-[0-9]*.new*"):
            leftover.unlink()
        self._database = sqlite3.connect(draft)
        with closing(self._database):
            self._database.executescript(store.SCHEMA)
            header = {
                "format": store.FORMAT,
                "file": self.number,
                "previous": self.head.hex(),
                "engine": ENGINE_VERSION,
                "release": __version__,
            }
            for entry in (entry_of("header", orjson.dumps(header)), *checkpoints):
                self.append(entry)
            self.save(places)
        self._open(draft.rename(self.path))

    def delete(self, path: Path, cause: str) -> None:
        """An older file. The chain records it first."""
        body = {"file": store.file_number(path), "bytes": path.stat().st_size, "cause": cause}
        self.append(entry_of("pruned", orjson.dumps(body)))
        self._database.commit()
        if self._previous and store.file_number(path) == self.number - 1:
            self._previous.close()
            self._previous = None
        path.unlink()
        log.warning("deleted %s because of %s", path.name, cause)

    def close(self) -> None:
        if self._previous:
            self._previous.close()
        try:
            # Out of WAL mode the file stands alone, and can be read from read-only storage.
            self._database.rollback()
            self._database.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.Error as error:
            log.debug("the file stays in WAL mode: %s", error)
        self._database.close()
