"""Logs, metrics and health, for every role."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest

from pipeline.model.base import Fault, printable
from pipeline.model.events import Event
from pipeline.model.times import SECOND, format_time, parse_time

STALL_SECONDS = 120

RECORDS = Counter("fleetscale_records", "Log records published, folded or stored", ["role"])
LAG = Gauge("fleetscale_lag_records", "Records of the log not yet read", ["role", "partition"])
WATCH_UP = Gauge("fleetscale_watch_up", "Whether every watch of a cluster is connected", ["cluster"])
LISTINGS = Counter("fleetscale_listings", "Full listings of a cluster", ["cluster"])
DECISION_LATENCY = Histogram(
    "fleetscale_decision_latency_seconds",
    "From the watcher's record to the delivery of its decision",
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 30),
)
ACTUATIONS = Counter("fleetscale_actuations", "Actuation results", ["cluster", "outcome"])
ACTIVE = Gauge("fleetscale_actuator_active", "1 while this actuator holds a cluster's lease", ["cluster"])
EVICTIONS = Counter("fleetscale_evictions", "Pods evicted to save nodes", ["cluster"])
REJECTED = Counter("fleetscale_rejected_records", "Rejected records and gaps", ["code"])
UNARCHIVED = Gauge("fleetscale_audit_unarchived_files", "Sealed files that wait to be copied to the archive")
AUDIT_USED = Gauge(
    "fleetscale_audit_used_ratio", "The audit directory's size as a share of where input stops being stored"
)


# A series that appears with its first failure shows no increase, so an alert would miss that one.
for _code in (
    "bad_record",
    "gap",
    "state_lost",
    "engine_error",
    "cluster_mismatch",
    "recording_refused",
    "object_set_aside",
    "second_watcher",
    "unsigned",
    "wrong_key",
    "replayed",
):
    REJECTED.labels(_code)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def count_delivered(events: list[Event]) -> None:
    for event in events:
        if event["kind"] == "decision":
            DECISION_LATENCY.observe(max(0, now_ms() - parse_time(event["ts"])) / SECOND)
        elif event["kind"] == "rejected":
            REJECTED.labels(event["code"]).inc()


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        ts, level = format_time(int(record.created * SECOND)), record.levelname.lower()
        trace = self.formatException(record.exc_info) if record.exc_info and record.exc_info[0] else None
        if not self._as_json:
            return f"{ts} {level}: {printable(record.getMessage())}" + (f"\n{trace}" if trace else "")
        fields = {"ts": ts, "level": level, "logger": record.name, "message": record.getMessage(), "traceback": trace}
        return orjson.dumps({name: value for name, value in fields.items() if value}).decode()


def configure_logging(style: str, verbose: bool) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(style == "json"))
    # The libraries log each retry, and at debug level they log credentials.
    logging.basicConfig(level=logging.WARNING if verbose else logging.CRITICAL, handlers=[handler], force=True)
    for package in ("pipeline", "agents"):
        logging.getLogger(package).setLevel(logging.DEBUG if verbose else logging.INFO)


class Trouble:
    """Logs a lasting problem once, and its end."""

    def __init__(self, log: logging.Logger, subject: str) -> None:
        self._log, self._subject = log, subject
        self.problem: str | None = None

    def report(self, problem: object) -> None:
        if str(problem) != self.problem:
            self.problem = str(problem)
            self._log.error("%s: %s", self._subject, problem)

    def clear(self) -> None:
        if self.problem:
            self.problem = None
            self._log.info("%s: recovered", self._subject)


class Health:
    """Live while the role's main loop turns. Ready while it is live and nothing keeps it from its work."""

    def __init__(self) -> None:
        self._beat = time.monotonic()
        self.obstacle: Callable[[], str | None] = lambda: "starting"

    def beat(self) -> None:
        self._beat = time.monotonic()

    def stall(self) -> str | None:
        quiet = time.monotonic() - self._beat
        return f"the main loop has not turned for {quiet:.0f}s" if quiet > STALL_SECONDS else None

    def serve(self, address: tuple[str, int]) -> None:
        health = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, content_type, body = (404, "text/plain; charset=utf-8", b"try /metrics, /healthz or /readyz\n")
                if self.path == "/metrics":
                    status, content_type, body = 200, CONTENT_TYPE_LATEST, generate_latest()
                elif self.path in ("/healthz", "/readyz"):
                    problem = health.stall() or (health.obstacle() if self.path == "/readyz" else None)
                    status, body = 503 if problem else 200, f"{problem or 'ok'}\n".encode()
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                """Probes would flood the log."""

        try:
            server = ThreadingHTTPServer(address, Handler)
        except OSError as error:
            raise Fault(f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}") from None
        threading.Thread(target=server.serve_forever, daemon=True).start()
