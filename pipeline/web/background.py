"""Work that may take longer than a page should. The page shows its last result, and is brought up to date."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from pipeline.model.base import Fault, Json

log = logging.getLogger(__name__)

_MOST_KEPT = 8
_WAIT_SECONDS = 0.06
_SHORTEST_REST_SECONDS = 1.5
_REST_FOR_WORK = 10
_OLDEST_SECONDS = 30  # after its rest


@dataclass
class _Job:
    result: Json | None = None  # with `error` if the work failed
    again_at: float = 0
    is_running: bool = False
    has_ended: threading.Event = field(default_factory=threading.Event)


class Background:
    def __init__(self, is_final: bool = False) -> None:
        """`is_final`: a result never changes."""
        self._is_final = is_final
        self._jobs: dict[Hashable, _Job] = {}
        self._lock, self._one_at_a_time = threading.Lock(), threading.Lock()

    def result(self, key: Hashable, work: Callable[[], Json]) -> Json | None:
        """None while there is none yet."""
        with self._lock:
            job = self._jobs.pop(key, _Job())
            self._jobs[key] = job
            if len(self._jobs) > _MOST_KEPT:
                del self._jobs[next(iter(self._jobs))]
            if not job.is_running and time.monotonic() >= job.again_at:
                if time.monotonic() > job.again_at + _OLDEST_SECONDS:
                    job.result, job.has_ended = None, threading.Event()
                job.is_running = True
                threading.Thread(target=self._run, args=(key, job, work), daemon=True).start()
        job.has_ended.wait(_WAIT_SECONDS)
        return job.result

    def _run(self, key: Hashable, job: _Job, work: Callable[[], Json]) -> None:
        with self._one_at_a_time:
            if self._jobs.get(key) is not job:
                return  # Nobody waits for it any more.
            started = time.monotonic()
            try:
                job.result = work()
            except Exception as error:
                log.debug("a page's work failed", exc_info=True)
                job.result = {"error": str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}"}
            rest = max(_SHORTEST_REST_SECONDS, _REST_FOR_WORK * (time.monotonic() - started))
            job.again_at = float("inf") if self._is_final and "error" not in job.result else time.monotonic() + rest
            job.is_running = False
            job.has_ended.set()
