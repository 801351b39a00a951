"""Lists a cluster, watches it, and publishes its log. Anything that breaks the thread of changes starts a new epoch."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from pipeline import __version__
from pipeline.model.base import Fault, Json
from pipeline.model.wire import Stream
from pipeline.telemetry import LISTINGS, RECORDS, WATCH_UP, Trouble, now_ms
from pipeline.watch.api import Api, ApiError
from pipeline.watch.kinds import api_version, watched_paths
from pipeline.watch.outbox import MOST_BUFFERED, Outbox

log = logging.getLogger(__name__)

Publish = Callable[[str, bytes], None]
# The config to log, and the person or revision behind its last change.
ConfigSource = Callable[[], tuple[Json, str | None]]


@dataclass(frozen=True)
class Timing:
    watch_seconds: int = 20
    grace_seconds: int = 10
    survey_seconds: float = 15
    longest_backoff_seconds: float = 15


def _backoff(failures: int, timing: Timing) -> float:
    return min(timing.longest_backoff_seconds, 0.25 * 2.0 ** min(failures, 10)) * random.uniform(0.5, 1)


class _Epoch:
    def __init__(self, watcher: "Watcher") -> None:
        self._watcher, self._api, self._timing = watcher, watcher.api, watcher.timing
        self._uid, self._paths = self._api.cluster_uid(), watched_paths(self._api)
        self.stream = Stream(watcher.name, secrets.token_hex(8), uid=self._uid)
        self._outbox = Outbox(watcher.name)
        self._ended = threading.Event()
        self.down: dict[str, str] = dict.fromkeys(self._paths, "connecting")
        self.end_reason = ""

    def end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self._ended.set()
        self._outbox.close()

    def _publish(self, records: list[bytes]) -> None:
        for data in records:
            self._watcher.publish(self._watcher.name, data)
            RECORDS.labels("watch").inc()

    def run(self) -> None:
        config, by = self._watcher.config_source()
        self._publish([self.stream.write("begin", now_ms(), config=config)])
        versions = {kind: self._list(kind, path) for kind, path in self._paths.items()}
        if self._ended.is_set():
            return
        self._publish([self.stream.write("end", now_ms(), version=__version__, by=by)])
        LISTINGS.labels(self._watcher.name).inc()
        for kind, version in versions.items():
            threading.Thread(target=self._keep_watching, args=(kind, version), daemon=True).start()
        threading.Thread(target=self._survey, daemon=True).start()
        while not self._ended.is_set():
            changes = self._outbox.take()
            if self._outbox.closed:
                return
            fields: Json = {}
            # A full outbox means that the watch threads were held up, so the view is old.
            if down := sorted(self.down.copy()) or ["backlog"] * (len(changes) >= MOST_BUFFERED):
                fields["down"] = down
            if (latest := self._watcher.config_source())[0] != config:
                config, by = latest
                fields |= {"config": config, "by": by}
            self._publish(list(self.stream.batches(now_ms(), changes, **fields)))
            self._watcher.note_health(self.down.copy())

    def _list(self, kind: str, path: str) -> str:
        version = ""
        for page in self._api.pages(path):
            if self._ended.is_set():
                break
            version = version or page["metadata"]["resourceVersion"]
            for item in page["items"] or ():
                self._outbox.add(kind, item | {"kind": kind, "apiVersion": api_version(path)})
            if changes := self._outbox.take(wait=False):
                self._publish(list(self.stream.batches(now_ms(), changes)))
        return version

    def _keep_watching(self, kind: str, version: str) -> None:
        versions, failures = [version], 0
        while not self._ended.is_set():
            started = time.monotonic()
            try:
                self._watch(kind, versions)
                # A server that ends every watch at once would otherwise be hammered.
                failures = 0 if time.monotonic() - started > 1 else failures + 1
            except ApiError as error:
                if error.status in (404, 410):
                    self.end(f"the watch of {kind} cannot go on ({error})")
                self.down[kind], failures = str(error), failures + 1
            except Exception as error:
                # A thread that died unseen would leave its watch looking healthy.
                self.end(f"the watch of {kind} failed: {error}")
            if failures:
                self.down.setdefault(kind, "reconnecting")
                self._ended.wait(_backoff(failures, self._timing))

    def _watch(self, kind: str, versions: list[str]) -> None:
        """`versions` holds the one to resume from."""
        timing, add = self._timing, self._outbox.add
        for lines in self._api.watch(self._paths[kind], versions[0], timing.watch_seconds, timing.grace_seconds):
            if self._outbox.closed:
                return
            if kind in self.down:
                del self.down[kind]
                self._outbox.hurry()
            for line in lines:
                event = orjson.loads(line)
                change, obj = event["type"], event["object"]
                if change == "ERROR":
                    # Under HTTP 200. A version from the future means that the cluster's store was restored.
                    expired = obj.get("code") == 410 or "Too large resource version" in str(obj.get("message"))
                    raise ApiError(f"{obj.get('code')} {obj.get('message')}", 410 if expired else 500)
                if change != "BOOKMARK":
                    add(kind, obj, change == "DELETED")
                versions[0] = obj["metadata"]["resourceVersion"]

    def _survey(self) -> None:
        while not self._ended.wait(self._timing.survey_seconds):
            try:
                if (self._api.cluster_uid(), watched_paths(self._api)) != (self._uid, self._paths):
                    self.end("Kueue was installed or removed, or the cluster was replaced")
            except Fault as error:
                log.debug("%s: %s", self._watcher.name, error)  # The watches report an API server that is down.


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

    def note_health(self, down: dict[str, str]) -> None:
        self.healthy = not down
        WATCH_UP.labels(self.name).set(self.healthy)
        if not down:
            self.trouble.clear()
        elif problems := [problem for problem in down.values() if not problem.endswith("connecting")]:
            self.trouble.report(self.trouble.problem or problems[0])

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
            self.note_health({"listing": "connecting"})
            failures = failures + 1 if time.monotonic() - started < 60 else 0
            self._stopped.wait(_backoff(failures, self.timing))
