"""kafka-python's producer and consumer, with bounded buffers and plain errors."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import (
    AuthorizationError,
    BrokerResponseError,
    KafkaError,
    KafkaTimeoutError,
    SaslAuthenticationFailedError,
    UnsupportedSaslMechanismError,
)

from pipeline.model import signing
from pipeline.model.base import Fault
from pipeline.telemetry import Trouble
from pipeline.transport.access import Access

log = logging.getLogger(__name__)

MOST_UNDELIVERED_BYTES = 32 * 2**20
_RECORD_OVERHEAD_BYTES = 2000
STUCK_SECONDS = 10
SEAL_HEADER = "fleetscale-seal"
_LOGIN_ERRORS = (SaslAuthenticationFailedError, UnsupportedSaslMechanismError)


class KafkaFault(Fault):
    pass


@contextmanager
def kafka_errors(access: Access) -> Iterator[None]:
    try:
        yield
    except AuthorizationError as error:
        raise KafkaFault(
            f"Kafka at {access.servers} refused: {str(error)[:200]}; fleetscale topics --print lists each role's ACLs"
        ) from None
    except (KafkaError, OSError) as error:
        # A broker that answers with an error code has been reached.
        was_reached = isinstance(error, BrokerResponseError) and not isinstance(error, _LOGIN_ERRORS)
        hint = "" if was_reached else "; check the address and the TLS and SASL settings"
        raise KafkaFault(f"cannot use Kafka at {access.servers}: {str(error)[:200]}{hint}") from None


class Writer:
    """`send` waits while too much is undelivered, so memory stays bounded when Kafka is down."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._turn = threading.Condition()
        self._renewing = threading.Lock()
        self._undelivered = 0
        self._progress = time.monotonic()
        self._closed = self._broken = False
        self.failures = 0
        self._trouble = Trouble(log, "writing to Kafka")
        self._producer = self._connect()

    def _connect(self) -> Any:
        with kafka_errors(self._access):
            return KafkaProducer(
                **self._access.client_settings(),
                allow_auto_create_topics=False,
                max_block_ms=8000,
                batch_size=2**17,
                metrics_enabled=False,
            )

    @property
    def obstacle(self) -> str | None:
        stuck = self._undelivered and time.monotonic() - self._progress > STUCK_SECONDS
        return self._trouble.problem or ("Kafka is not taking records" if stuck else None)

    def send(self, topic: str, partition: int, key: str, value: bytes, headers: Mapping[str, bytes] = {}) -> None:
        cost = len(value) + _RECORD_OVERHEAD_BYTES
        with self._turn:
            self._turn.wait_for(lambda: self._undelivered < MOST_UNDELIVERED_BYTES or self._closed)
        with self._renewing, kafka_errors(self._access):
            if self._broken:
                # A producer that gave up on a batch has a hole in its sequence numbers.
                self._producer.close(timeout=1)
                self._producer, self._broken = self._connect(), False
            try:
                future = self._producer.send(
                    self._access.topic(topic), value, key.encode(), [*headers.items()], partition
                )
            except KafkaError:
                self._broken = True
                raise
        with self._turn:
            self._progress = self._progress if self._undelivered else time.monotonic()
            self._undelivered += cost
        future.add_both(self._settle, cost)

    def _settle(self, cost: int, outcome: object) -> None:
        with self._turn:
            self._undelivered -= cost
            self._progress = time.monotonic()
            if isinstance(outcome, Exception):
                self._broken, self.failures = True, self.failures + 1
                self._trouble.report(f"a record was not delivered: {type(outcome).__name__}")
            else:
                self._trouble.clear()
            self._turn.notify_all()

    def close(self, seconds: float = 4) -> bool:
        """Returns whether everything was delivered."""
        with self._turn:
            self._closed = True
            self._turn.notify_all()
            done = self._turn.wait_for(lambda: not self._undelivered, seconds)
        with suppress(KafkaTimeoutError):  # It flushes once more, and raises if Kafka is down.
            self._producer.close(timeout=1 if done else 0)
        return done and not self.failures

    def finish(self) -> None:
        if not self.close(30):
            raise KafkaFault(
                f"Kafka at {self._access.servers} did not take every record: {self.obstacle or 'it timed out'}"
            )


