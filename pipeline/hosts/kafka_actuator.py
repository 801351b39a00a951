"""The actuator as a process on Kafka: it acts for the clusters whose Lease it holds."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import orjson

from pipeline.actuate.actuator import ClusterActuator
from pipeline.actuate.lease import Lease, Term
from pipeline.actuate.worker import MAX_AGE
from pipeline.hosts.keys import Keys
from pipeline.hosts.parts import actuators_obstacle, check_credentials, make_actuator, result_record
from pipeline.hosts.service import LiveConfig, Service, Target
from pipeline.inputs.config_file import Config
from pipeline.model.base import MALFORMED, Fault
from pipeline.model.events import SCHEMA_VERSION, Actuation, event_bytes, is_order
from pipeline.telemetry import ACTIVE, Trouble, now_ms
from pipeline.transport.access import Access
from pipeline.transport.clients import SEAL_HEADER, Reader, Writer, seal_of
from pipeline.transport.control import Control

log = logging.getLogger(__name__)

# Far longer than a decision stays fresh.
_REMEMBER_SECONDS = 300


@dataclass
class _Duty:
    """One term of acting for one cluster. Each starts afresh, as after a restart."""

    term: Term
    actuator: ClusterActuator
    is_started: bool = False
    seen: OrderedDict[str, float] = field(default_factory=OrderedDict)  # decisions that were taken or answered

    def note(self, decision: str) -> None:
        self.seen.setdefault(decision, time.monotonic())
        while self.seen and next(iter(self.seen.values())) < time.monotonic() - _REMEMBER_SECONDS:
            self.seen.popitem(last=False)


class _Orders:
    """Hands each decision to its actuator once. The `actuations` topic says which were answered before a term."""

    def __init__(
        self,
        access: Access,
        control: Control,
        keys: Keys,
        leases: dict[str, Lease],
        make: Callable[[str], ClusterActuator],
    ) -> None:
        self._access, self._keys, self._leases, self._make = access, keys, leases, make
        self._partitions = sorted({control.partition(name) for name in leases})
        self._duties: dict[str, _Duty] = {}
        self.trouble = Trouble(log, "reading decisions")
        self.caught_up = False

    @property
    def actuators(self) -> dict[str, ClusterActuator]:
        return {name: duty.actuator for name, duty in self._duties.copy().items()}

    def _change_duties(self) -> bool:
        """Returns whether there is a new one."""
        has_new = False
        for name, lease in self._leases.items():
            if (duty := self._duties.get(name)) and not duty.term.lasts():
                log.info("%s: this actuator's term is over", name)
                self._duties.pop(name).actuator.stop.set()
            if name not in self._duties and (term := lease.term) and term.lasts():
                self._duties[name], has_new = _Duty(term, self._make(name)), True
            ACTIVE.labels(name).set(name in self._duties)
        return has_new

    def _read(self, record: Any) -> None:
        try:
            event = orjson.loads(record.value)
            if (duty := self._duties.get(event["cluster"])) is None:
                return
            # Other clusters can write `actuations` too, so nothing there is an order, and an answer must be ours.
            if record.topic == self._access.topic("actuations"):
                if self._keys.is_ours(event["cluster"], record.value, seal_of(record)):
                    duty.note(event["decision"])
            elif is_order(event):
                if event["schema"] != SCHEMA_VERSION:
                    raise ValueError("its schema is newer than this actuator")
                duty.actuator.take(event, answered=event["id"] in duty.seen)
                duty.note(event["id"])
        except MALFORMED as error:
            log.warning("record %d of %s is skipped: %r", record.offset, record.topic, error)

    def follow(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                with Reader(self._access) as reader:
                    while not stop.is_set():
                        self._change_duties()
                        self._catch_up(reader)
                        self._read_until_a_new_duty(reader, stop)
            except Fault as error:
                self.trouble.report(error)
                stop.wait(2)

    def _catch_up(self, reader: Reader) -> None:
        for topic, back in (("actuations", 2 * MAX_AGE), ("decisions", MAX_AGE)):
            reader.start(reader.offsets_at([(topic, part) for part in self._partitions], now_ms() - back))
            for record in reader.catch_up():
                self._read(record)
        for name, duty in self._duties.items():
            if not duty.is_started:
                duty.actuator.start(duty.term.lasts)
                duty.is_started = True
                log.info("ready to act on %s", name)
        self.caught_up = True
        self.trouble.clear()

    def _read_until_a_new_duty(self, reader: Reader, stop: threading.Event) -> None:
        checked = time.monotonic()
        while not stop.is_set() and not self._change_duties():
            for record in reader.poll():
                self._read(record)
            if time.monotonic() - checked > 10:
                checked = time.monotonic()
                reader.check_connection()


def run_actuators(
    service: Service,
    access: Access,
    targets: list[Target],
    kubeconfig: str | None,
    config_path: str | None,
    config: Config,
    keys: Keys,
    lease_namespace: str | None,
) -> None:
    check_credentials(targets)
    control, writer = Control(access, "actuate"), Writer(access)
    live = LiveConfig(config_path, config, [target.name for target in targets], control.pauses)

    def publish(cluster: str, data: bytes) -> None:
        writer.send("changes", control.partition(cluster), cluster, keys.signed(cluster, data))

    def report(event: Actuation, uid: str) -> None:
        # The log first: a result that is only in `actuations` would never reach the engine.
        cluster, data = event["cluster"], event_bytes(event)
        publish(cluster, result_record(event, uid))
        headers = {SEAL_HEADER: seal} if (seal := keys.seal(cluster, data)) else {}
        writer.send("actuations", control.partition(cluster), cluster, data, headers)

    def make(name: str) -> ClusterActuator:
        target = next(target for target in targets if target.name == name)
        return make_actuator(target, kubeconfig, live, control.pauses, report, publish, threading.Event())

    def is_needed(name: str) -> bool:
        return live.cluster(name).needs_actuator

    def is_cut_off() -> bool:
        return bool(writer.obstacle or orders.trouble.problem)

    leases = {name: Lease(api, name, lease_namespace, partial(is_needed, name), is_cut_off) for name, api in targets}
    orders = _Orders(access, control, keys, leases, make)
    for follow in (control.follow, orders.follow, *(lease.keep for lease in leases.values())):
        service.spawn(partial(follow, service.stop))
    service.health.obstacle = lambda: (
        writer.obstacle or orders.trouble.problem or (None if orders.caught_up else "catching up")
        or next(filter(None, (lease.trouble.problem for lease in leases.values())), None)
        or actuators_obstacle(orders.actuators)
    )  # fmt: skip
    service.wait(live.reload, keys.reload)
    _wind_up(orders.actuators, writer, leases)
    service.join(1)


def _wind_up(actuators: dict[str, ClusterActuator], writer: Writer, leases: dict[str, Lease]) -> None:
    for actuator in actuators.values():
        actuator.stop.set()
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline and any(actuator.is_running for actuator in actuators.values()):
        time.sleep(0.05)
    writer.close(3)
    for name, actuator in actuators.items():
        if not actuator.is_running:
            leases[name].release()
