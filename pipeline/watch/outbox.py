"""Gathers one epoch's slim changes from its watch threads, and says when they should leave."""

import logging
import threading
import time

from pipeline.model.base import MALFORMED, Fault, Json, describe_malformed
from pipeline.model.slim import Slimmer, is_urgent
from pipeline.model.wire import BATCH_CHANGES

log = logging.getLogger(__name__)

URGENT_SECONDS = 0.02
ORDINARY_SECONDS = 0.25
HEARTBEAT_SECONDS = 1.0
# Beyond this the watch threads wait, and the API server's own buffers take over.
MOST_BUFFERED = 20_000


class Outbox:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._slimmer = Slimmer()
        self._changes: list[Json] = []
        self._due = 0.0
        self._turn = threading.Condition()
        self.closed = False

    def add(self, kind: str, obj: Json, deleted: bool = False) -> None:
        with self._turn:
            while len(self._changes) >= MOST_BUFFERED and not self.closed:
                self._turn.wait()
            if changes := self._slim(kind, obj, deleted):
                first = not self._changes
                self._changes += changes
                if len(self._changes) >= BATCH_CHANGES:
                    self._send_within(0)
                elif any(map(is_urgent, changes)):
                    self._send_within(URGENT_SECONDS)
                elif first:
                    self._send_within(ORDINARY_SECONDS)

    def _slim(self, kind: str, obj: Json, deleted: bool) -> list[Json]:
        try:
            return self._slimmer.delete(kind, obj) if deleted else self._slimmer.put(kind, obj)
        except MALFORMED as error:
            problem = f"cannot read {kind} {obj['metadata'].get('name')}: {describe_malformed(error)}"
            if kind in ("Pod", "Node"):
                raise Fault(problem) from None  # Without it, the cluster would look emptier than it is.
            log.warning("%s: %s; it is left out", self._cluster, problem)
            return self._slimmer.delete(kind, obj)

    def _send_within(self, seconds: float) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._turn.notify_all()

    def hurry(self) -> None:
        with self._turn:
            self._send_within(0)

    def take(self, wait: bool = True) -> list[Json]:
        """Waits until changes or a heartbeat are due."""
        with self._turn:
            while wait and not self.closed and (left := self._due - time.monotonic()) > 0:
                self._turn.wait(left)
            changes, self._changes = self._changes, []
            self._due = time.monotonic() + HEARTBEAT_SECONDS
            self._turn.notify_all()
            return changes

    def close(self) -> None:
        with self._turn:
            self.closed = True
            self._turn.notify_all()