def key_of(record: Any) -> str:
    return str((record.key or b"").decode(errors="replace"))


def seal_of(record: Any) -> bytes:
    """Of an event, which has it in a header."""
    return signing.seal_on(dict(record.headers).get(SEAL_HEADER) or b"")


class Reader:
    """Reads given partitions without a consumer group: each role keeps its own place, with what it stores."""

    def __init__(self, access: Access) -> None:
        self._access = access
        with kafka_errors(access):
            self._consumer = KafkaConsumer(
                **access.client_settings(),
                enable_auto_commit=False,
                auto_offset_reset="earliest",
                allow_auto_create_topics=False,
                fetch_max_bytes=8 * 2**20,
                fetch_max_wait_ms=250,
                request_timeout_ms=10_000,
                metrics_enabled=False,
            )
        self._places: list[Any] = []

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1000)

    def _place(self, topic: str, partition: int) -> Any:
        return TopicPartition(self._access.topic(topic), partition)

    def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        place = self._place(topic, partition)
        with kafka_errors(self._access):
            return self._consumer.beginning_offsets([place])[place], self._consumer.end_offsets([place])[place]

    def start(self, offsets: dict[tuple[str, int], int]) -> None:
        """An offset that retention has deleted means the oldest that is left."""
        self._places = [self._place(*place) for place in offsets]
        self._consumer.assign(self._places)
        for place, offset in zip(self._places, offsets.values(), strict=True):
            self._consumer.seek(place, offset)

    def offsets_at(self, places: list[tuple[str, int]], ts: int) -> dict[tuple[str, int], int]:
        wanted = [self._place(*place) for place in places]
        with kafka_errors(self._access):
            ends = self._consumer.end_offsets(wanted)
            found = self._consumer.offsets_for_times(dict.fromkeys(wanted, ts))
        return {
            place: found[own].offset if found[own] else ends[own] for place, own in zip(places, wanted, strict=True)
        }

    def poll(self, seconds: float = 0.25) -> list[Any]:
        with kafka_errors(self._access):
            return [record for records in self._consumer.poll(int(seconds * 1000), 2000).values() for record in records]

    def pause(self, topic: str, partition: int, paused: bool) -> None:
        (self._consumer.pause if paused else self._consumer.resume)(self._place(topic, partition))

    def seek(self, topic: str, partition: int, offset: int) -> None:
        self._consumer.seek(self._place(topic, partition), offset)

    def highwater(self, topic: str, partition: int) -> int:
        return int(self._consumer.highwater(self._place(topic, partition)) or 0)

    def catch_up(self, patience_seconds: float = 30) -> Iterator[Any]:
        """The records up to the present end of every partition that was started."""
        with kafka_errors(self._access):
            ends, progress = self._consumer.end_offsets(self._places), time.monotonic()
            while any((self._consumer.position(place, 1000) or 0) < end for place, end in ends.items()):
                if records := self.poll():
                    yield from records
                    progress = time.monotonic()
                elif time.monotonic() - progress > patience_seconds:
                    raise KafkaFault(f"Kafka at {self._access.servers} stopped answering")

    def check_connection(self) -> None:
        """A poll cannot tell a quiet topic from a broker that is down."""
        with kafka_errors(self._access):
            self._consumer.end_offsets(self._places[:1], timeout_ms=4000)


def read_compacted(access: Access, topic: str, partitions: Iterable[int]) -> dict[bytes, bytes]:
    """Each key's latest value."""
    stored: dict[bytes, bytes] = {}
    with Reader(access) as reader:
        reader.start({(topic, partition): 0 for partition in partitions})
        for record in reader.catch_up():
            if record.value is None:
                stored.pop(record.key, None)
            elif record.key:
                stored[record.key] = record.value
    return stored
