"""The last 30 days, arranged for the dashboard: decisions and spending from the audit files, and samples of the table.

It is one SQLite file beside the audit files, and no part of their chain. If deleted, only the samples are lost.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from pipeline.audit import store
from pipeline.model.base import MALFORMED, Fault, Json
from pipeline.model.teams import team_name
from pipeline.model.times import DAY, HOUR, MINUTE, SECOND, parse_time

FORMAT = 1
KEPT = 30 * DAY
FLEET = ""  # in place of a cluster's name
# Samples come in two steps: fine ones for the last hours, and coarse ones for all of the time.
FINE, COARSE = 2 * SECOND, 5 * MINUTE
FINE_KEPT = 6 * HOUR
_ENTRIES_AT_ONCE = 50_000

_SCHEMA = f"""
BEGIN;
CREATE TABLE progress (file INTEGER, n INTEGER);
INSERT INTO progress VALUES (0, 0);
CREATE TABLE decisions (
    id TEXT PRIMARY KEY, cluster TEXT, ts INTEGER, pool TEXT, action TEXT, current INTEGER, target INTEGER,
    mode TEXT, apply INTEGER, reason TEXT
);
CREATE INDEX decisions_by_time ON decisions (ts);
CREATE INDEX decisions_by_cluster ON decisions (cluster, ts);
CREATE TABLE outcomes (id TEXT PRIMARY KEY, ts INTEGER, outcome TEXT) WITHOUT ROWID;
CREATE TABLE spending (
    per TEXT, cluster TEXT, ts INTEGER, name TEXT, cost REAL, node_hours REAL, requested_hours REAL,
    PRIMARY KEY (per, cluster, ts, name)
) WITHOUT ROWID;
CREATE TABLE samples (step INTEGER, cluster TEXT, ts INTEGER, body BLOB, PRIMARY KEY (step, cluster, ts)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_ADD_SPENDING = """
INSERT INTO spending VALUES (?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET
    cost = coalesce(cost + excluded.cost, cost, excluded.cost),
    node_hours = node_hours + excluded.node_hours,
    requested_hours = requested_hours + excluded.requested_hours
"""
_NEW_EVENTS = """
SELECT CAST(body AS BLOB) FROM entries
WHERE n > ? AND n <= ? AND kind = 'event' AND NOT instr(body, CAST('"kind":"diagnosis"' AS BLOB)) ORDER BY n
"""


def _add_event(database: sqlite3.Connection, event: Json) -> None:
    ts = parse_time(event["ts"])
    if event["kind"] == "decision" and event["action"] != "none":
        fields = [event[name] for name in ("pool", "action", "current", "target", "mode", "apply", "reason")]
        database.execute(
            "REPLACE INTO decisions VALUES (?,?,?,?,?,?,?,?,?,?)", (event["id"], event["cluster"], ts, *fields)
        )
    elif event["kind"] == "actuation" and event["pool"]:
        database.execute("REPLACE INTO outcomes VALUES (?,?,?)", (str(event["decision"]), ts, str(event["outcome"])))
    elif event["kind"] == "usage" and event["node_hours"]:
        namespace, hour = event["namespace"], parse_time(event["start"]) // HOUR * HOUR
        names = {
            "cluster": event["cluster"],
            "pool": event["pool"] or "",
            "team": team_name(namespace, event["labels"]) if namespace else "",
        }
        amounts = event["cost"], event["node_hours"], event["node_hours"] if namespace else 0
        rows = [
            (per, where, hour, name, *amounts) for per, name in names.items() for where in (FLEET, event["cluster"])
        ]
        database.executemany(_ADD_SPENDING, rows)


class Index:
    def __init__(self, directory: Path, kept: int = KEPT) -> None:
        self.directory, self._kept = directory, min(kept, KEPT)
        self._path = directory / "index.sqlite"
        self._writer: sqlite3.Connection | None = None

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """From one thread only."""
        try:
            self._writer = self._writer or self._create()
            with self._writer:
                yield self._writer
        except sqlite3.Error as error:
            raise Fault(f"{self._path}: {error}; if it is damaged, delete it") from None

    def _create(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path)
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise Fault(f"{self._path}: has format {found}, and this release reads up to {FORMAT}; upgrade")
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + ("" if found else _SCHEMA))
        return database

    def read_on(self) -> bool:
        """Takes in some more of the audit files. Returns whether more are waiting."""
        with self._writing() as database:
            number, done = database.execute("SELECT * FROM progress").fetchone()
            for path in store.list_files(self.directory):
                if store.file_number(path) < number:
                    continue
                with store.reading(path) as source:
                    ends = "SELECT (SELECT min(n) FROM entries), (SELECT max(n) FROM entries)"
                    first, last = source.execute(ends).fetchone()
                    upto = min(last or 0, max(done, first or 0) + _ENTRIES_AT_ONCE)
                    for (body,) in source.execute(_NEW_EVENTS, (done, upto)):
                        with suppress(*MALFORMED):
                            _add_event(database, orjson.loads(body))
                if upto > done:
                    database.execute("UPDATE progress SET file = ?, n = ?", (store.file_number(path), upto))
                    return bool(upto < last or path != store.list_files(self.directory)[-1])
        return False

    def add_samples(self, samples: Iterable[tuple[int, str, Json]], now: int) -> None:
        """Each with its step and cluster. A later one within the same step replaces it."""
        with self._writing() as database:
            rows = ((step, cluster, now // step * step, orjson.dumps(body)) for step, cluster, body in samples)
            database.executemany("REPLACE INTO samples VALUES (?,?,?,?)", rows)

    def forget_the_old(self, now: int) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM samples WHERE step = ? AND ts < ?", (FINE, now - FINE_KEPT))
            for table in ("decisions", "outcomes", "spending", "samples"):
                database.execute(f"DELETE FROM {table} WHERE ts < ?", (now - self._kept,))

    def _rows(self, query: str, **values: Any) -> list[Json]:
        try:
            with closing(sqlite3.connect(f"{self._path.resolve().as_uri()}?mode=ro", uri=True)) as database:
                database.row_factory = sqlite3.Row
                return list(map(dict, database.execute(query, values)))
        except sqlite3.Error:
            return []  # It is still being made, or its writer has reported why not.

    def decisions(self, cluster: str, pool: str, since: int, most: int, skip: int = 0) -> list[Json]:
        """The newest first."""
        where = "decisions.ts >= :since" + " AND cluster = :cluster" * bool(cluster) + " AND pool = :pool" * bool(pool)
        query = f"""SELECT decisions.*, outcome FROM decisions LEFT JOIN outcomes USING (id) WHERE {where}
            ORDER BY decisions.ts DESC, decisions.rowid DESC LIMIT :most OFFSET :skip"""
        return self._rows(query, cluster=cluster, pool=pool, since=since, most=most, skip=skip)

    def samples(self, cluster: str, since: int, step: int) -> list[Json]:
        query = "SELECT ts, body FROM samples WHERE step = :step AND cluster = :cluster AND ts >= :since ORDER BY ts"
        rows = self._rows(query, step=step, cluster=cluster, since=since)
        return [orjson.loads(row["body"]) | {"ts": row["ts"], "step": step} for row in rows]

    def spending(self, per: str, cluster: str, since: int, step: int) -> list[Json]:
        """`per` cluster, pool or team, in each step of time."""
        query = """SELECT ts / :step * :step AS start, name, sum(cost) AS cost, sum(node_hours) AS node_hours,
            sum(requested_hours) AS requested_hours FROM spending
            WHERE per = :per AND cluster = :cluster AND ts >= :since GROUP BY 1, 2 ORDER BY 1, 2"""
        return self._rows(query, per=per, cluster=cluster, since=since // HOUR * HOUR, step=step)
