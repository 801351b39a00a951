"""Checks an audit directory: its hash chain, then every event against a recomputation."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import orjson

from pipeline.audit import store
from pipeline.audit.replay import Replay
from pipeline.audit.store import Damaged, Entry
from pipeline.engine.cluster import Step
from pipeline.engine.output import ENGINE_VERSION, split_id
from pipeline.model.base import MALFORMED, plural, some
from pipeline.model.events import TOPIC_OF, Event, event_bytes

_ACTUATION = b'"kind":"actuation"'
_SCRATCH_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32768;
CREATE TABLE recorded (id TEXT PRIMARY KEY, n INTEGER, digest BLOB) WITHOUT ROWID; -- no digest once it is matched
CREATE TABLE folded (record TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE vouched (body BLOB PRIMARY KEY);
"""


@dataclass
class Verified:
    files: int = 0
    entries: int = 0
    head: str = ""
    matched: int = 0
    not_stored: int = 0  # recomputed next to a gap or the log's ends, where the sink may not have had them
    not_recomputed: int = 0  # their input is not here, or another engine version made them
    signed: int = 0  # records whose signatures are valid
    unsigned: int = 0  # of clusters that had pinned no key
    refused: int = 0
    recomputed_by: list[str] = field(default_factory=list)  # releases, for what other engine versions made
    notes: list[str] = field(default_factory=list)


def _check_link(file: Path, entry: Entry, last: tuple[Path, Entry] | None) -> bytes:
    """Returns the hash that the entry must be chained to."""
    place = f"{file.name}, entry {entry.n}"
    if last and last[0] == file:
        if entry.n != last[1].n + 1:
            raise Damaged(f"{file.name}: entries {last[1].n + 1} to {entry.n - 1} are missing")
        return last[1].hash
    try:
        header = orjson.loads(entry.body) if entry.kind == "header" else {}
        previous, number = bytes.fromhex(header["previous"]), header["file"]
    except MALFORMED:
        raise Damaged(f"{place}: the file's header is missing or changed") from None
    if last and number != store.file_number(last[0]) + 1:
        raise Damaged(
            f"{store.file_path(Path(), store.file_number(last[0]) + 1)} is missing, "
            f"between {last[0].name} and {file.name}"
        )
    if last and (last[1].kind != "seal" or previous != last[1].hash):
        raise Damaged(f"{last[0].name}: it ends at entry {last[1].n}, which is not where {file.name} goes on")
    return previous


def check_chain(replay: Replay, known_head: str | None, result: Verified) -> None:
    if empty := next((file for file, last in replay.extents.items() if not last), None):
        raise Damaged(f"{empty.name}: all of its entries are missing")
    last = None
    for file, entry in replay.entries():
        if entry.chained_to(_check_link(file, entry, last)) != entry.hash:
            raise Damaged(
                f"{file.name}, entry {entry.n} "
                f"({entry.kind}{f' {entry.id}' if entry.id else ''}): it was changed after it "
                "was written"
            )
        if last is None and entry.n > 1:
            result.notes.append(f"the chain starts at {file.name}; earlier files were archived or deleted")
        if known_head and entry.hash.hex() == known_head.lower():
            known_head = None
        last, result.entries = (file, entry), result.entries + 1
    if known_head:
        raise Damaged(
            f"the head {known_head} is not in this chain: the log was cut short or rewritten, or it is in another file"
        )
    if last:
        result.files, result.head = len(replay.extents), last[1].hash.hex()
        if last[1].kind == "seal":
            result.notes.append(f"{last[0].name} is sealed, so the chain goes on in a file that is not here")


def first_difference(recorded: object, recomputed: object, path: str = "") -> str:
    if isinstance(recorded, dict) and isinstance(recomputed, dict):
        for key in sorted({*recorded, *recomputed}):
            if recorded.get(key, ...) != recomputed.get(key, ...):
                return first_difference(recorded.get(key), recomputed.get(key), f"{path}.{key}".lstrip("."))
    return f"{path or 'the bytes'}: recorded {recorded!r:.200}, recomputed {recomputed!r:.200}"


