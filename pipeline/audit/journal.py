"""Writes the audit directory: input, events and gaps, within its limits of space."""

import fcntl
import logging
import sqlite3
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import orjson

from pipeline.audit import beats, store
from pipeline.audit.chain import Chain, Places, entry_of
from pipeline.audit.space import Limits, Space
from pipeline.audit.store import Entry
from pipeline.engine.output import ENGINE_VERSION
from pipeline.model.base import Fault, InputError, Json
from pipeline.model.events import Event
from pipeline.model.times import parse_time
from pipeline.model.wire import RESET_PREFIX
from pipeline.telemetry import AUDIT_USED, Trouble, now_ms

log = logging.getLogger(__name__)

HEAD_EVERY_SECONDS = 60
TIDY_EVERY_SECONDS = 10
_MOST_UNSAVED_EVENTS = 10_000


class Journal(ABC):
    """Each host's subclass brings the checkpoints with which a file can be replayed alone."""

    def __init__(self, directory: Path, limits: Limits) -> None:
        self._directory, self._limits = directory, limits
        # Set where scaling depends on this process. A failed write then costs the input, and is not an error.
        self.outlives_its_disk = False
        self._space = Space(directory, limits)
        self._runs: dict[tuple[int, str], beats.Run] = {}
        self._grown_runs: set[tuple[int, str]] = set()
        self._in_gap: set[int] = set()  # partitions whose input is not stored
        self._unsaved: deque[Entry] = deque(maxlen=_MOST_UNSAVED_EVENTS)
        self._disk = Trouble(log, f"{directory}: cannot write the audit files")
        self._announced, self._tidied_at = store.NO_HASH, 0.0
        with self._writing():
            self._take_lock()
            self._chain = Chain(directory)
            self.places: Places = dict(self._chain.places)
            self._resume()
            self._tidy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(clean=error is None)

    def _take_lock(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._lock = (self._directory / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise InputError(
                f"{self._directory}: another fleetscale is writing here; stop it, or give another --data"
            ) from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, store.Damaged) as error:
            cause = getattr(error, "strerror", None) or error
            if not self.outlives_its_disk:
                raise Fault(f"{self._directory}: cannot write the audit files: {cause}") from None
            self._disk.report(cause)
            self._chain.close()
            self._runs, self._grown_runs = {}, set()
            AUDIT_USED.set(1)

    def announce_head(self) -> Json | None:
        """Logs the chain's head and returns it, if it has moved."""
        chain = self._chain
        if self._announced == chain.head or self._disk.problem:
            return None
        self._announced = chain.head
        log.info("the chain's head is entry %d, %s", chain.n, chain.head.hex())
        return {"schema": 1, "kind": "head", "file": chain.number, "n": chain.n, "hash": chain.head.hex()}

    @abstractmethod
    def _read_back(self) -> None:
        """Takes up the last file, at a start."""

    @abstractmethod
    def _start_of_file(self) -> Iterable[Entry]:
        """What a new file opens with."""

    def _resume(self) -> None:
        chain = self._chain
        if chain.number:
            self._close_stored_runs()
            self._read_back()
        if chain.is_sealed or chain.header["engine"] != ENGINE_VERSION or chain.header["format"] != store.FORMAT:
            self._roll()

    def _close_stored_runs(self) -> None:
        for run in store.read_tail(self._chain.path)[1]:
            self._chain.append(run)
        self._chain.save(self._chain.places)

    def store_input(self, part: int, offset: int, key: str, data: bytes, may_pack: bool = True) -> None:
        self.places["changes", part] = offset + 1
        if self._disk.problem or part in self._in_gap:
            return
        with self._writing():
            if shortage := self._space.shortage:
                self._open_gap(part, f"{shortage}, so input and diagnoses from offset {offset} on are not stored")
            else:
                ts, heartbeat = beats.look_at(data)
                entry = Entry(0, "input", part, offset, key[:253], now_ms() if ts is None else ts, None, data)
                self._store_input(entry, heartbeat if may_pack else None)

    def _store_input(self, entry: Entry, heartbeat: beats.Heartbeat | None) -> None:
        key = entry.part, entry.cluster
        if not (heartbeat and key in self._runs and self._runs[key].extend(heartbeat)):
            # A reset is for every cluster of its partition, and must stay behind all that came before it.
            self._close_runs(None if entry.cluster.startswith(RESET_PREFIX) else key)
            if not heartbeat:
                self._chain.append(entry)
                return
            self._runs[key] = beats.Run(entry.part, entry.position, entry.cluster, heartbeat)
        self._grown_runs.add(key)

    def _close_runs(self, only: tuple[int, str] | None = None) -> None:
        for key in [only] if only else sorted(self._runs):
            if run := self._runs.pop(key, None):
                self._grown_runs.discard(key)
                self._chain.append(run.entry())

    def add_event(self, event: Event, data: bytes) -> bool:
        """Returns False for a repeat."""
        entry = Entry(0, "event", 0, 0, event["cluster"], parse_time(event["ts"]), event["id"], data)
        is_new, is_vital = True, event["kind"] != "diagnosis"
        if is_vital:
            self._unsaved.append(entry)
        if not self._disk.problem and (is_vital or not self._space.shortage):
            with self._writing():
                is_new = self._chain.append(entry)
        return is_new

    def agents_engine(self, part: int) -> int:
        """The engine version of the partition's latest events."""
        return self.places.get(("engine", part), ENGINE_VERSION)

    def _note_gap(self, topic: str, part: int, reason: str) -> None:
        log.warning("gap in %s, partition %d: %s", topic, part, reason)
        self._close_runs()
        body = {"topic": topic, "reason": reason, "engine": self.agents_engine(part)}
        self._chain.append(entry_of("gap", orjson.dumps(body), part))

    def _open_gap(self, part: int, reason: str) -> None:
        self._note_gap("changes", part, reason)
        self._in_gap.add(part)

    def commit(self) -> None:
        is_tidy_due = time.monotonic() - self._tidied_at > TIDY_EVERY_SECONDS
        if self._disk.problem and not is_tidy_due:
            return
        with self._writing():
            if self._disk.problem:
                self._tidied_at = time.monotonic()
                self._reopen()
            self._save()
            self._disk.clear()
            # Without room, a new file and its checkpoints only pay if this one can then be deleted in time.
            may_roll = not self._space.shortage or self._limits.delete_after is not None
            if may_roll and self._limits.is_roll_due(self._chain):
                self._roll()
                is_tidy_due = True
            if is_tidy_due:
                self._tidy()

    def _save(self) -> None:
        self._chain.keep_open(self._runs[key].entry() for key in self._grown_runs)
        self._chain.save(self.places)
        self._grown_runs.clear()
        self._unsaved.clear()

    def _reopen(self) -> None:
        """After a failed write: what was not saved is a gap, but for the latest decisions and their results."""
        self._chain = Chain(self._directory)
        if self._chain.is_sealed:
            self._chain.start_next(self._start_of_file(), self.places)
        self._close_stored_runs()
        for part in [part for topic, part in self.places if topic == "changes"]:
            self._open_gap(part, f"the files could not be written: {self._disk.problem}")
        for entry in self._unsaved:
            self._chain.append(entry)

    def _roll(self) -> None:
        self._close_runs()
        self._chain.start_next(self._start_of_file(), self.places)
        self._in_gap.clear()

    def _tidy(self) -> None:
        self._tidied_at = time.monotonic()
        self._space.tidy(self._chain)
        if self._in_gap and not self._space.shortage:
            self._roll()

    def _last_entries(self) -> Iterable[Entry]:
        """For a clean stop."""
        return ()

    def close(self, clean: bool) -> None:
        try:
            if clean and not self._disk.problem:
                with self._writing():
                    self._close_runs()
                    for entry in self._last_entries():
                        self._chain.append(entry)
                    self._save()
        finally:
            self._chain.close()
            self._lock.close()
