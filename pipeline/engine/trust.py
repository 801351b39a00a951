"""Decides whether a record may change a cluster that has pinned its keys."""

from collections.abc import Callable
from typing import NamedTuple

from pipeline.engine.memory import Heard, Trust
from pipeline.model.base import Json
from pipeline.model.times import MINUTE
from pipeline.model.wire import WATCHER_TYPES

_MOST_EPOCHS = 128  # each result is an epoch of its own
_MOST_EPOCHS_IN_A_BURST = 2048
_CLOCKS_AGREE_WITHIN = 2 * MINUTE
_MOST_REPORTED = 16


class Hub(NamedTuple):
    """What the hub knows from its `control` topic, which no cluster can write."""

    partition: int | None = None  # None without Kafka
    is_home: Callable[[str], bool] = lambda cluster: True  # whether a cluster belongs on this partition
    has_permit: Callable[[str], bool] = lambda permit: False


class Refusal(NamedTuple):
    code: str
    reason: str


def _heard(trust: Trust, record: Json) -> Heard:
    return trust.watcher if record["type"] in WATCHER_TYPES else trust.actuator


def _is_copy(heard: Heard, record: Json) -> bool:
    """A signature keeps a copy from changing its number or time. A watcher's clock may jump, so neither tells alone."""
    if seen := heard.epochs.get(record["epoch"]):
        return bool(record["seq"] <= seen[0] and record["ts"] <= seen[1])
    return bool(record["ts"] <= heard.forgotten_until)


def refusal_of(trust: Trust, record: Json, signers: list[str]) -> Refusal | None:
    if not trust.keys:
        return None
    if not signers:
        return Refusal("unsigned", "it has no valid signature, and the cluster has pinned its key")
    if signers != trust.keys and set(signers).isdisjoint(trust.keys):
        return Refusal("wrong_key", f"it is signed with key {signers[0][:16]}, and {trust.keys[0][:16]} is pinned")
    if _is_copy(_heard(trust, record), record):
        return Refusal("replayed", "it is a copy of an earlier record, or is dated before the oldest that is known")
    return None


def note_signed(trust: Trust, record: Json, followed_epoch: str) -> None:
    heard, epoch, now = _heard(trust, record), record["epoch"], record["ts"]
    seq, ts = heard.epochs.get(epoch, (0, 0))
    heard.epochs[epoch] = max(seq, record["seq"]), max(ts, now)
    if epoch == followed_epoch and now < ts:
        # Its clock was set back, and its next listing must not look like an old one.
        for own in (trust.watcher, trust.actuator):
            own.forgotten_until = min(own.forgotten_until, now - 1)
    if len(heard.epochs) > _MOST_EPOCHS and not seq:
        oldest = min(
            (name for name in heard.epochs if name != followed_epoch), key=lambda name: (heard.epochs[name][1], name)
        )
        # The results of a burst need not come in the order of their times.
        if heard.epochs[oldest][1] < now - _CLOCKS_AGREE_WITHIN or len(heard.epochs) > _MOST_EPOCHS_IN_A_BURST:
            heard.forgotten_until = max(heard.forgotten_until, heard.epochs.pop(oldest)[1])


def start_at(trust: Trust, keys: list[str], watcher_time: int) -> None:
    """Pins keys, and takes what they signed before this time for a copy."""
    trust.keys = keys
    trust.watcher, trust.actuator = Heard({}, watcher_time), Heard({}, watcher_time - _CLOCKS_AGREE_WITHIN)


def pin(trust: Trust, signers: list[str], record: Json) -> None:
    """The keys are those that the followed watcher signs with, so signing with two brings a new one in."""
    if not trust.keys:
        # Until now anyone could fill the lists of epochs, and date them as they liked.
        start_at(trust, signers, record["ts"] - MINUTE)
        note_signed(trust, record, record["epoch"])
    trust.keys = signers


def is_news(trust: Trust, record: Json, refusal: Refusal) -> bool:
    """A watcher with the wrong key is reported once, and not with each heartbeat."""
    key = f"{record['epoch']} {refusal.code}"
    if key in trust.reported:
        return False
    trust.reported = [*trust.reported[1 - _MOST_REPORTED :], key]
    return True
