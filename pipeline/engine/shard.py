"""The clusters of one partition of the log. Every host folds records through this."""

import logging
from collections.abc import Callable
from hashlib import blake2b

from pipeline.engine import trust
from pipeline.engine.cluster import Cluster, Step
from pipeline.engine.output import Output
from pipeline.engine.trust import Hub, Refusal
from pipeline.model import signing, wire
from pipeline.model.base import Json
from pipeline.model.times import MINUTE

log = logging.getLogger(__name__)

_LONGEST_SKEW = 10 * MINUTE  # between the hub's clock and a cluster's


def _output_of(record: Json) -> Output:
    return Output(record["cluster"], record["epoch"], record["seq"], record["ts"])


def _as_pinned_before(reset: Json) -> dict[str, Cluster]:
    clusters = {name: Cluster(name) for name in reset.get("pins", ())}
    for name, cluster in clusters.items():
        pin = reset["pins"][name]
        trust.start_at(cluster.link.trust, pin["keys"], max(pin["heard"], reset["ts"] - _LONGEST_SKEW))
    return clusters


class Shard:
    def __init__(
        self, next_offset: int = 0, edit: Callable[[Json], Json] | None = None, hub: Hub | None = None
    ) -> None:
        """`edit` changes each record before it is folded, for a what-if."""
        self.next_offset = next_offset
        self.clusters: dict[str, Cluster] = {}
        self.spent_permits: list[str] = []
        self._edit, self._hub = edit, hub or Hub()

    def fold(self, key: str, data: bytes) -> Step:
        """All three stages. `key` names the cluster that an unreadable record is reported under."""
        step = self.apply(key, data)
        self.size(step)
        self.classify(step)
        return step

    def apply(self, key: str, data: bytes) -> Step:
        step = self._apply(key, data)
        self.next_offset += 1  # Not before: asking the hub for a permit may fail, and is then tried again.
        return step

    def _is_misplaced(self, key: str, record: Json) -> bool:
        """Whoever stores or replays the log goes by a record's key and partition, so those must be its own."""
        name, partition = record["cluster"], self._hub.partition
        if partition is None:
            return False
        is_home = name == f"{wire.RESET_PREFIX}{partition}" if record["type"] == "reset" else self._hub.is_home(name)
        return not (is_home and key == name)

    def _apply(self, key: str, data: bytes) -> Step:
        name = key if wire.CLUSTER_NAME.fullmatch(key) else "unknown"
        try:
            record = wire.read(content := wire.unpack(data))
        except wire.BadRecord as error:
            # If it was a watcher's, the hole in its sequence makes the cluster hold.
            return self._reject(name, data, Refusal("bad_record", str(error)))
        if self._is_misplaced(key, record):
            reason = f"a record for {record['cluster']} has the wrong key, or is on the wrong partition"
            return self._reject(name, content, Refusal("bad_record", reason))
        if record["type"] in wire.HUB_TYPES:
            return self._apply_from_hub(record, content)
        return self._apply_from_cluster(record, content, signing.seal_on(data))

    def _reject(self, name: str, content: bytes, refusal: Refusal) -> Step:
        """The event takes nothing from the record, or a forger could give it the id of one that is still to come."""
        ts = self.clusters[name].link.ts if name in self.clusters else 0
        out = Output(name, blake2b(content + str(ts).encode(), digest_size=8).hexdigest(), 0, ts)
        out.reject(*refusal)
        return Step(out, is_refused=True)

    def _apply_from_cluster(self, record: Json, content: bytes, seal: bytes) -> Step:
        name, signers = record["cluster"], signing.signers(content, seal)
        if record["type"] in wire.WATCHER_TYPES and name not in self.clusters:
            self.clusters[name] = Cluster(name)
        if (cluster := self.clusters.get(name)) is None:
            return Step(_output_of(record))
        link = cluster.link
        if refusal := trust.refusal_of(link.trust, record, signers):
            link.trust.refused_at = cluster.memory.now
            if not trust.is_news(link.trust, record, refusal):
                return Step(Output(name, "", 0, link.ts), is_repeat=True, is_refused=True)
            reason = f"a {record['type']} record of epoch {record['epoch']} is refused: {refusal.reason}"
            return self._reject(name, content + seal, refusal._replace(reason=reason))
        step = self._pass_on(record, cluster)
        if signers:
            step.is_signed = True
            trust.note_signed(link.trust, record, link.epoch)
            if signers != link.trust.keys and record["epoch"] == link.epoch and record.get("uid") == link.uid:
                trust.pin(link.trust, signers, record)
        return step

    def _pass_on(self, record: Json, cluster: Cluster) -> Step:
        step = Step(_output_of(record), cluster)
        self._guarded(
            step, lambda step: cluster.apply(self._edit(record) if self._edit else record, step), cluster.trip
        )
        return step

    def _apply_from_hub(self, record: Json, content: bytes) -> Step:
        """A retirement or a reset drops pinned keys, so it needs the hub's permit, which serves once."""
        name, permit = record["cluster"], wire.permit_for(content)
        if is_permitted := permit not in self.spent_permits and self._hub.has_permit(permit):
            self.spent_permits = sorted({*self.spent_permits, *record.get("spent", ()), permit})
        kept = {} if is_permitted else {other: own for other, own in self.clusters.items() if own.link.trust.keys}
        if record["type"] == "reset":
            self.clusters = _as_pinned_before(record) if is_permitted else kept
            if not kept:
                step = Step(_output_of(record))
                step.out.reject("state_lost", str(record.get("reason")))
                return step
        elif name not in kept:
            step = self._pass_on(record, self.clusters.pop(name)) if name in self.clusters else Step(_output_of(record))
            step.is_retirement = True
            return step
        reason = f"a {record['type']} record leaves pinned clusters alone: it has no permit, or that was used before"
        return self._reject(name, content, Refusal("unsigned", reason))

    def size(self, step: Step) -> None:
        if step.cluster and step.round_due:
            self._guarded(step, step.cluster.size, step.cluster.contain)

    def classify(self, step: Step) -> None:
        if step.cluster and (step.plan or step.workloads):
            self._guarded(step, step.cluster.classify, step.cluster.contain)

    @staticmethod
    def _guarded(step: Step, stage: Callable[[Step], None], on_error: Callable[[Output, Exception], None]) -> None:
        try:
            stage(step)
        except MemoryError:
            raise  # It does not follow from the log, so a replay would not meet it.
        except Exception as error:
            log.debug("%s: record %d tripped the engine", step.out.cluster, step.out.seq, exc_info=True)
            on_error(step.out, error)
            step.round_due, step.plan = False, None
            if not (step.cluster and step.cluster.link.whole):
                step.workloads = set()