class _Comparison:
    """Events reach the sink in no fixed order beside their input, so they are matched through a scratch table."""

    def __init__(self, replay: Replay, scratch: sqlite3.Connection, result: Verified) -> None:
        self._replay, self._scratch, self._result = replay, scratch, result
        # By partition, then by cluster and topic: the first event found missing since one was found stored.
        self._holes: dict[int, dict[tuple[str, str], str | None]] = {}
        self._signed_between: dict[str, tuple[int, int]] = {}  # by cluster
        replay.on_break = self._break

    def _break(self, part: int | None) -> None:
        self._holes = {} if part is None else {other: holes for other, holes in self._holes.items() if other != part}

    def run(self) -> None:
        self._scratch.executescript(_SCRATCH_SCHEMA)
        recorded = (entry for _, entry in self._replay.recorded() if _ACTUATION not in entry.body)
        rows = ((entry.id, entry.n, sha256(entry.body).digest()) for entry in recorded)
        self._scratch.executemany("INSERT OR IGNORE INTO recorded VALUES (?,?,?)", rows)
        for file, entry, step in self._replay.steps(any_engine=False):
            out = step.out
            if any(event.get("code") == "state_lost" for event in out.events):
                self._break(entry.part)
            if self._replay.window.holds(out.cluster, out.ts):
                self._count_signature(step)
                if not step.is_repeat:
                    self._scratch.execute(
                        "INSERT OR IGNORE INTO folded VALUES (?)", (f"{out.cluster}/{out.epoch}/{out.seq}",)
                    )
                source = f"{file.name}, entry {entry.n}"
                for event in out.events:
                    if event["kind"] != "relist":
                        self._compare(event, entry.part, source)
        self._check_leftovers()
        self._check_results()

    def _count_signature(self, step: Step) -> None:
        self._result.signed += step.is_signed
        self._result.refused += step.is_refused
        self._result.unsigned += bool(step.cluster and not (step.is_signed or step.is_retirement))
        if step.result and step.is_signed:
            self._scratch.execute("INSERT OR IGNORE INTO vouched VALUES (?)", (event_bytes(step.result),))
        if step.is_signed and step.cluster and step.cluster.link.trust.keys:
            self._signed_between[step.out.cluster] = (
                self._signed_between.get(step.out.cluster, (step.out.ts,))[0],
                step.out.ts,
            )

    def _check_results(self) -> None:
        """Any cluster can write the `actuations` topic, so what came from there is held against the signed log."""
        strays = []
        for _, entry in self._replay.recorded() if self._signed_between else ():
            start, end = self._signed_between.get(entry.cluster, (0, 0))
            if (
                start < entry.ts < end
                and _ACTUATION in entry.body
                and not self._scratch.execute("SELECT 1 FROM vouched WHERE body = ?", (entry.body,)).fetchone()
            ):
                strays.append(entry.id or "")
        if strays:
            self._result.notes.append(
                f"{plural(len(strays), 'actuation')} with no signed record in the log: {some(strays)}"
            )

    def _stored(self, number: int) -> tuple[str, bytes]:
        """An entry's place, for a message, and its body."""
        file, entry = next(self._replay.entries(after=number - 1))
        return f"{file.name}, entry {number}", entry.body

    def _compare(self, event: Event, part: int, source: str) -> None:
        row = self._scratch.execute("SELECT n, digest FROM recorded WHERE id = ?", (event["id"],)).fetchone()
        holes, stream = self._holes.setdefault(part, {}), (event["cluster"], TOPIC_OF[event["kind"]])
        if row is None:
            self._result.not_stored += 1
            if stream in holes:
                holes[stream] = (
                    holes[stream] or f"{source} gives the {event['kind']} {event['id']}, which was not recorded"
                )
            return
        if row[1] is None:
            return  # A bad record that came twice gives one event.
        if row[1] != sha256(event_bytes(event)).digest():
            place, body = self._stored(row[0])
            raise Damaged(
                f"{place}: the {event['kind']} {event['id']} differs at {first_difference(orjson.loads(body), event)}"
            )
        if hole := holes.get(stream):
            raise Damaged(hole)
        holes[stream] = None
        self._result.matched += 1
        self._scratch.execute("UPDATE recorded SET digest = NULL WHERE id = ?", (event["id"],))

    def _check_leftovers(self) -> None:
        for event_id, number in self._scratch.execute("SELECT id, n FROM recorded WHERE digest IS NOT NULL ORDER BY n"):
            try:
                cluster, epoch, seq, _, engine = split_id(event_id)
            except ValueError:
                raise Damaged(f"{self._stored(number)[0]}: {event_id} is not an id that the engine gives") from None
            folded = self._scratch.execute(
                "SELECT 1 FROM folded WHERE record = ?", (f"{cluster}/{epoch}/{seq}",)
            ).fetchone()
            if folded and engine == ENGINE_VERSION:
                raise Damaged(f"{self._stored(number)[0]}: {event_id} was recorded, but its input does not give it")
            self._result.not_recomputed += 1


def verify(replay: Replay, known_head: str | None = None) -> Verified:
    """Raises `Damaged` at the first difference."""
    result = Verified()
    check_chain(replay, known_head, result)
    # An empty name is a database on disk that is deleted when it is closed.
    with closing(sqlite3.connect("")) as scratch:
        _Comparison(replay, scratch, result).run()
    result.notes += replay.notes
    result.recomputed_by = sorted(filter(None, replay.other_engines.values()))
    return result
