"""Every role in one process, on a local journal."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.audit.journal import HEAD_EVERY_SECONDS
from pipeline.audit.local_journal import LocalJournal
from pipeline.audit.space import Limits
from pipeline.engine.cluster import Cluster
from pipeline.hosts.mailbox import Mailbox
from pipeline.hosts.parts import (
    Watchers,
    actuators_obstacle,
    check_credentials,
    make_actuator,
    result_record,
    retire_record,
)
from pipeline.hosts.service import LiveConfig, Service, Target
from pipeline.inputs.config_file import Config
from pipeline.model.events import Actuation, Event, event_bytes, is_order
from pipeline.model.pauses import Pauses, Switch, roster, roster_of
from pipeline.summaries import Summaries
from pipeline.telemetry import RECORDS, count_delivered
from pipeline.web.view import FleetView

log = logging.getLogger(__name__)

Show = Callable[[Event], None]
# A cluster, its record, and the actuation event that the record carries, if any.
Arrival = tuple[str, bytes, Actuation | None]

_MOST_QUEUED = 256


class Engine:
    """Folds and stores what arrives, and keeps the dashboard's table up to date."""

    def __init__(self, journal: LocalJournal, view: FleetView) -> None:
        self.journal, self._view = journal, view
        self._summaries, self._lock = Summaries(), threading.RLock()
        view.open_clusters = self._open_clusters
        self.sum_up()

    @contextmanager
    def _open_clusters(self, names: list[str]) -> Iterator[Iterator[Cluster]]:
        with self._lock:
            yield filter(None, map(self.journal.shard.clusters.get, names))

    def store(self, arrivals: Iterable[Arrival]) -> list[Event]:
        """Returns the new events, once they are on disk."""
        events: list[Event] = []
        with self._lock:
            for cluster, data, result in arrivals:
                step = self.journal.add_input(cluster, data)
                for event in (*([result] if result else ()), *step.out.events):
                    if event["kind"] == "relist" or self.journal.add_event(event, event_bytes(event)):
                        events.append(event)
                if row := self._summaries.after(step):
                    self._view.see(row)
                RECORDS.labels("run").inc()
            self.journal.commit()
        return events

    def sum_up(self) -> None:
        with self._lock:
            for row in self._summaries.overdue(self.journal.shard):
                self._view.see(row)


@contextmanager
def open_engine(directory: Path, limits: Limits, view: FleetView) -> Iterator[Engine]:
    with LocalJournal(directory, limits) as journal:
        yield Engine(journal, view)


def run_recording(service: Service, records: Iterator[tuple[str, bytes]], engine: Engine, show: Show) -> None:
    """No actuator is made here, so nothing that a recording says can be applied."""
    shown = 0
    while not service.stop.is_set() and (
        batch := [(name, data, None) for _, (name, data) in zip(range(200), records, strict=False)]
    ):
        for event in engine.store(batch):
            if event["kind"] != "relist":
                show(event)
                shown += 1
    if not shown:
        log.warning("no new events: the journal already holds this recording, or it is empty")


def run_live(
    service: Service,
    targets: list[Target],
    kubeconfig: str | None,
    config_path: str | None,
    config: Config,
    directory: Path,
    engine: Engine,
    pauses: Pauses,
    show: Show,
) -> None:
    check_credentials(targets)
    journal = engine.journal
    journal.outlives_its_disk = True
    arrivals: queue.Queue[Arrival] = queue.Queue(_MOST_QUEUED)
    mailbox = Mailbox(directory)
    live = LiveConfig(config_path, config, [target.name for target in targets], pauses)

    def read_mail() -> None:
        for message in mailbox.news():
            if message["kind"] == "pause":
                pauses.add(Switch.read(message))
            else:
                handle([(message["cluster"], retire_record(message["cluster"]), None)])

    def handle(batch: list[Arrival]) -> None:
        events = engine.store(batch)
        count_delivered(events)
        mailbox.note_rosters(filter(None, map(roster_of, events)))
        for event in events:
            if event["kind"] == "relist":
                watchers.relist(event["cluster"], event["epoch"])
                continue
            if is_order(event) and event["cluster"] in actuators:
                actuators[event["cluster"]].take(event)
            show(event)

    def drain(seconds: float) -> None:
        try:
            batch = [arrivals.get(timeout=seconds)]
        except queue.Empty:
            return
        handle(batch + [arrivals.get_nowait() for _ in range(min(arrivals.qsize(), 16))])

    def publish(cluster: str, data: bytes) -> None:
        arrivals.put((cluster, data, None))

    def report(event: Actuation, uid: str) -> None:
        arrivals.put((event["cluster"], result_record(event, uid), event))

    actuators = {
        own.name: make_actuator(own, kubeconfig, live, pauses, report, publish, service.stop) for own in targets
    }
    mailbox.note_rosters(roster(name, own.config.pools) for name, own in journal.shard.clusters.items())
    read_mail()
    watchers = Watchers(service, targets, live, publish)
    service.health.obstacle = lambda: watchers.obstacle() or actuators_obstacle(actuators)
    for actuator in actuators.values():
        actuator.start()
    try:
        tended = headed = time.monotonic()
        while not service.stop.is_set():
            drain(0.25)
            if time.monotonic() - tended >= 1:
                tended = time.monotonic()
                service.health.beat()
                live.reload()
                read_mail()
                engine.sum_up()
            if time.monotonic() - headed >= HEAD_EVERY_SECONDS:
                headed = time.monotonic()
                journal.announce_head()
    finally:
        service.stop.set()
        watchers.stop()
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and (not arrivals.empty() or any(a.is_running for a in actuators.values())):
        drain(0.05)
    service.join(1)
