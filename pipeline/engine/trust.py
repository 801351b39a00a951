"""Decides whether a record may change a cluster that has pinned its keys."""

from collections.abc import Callable
from typing import NamedTuple

from pipeline.engine.memory import Trust
from pipeline.model.base import Json
from pipeline.model.times import MINUTE

_MOST_EPOCHS = 128  # each result is an epoch of its own
_MOST_REPORTED = 16


class Hub(NamedTuple):
    """What the hub knows from its `control` topic, which no cluster can write."""

    is_home: Callable[[str], bool] = lambda cluster: True  # whether a cluster belongs on this partition
    has_permit: Callable[[str], bool] = lambda permit: False


class Refusal(NamedTuple):
    code: str
    reason: str


def _is_copy(trust: Trust, record: Json) -> bool:
    """A signature keeps a copy from changing its number or time. A watcher's clock may jump, so neither tells alone."""
    if seen := trust.epochs.get(record["epoch"]):
        return bool(record["seq"] <= seen[0] and record["ts"] <= seen[1])
    return bool(record["ts"] <= trust.forgotten_until)


def refusal_of(trust: Trust, record: Json, signers: list[str]) -> Refusal | None:
    if not trust.keys:
        return None
    if not signers:
        return Refusal("unsigned", "it has no valid signature, and the cluster has pinned its key")
    if signers != trust.keys and set(signers).isdisjoint(trust.keys):
        return Refusal("wrong_key", f"it is signed with key {signers[0][:16]}, and {trust.keys[0][:16]} is pinned")
    if _is_copy(trust, record):
        return Refusal("replayed", "it is a copy of an earlier record, or is dated before the oldest that is known")
    return None


def note_signed(trust: Trust, record: Json) -> None:
    seq, ts = trust.epochs.get(record["epoch"], (0, 0))
    trust.epochs[record["epoch"]] = max(seq, record["seq"]), max(ts, record["ts"])
    if len(trust.epochs) > _MOST_EPOCHS:
        oldest = min(trust.epochs, key=lambda epoch: (trust.epochs[epoch][1], epoch))
        trust.forgotten_until = max(trust.forgotten_until, trust.epochs.pop(oldest)[1])


def pin(trust: Trust, signers: list[str], record: Json) -> None:
    """The keys are those that the followed watcher signs with, so signing with two brings a new one in."""
    if not trust.keys:
        # Until now anyone could fill the list of epochs, and date them as they liked.
        trust.epochs, trust.forgotten_until = {record["epoch"]: (record["seq"], record["ts"])}, record["ts"] - MINUTE
    trust.keys = signers


def is_news(trust: Trust, record: Json, refusal: Refusal) -> bool:
    """A watcher with the wrong key is reported once, and not with each heartbeat."""
    key = f"{record['epoch']} {refusal.code}"
    if key in trust.reported:
        return False
    trust.reported = [*trust.reported[1 - _MOST_REPORTED :], key]
    return True
