"""The audit directory: numbered SQLite files of hash-chained entries. docs/audit.md describes the format."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from pipeline.model.base import Fault, InputError

FORMAT = 2
NO_HASH = bytes(32)

SCHEMA = f"""
CREATE TABLE entries (
    n INTEGER PRIMARY KEY, kind TEXT NOT NULL, part INTEGER NOT NULL, position INTEGER NOT NULL,
    cluster TEXT NOT NULL, ts INTEGER NOT NULL, id TEXT, body BLOB NOT NULL, hash BLOB NOT NULL
);
CREATE UNIQUE INDEX event_ids ON entries (id) WHERE id IS NOT NULL;
CREATE TABLE places (topic TEXT, part INTEGER, next INTEGER NOT NULL, PRIMARY KEY (topic, part));
CREATE TABLE open_beats (
    part INTEGER, position INTEGER, cluster TEXT, ts INTEGER, body BLOB, PRIMARY KEY (part, cluster)
);
PRAGMA user_version = {FORMAT};
"""


class Entry(NamedTuple):
    n: int
    kind: str  # header, hub, checkpoint, tail, input, beats, event, gap, pruned or seal
    part: int
    position: int
    cluster: str
    ts: int
    id: str | None
    body: bytes
    hash: bytes = b""

    def chained_to(self, previous: bytes) -> bytes:
        fields = f"{self.n}\0{self.kind}\0{self.part}\0{self.position}\0{self.cluster}\0{self.ts}\0{self.id or ''}\0"
        return sha256(previous + fields.encode() + self.body).digest()


class Damaged(Fault):
    pass


def file_path(directory: Path, number: int) -> Path:
    return directory / f"audit-{number:06d}.sqlite"


def file_number(path: Path) -> int:
    match = re.fullmatch(r"audit-(\d+)\.sqlite", path.name)
    return int(match[1]) if match else 0


def list_files(directory: Path) -> list[Path]:
    return sorted((path for path in directory.glob("audit-*.sqlite") if file_number(path)), key=file_number)


def files_to_read(path: Path) -> list[Path]:
    files = [path] if path.is_file() else list_files(path)
    if not files:
        raise InputError(
            f"{path}: holds no audit files; give the --data directory of run or audit, or one file from it"
        )
    return files


def check_format(path: Path, database: sqlite3.Connection) -> None:
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found > FORMAT:
        raise InputError(f"{path}: has audit format {found}, and this release reads up to {FORMAT}; upgrade")


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            check_format(path, database)
            yield database
    except sqlite3.Error as error:
        raise Damaged(f"{path.name}: cannot be read: {error}") from None


def read_entries(path: Path, *kinds: str, after: int = 0, upto: int = 2**62) -> Iterator[Entry]:
    wanted = f"AND kind IN ({','.join('?' * len(kinds))})" if kinds else ""
    columns = "n, kind, part, position, cluster, ts, id, CAST(body AS BLOB), CAST(hash AS BLOB)"
    with reading(path) as database:
        rows = database.execute(
            f"SELECT {columns} FROM entries WHERE n > ? AND n <= ? {wanted} ORDER BY n", (after, upto, *kinds)
        )
        yield from map(Entry._make, rows)


def events_between(path: Path, first_id: str, last_id: str) -> list[bytes]:
    with reading(path) as database:
        query = "SELECT CAST(body AS BLOB) FROM entries INDEXED BY event_ids WHERE id BETWEEN ? AND ? ORDER BY n"
        return [body for (body,) in database.execute(query, (first_id, last_id))]


def read_tail(path: Path) -> tuple[int, list[Entry]]:
    """The number of the last entry, and the runs of heartbeats that follow it and are not yet chained."""
    with reading(path) as database:
        database.execute("BEGIN")  # Both as of one moment.
        (last,) = database.execute("SELECT coalesce(max(n), 0) FROM entries").fetchone()
        if database.execute("PRAGMA user_version").fetchone() == (1,):
            return last, []
        rows = database.execute("SELECT ?, 'beats', part, position, cluster, ts, NULL, body FROM open_beats", (last,))
        return last, [Entry(*row) for row in rows]


def last_written(path: Path) -> int:
    with reading(path) as database:
        if (last := database.execute("SELECT ts FROM entries ORDER BY n DESC").fetchone()) is None:
            raise Damaged(f"{path.name}: all of its entries are missing")
        return int(last[0])
