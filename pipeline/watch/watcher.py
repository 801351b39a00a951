"""Lists a cluster, watches it, and publishes its log. Each kind is followed by itself, within one epoch."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from pipeline import __version__
from pipeline.model.base import Fault, Json, clip, without_addresses
from pipeline.model.names import is_essential
from pipeline.model.times import SECOND
from pipeline.model.wire import Stream
from pipeline.telemetry import LISTINGS, RECORDS, WATCH_UP, Trouble, now_ms
from pipeline.watch.api import Api
from pipeline.watch.follower import Follower, Timing
from pipeline.watch.kinds import watched_paths
from pipeline.watch.outbox import CONNECTING, MOST_BUFFERED, Outbox

log = logging.getLogger(__name__)

Publish = Callable[[str, bytes], None]
# The config to log, and the person or revision behind its last change.
ConfigSource = Callable[[], tuple[Json, str | None]]

_TROUBLE_REPEATED_EVERY = 30 * SECOND


class _Epoch:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._api, self._timing = watcher, watcher.api, watcher.timing
        self._uid, (self._paths, self._in_doubt) = self._api.cluster_uid(), watched_paths(self._api)
        self.stream = Stream(watcher.name, secrets.token_hex(8), uid=self._uid)
        self._outbox = Outbox(self._paths)
        self._ended = threading.Event()
        self.end_reason = ""

    def end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self._ended.set()
        self._outbox.close()

    def _publish(self, records: Iterable[bytes]) -> None:
        for data in records:
            self._watcher.publish(self._watcher.name, data)
            RECORDS.labels("watch").inc()

    def run(self) -> None:
        config, by = self._watcher.config_source()
        self._publish([self.stream.write("begin", now_ms(), config=config)])
        for kind, path in self._paths.items():
            threading.Thread(
                target=Follower(self._api, kind, path, self._outbox, self._timing).run, daemon=True
            ).start()
        threading.Thread(target=self._survey, daemon=True).start()
        self._publish_listing()
        if self._ended.is_set():
            return
        self._publish([self.stream.write("end", now_ms(), version=__version__, by=by)])
        LISTINGS.labels(self._watcher.name).inc()
        self._outbox.hurry()
        while not self._ended.is_set():
            changes, down, _ = self._outbox.take()
            if self._outbox.closed:
                return
            down |= self._in_doubt
            fields: Json = {}
            # A full outbox means that the watch threads were held up, so the view is old.
            if kinds := sorted(down) + ["backlog"] * (len(changes) >= MOST_BUFFERED):
                fields["down"] = kinds
            if (latest := self._watcher.config_source())[0] != config:
                config, by = latest
                fields |= {"config": config, "by": by}
            self._publish(self.stream.batches(now_ms(), changes, **fields))
            self._watcher.note_health(down)

    def _publish_listing(self) -> None:
        """Until pods and nodes are listed, and every other kind is too, has failed, or is taking too long."""
        deadline = None
        while not self._ended.is_set():
            changes, down, unlisted = self._outbox.take()
            if changes and not self._outbox.closed:
                self._publish(self.stream.batches(now_ms(), changes))
            self._watcher.note_health(down or {"listing": CONNECTING})
            if not any(map(is_essential, unlisted)):
                deadline = deadline or time.monotonic() + self._timing.straggler_seconds
                if CONNECTING not in down.values() or time.monotonic() > deadline:
                    return

    def _survey(self) -> None:
        while not self._ended.wait(self._timing.survey_seconds):
            try:
                uid, (paths, in_doubt) = self._api.cluster_uid(), watched_paths(self._api)
            except Exception as error:
                log.debug("%s: %s", self._watcher.name, error)  # The watches report an API server that is down.
                continue
            if uid != self._uid or (not in_doubt and (paths != self._paths or self._in_doubt)):
                self.end("a kind was installed or removed, or the cluster was replaced")


class Watcher:
    def __init__(
        self, name: str, api: Api, publish: Publish, config_source: ConfigSource, timing: Timing | None = None
    ) -> None:
        self.name, self.api, self.publish, self.config_source = name, api, publish, config_source
        self.timing = timing or Timing()
        self.trouble = Trouble(log, name)
        self.healthy = False
        self._epoch: _Epoch | None = None
        self._stopped = threading.Event()
        self._troubles = Stream(name, secrets.token_hex(8))
        self._told, self._told_at = "", 0

    def note_health(self, down: dict[str, str]) -> None:
        self.healthy = not down
        WATCH_UP.labels(self.name).set(self.healthy)
        if not down:
            self.trouble.clear()
            self._told = ""
        elif problems := [problem for problem in down.values() if problem != CONNECTING]:
            self.trouble.report(self.trouble.problem or problems[0])
        if self.trouble.problem and any(kind == "listing" or is_essential(kind) for kind in down):
            self._tell_the_hub(without_addresses(self.trouble.problem))

    def _tell_the_hub(self, problem: str) -> None:
        """Or a cluster that was never reached would be missing from every list."""
        if problem != self._told or abs(now_ms() - self._told_at) >= _TROUBLE_REPEATED_EVERY:
            self._told, self._told_at = problem, now_ms()
            with suppress(Fault):  # The trouble may be with Kafka.
                self.publish(self.name, self._troubles.write("trouble", now_ms(), reason=clip(problem)))

    def relist(self, epoch: str) -> None:
        """A request for an epoch that is over is stale."""
        if self._epoch and self._epoch.stream.epoch == epoch:
            self._epoch.end("the engine asked for it")

    def stop(self) -> None:
        self._stopped.set()
        if self._epoch:
            self._epoch.end("stopping")

    def run(self) -> None:
        failures = 0
        while not self._stopped.is_set():
            started = time.monotonic()
            try:
                self._epoch = epoch = _Epoch(self)
                if not self._stopped.is_set():
                    log.log(
                        logging.DEBUG if failures else logging.INFO,
                        "%s: listing, as epoch %s",
                        self.name,
                        epoch.stream.epoch,
                    )
                    epoch.run()
                if not self._stopped.is_set():
                    log.info("%s: listing again: %s", self.name, epoch.end_reason)
            except Exception as error:
                log.debug("%s: the epoch failed", self.name, exc_info=True)
                self.trouble.report(error)
            if self._epoch:
                self._epoch.end("failed")
            self.note_health({"listing": CONNECTING})
            failures = failures + 1 if time.monotonic() - started < 60 else 0
            self._stopped.wait(self.timing.backoff(failures))
