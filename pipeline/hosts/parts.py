"""Starts the watchers and actuators of a process, for whichever host."""

import secrets
import threading
from functools import partial

from pipeline.actuate.actuator import ClusterActuator
from pipeline.actuate.results import Report
from pipeline.hosts.service import LiveConfig, Service, Target
from pipeline.model import wire
from pipeline.model.base import Fault
from pipeline.model.events import Actuation
from pipeline.model.pauses import Pauses
from pipeline.model.slim import digest
from pipeline.model.times import parse_time
from pipeline.telemetry import now_ms
from pipeline.watch.watcher import Publish, Watcher


def check_credentials(targets: list[Target]) -> None:
    """A context that does not exist is a mistake to report now. A cluster that is down may come back."""
    failures = []
    for target in targets:
        try:
            target.api.load_credentials()
        except Fault as error:
            failures.append(error)
    if len(failures) == len(targets):
        raise failures[0]


class Watchers:
    def __init__(self, service: Service, targets: list[Target], config: LiveConfig, publish: Publish) -> None:
        self._watchers = {t.name: Watcher(t.name, t.api, publish, partial(config.logged, t.name)) for t in targets}
        for watcher in self._watchers.values():
            service.spawn(watcher.run)

    def relist(self, cluster: str, epoch: str) -> None:
        if cluster in self._watchers:
            self._watchers[cluster].relist(epoch)

    def obstacle(self) -> str | None:
        down = [name for name, watcher in self._watchers.items() if not watcher.healthy]
        return f"not watching {', '.join(down)}" if down else None

    def stop(self) -> None:
        for watcher in self._watchers.values():
            watcher.stop()


def make_actuator(
    target: Target,
    kubeconfig: str | None,
    config: LiveConfig,
    pauses: Pauses,
    report: Report,
    publish: Publish,
    stop: threading.Event,
) -> ClusterActuator:
    def announce(cluster: str, uid: str) -> None:
        publish(cluster, presence_record(cluster, uid))

    name, api = target
    return ClusterActuator(name, api, kubeconfig, partial(config.cluster, name), pauses, report, stop, announce)


def actuators_obstacle(actuators: dict[str, ClusterActuator]) -> str | None:
    return next(filter(None, (actuator.obstacle for actuator in actuators.values())), None)


def result_record(event: Actuation, uid: str) -> bytes:
    return wire.encode(
        wire.record(
            "actuation", event["cluster"], digest(event["id"]), 0, parse_time(event["ts"]), uid=uid, result=event
        )
    )


def presence_record(cluster: str, uid: str) -> bytes:
    return wire.encode(wire.record("presence", cluster, secrets.token_hex(8), 0, now_ms(), uid=uid))


def retire_record(cluster: str) -> bytes:
    return wire.encode(wire.record("retire", cluster, secrets.token_hex(8), 0, now_ms()))
