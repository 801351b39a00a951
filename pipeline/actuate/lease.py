"""Elects one of a cluster's actuators, by a Lease in that cluster. The others stand by."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from pipeline.model.base import Fault, Json
from pipeline.telemetry import Trouble
from pipeline.watch.api import Api, ApiError

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "kube-system"
LEASE_NAME = "fleetscale-actuator"
LEASE_SECONDS = 10
_HOLD_SECONDS = 7  # The rest is for a request that is already on its way.
_RENEW_SECONDS = 2
_LOOK_SECONDS = 1
_USELESS_SECONDS = 30  # long enough to finish a removal, and to unmark nodes


def _clock() -> float:
    """Where it can, one that goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Term:
    """An unbroken time in which this process may act. Once over it stays over, since another may have acted."""

    def __init__(self, holds: Callable[[], bool]) -> None:
        self._holds, self._is_over = holds, False

    def lasts(self) -> bool:
        self._is_over = self._is_over or not self._holds()
        return not self._is_over


class Lease:
    def __init__(
        self,
        api: Api,
        cluster: str,
        namespace: str | None,
        is_needed: Callable[[], bool],
        is_cut_off: Callable[[], bool] = lambda: False,
    ) -> None:
        """Without a `namespace`, an actuator that has no right to the Lease acts alone."""
        self._api, self._cluster, self._namespace, self._is_needed = api, cluster, namespace, is_needed
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace or DEFAULT_NAMESPACE}/leases"
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._is_cut_off = is_cut_off
        self._useful_at = self._aside_until = 0.0
        self._held: Json | None = None
        self._held_until = 0.0
        self._seen: tuple[str, float] = "", 0  # another's Lease: its version, and since when it has stood still
        self._has_had_rights = self._is_alone = False
        self.term: Term | None = None
        self.trouble = Trouble(log, f"{cluster}: the actuator's Lease")

    def keep(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self._turn()
                self.trouble.clear()
            except Fault as error:
                self.trouble.report(error)
            stop.wait(_RENEW_SECONDS if self._held else _LOOK_SECONDS)

    def _begin(self, holds: Callable[[], bool]) -> None:
        if not (self.term and self.term.lasts()):
            self.term = Term(holds)

    def _step_aside_if_useless(self) -> None:
        """Cut off from Kafka, or left with no pool, it lets a standby try. If there is none, it comes back."""
        if not self._held or (self._is_needed() and not self._is_cut_off()):
            self._useful_at = _clock()
        elif _clock() - self._useful_at > _USELESS_SECONDS:
            log.info("%s: leaving the Lease to a standby", self._cluster)
            self._held, self._held_until, self._aside_until = None, 0, _clock() + LEASE_SECONDS + 3 * _LOOK_SECONDS

    def _turn(self) -> None:
        self._step_aside_if_useless()
        if _clock() < self._aside_until:
            return
        if not (self._held or self._is_needed()):
            # A dry run must not keep the Lease from an actuator that has pools.
            self._begin(lambda: not self._is_needed())
            return
        try:
            self._contend()
        except ApiError as error:
            if error.status == 403 and not (self._namespace or self._has_had_rights):
                if not self._is_alone:
                    log.warning("%s: %s. This actuator acts without a Lease, so run only one", self._cluster, error)
                self._is_alone = True
                self._begin(lambda: self._is_alone)
            elif error.status != 409:  # Another was quicker.
                raise

    def _contend(self) -> None:
        started, lease = _clock(), self._api.find(f"{self._collection}/{LEASE_NAME}")
        holder = lease and lease.get("spec", {}).get("holderIdentity")
        # One that was deleted under its holder is held all the same.
        if holder != self._identity and (holder or (lease is None and self._seen[0])):
            self._held, self._held_until, self._is_alone = None, 0, False
            if (version := lease["metadata"]["resourceVersion"] if lease else "deleted") != self._seen[0]:
                if not self._seen[0]:
                    log.info("%s: standing by, as %s acts", self._cluster, holder)
                self._seen = version, _clock()
            # By our own clock, so that the two need not agree.
            if started - self._seen[1] < LEASE_SECONDS:
                return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        self._held = self._write(lease, spec)
        self._has_had_rights, self._is_alone, self._seen = True, False, ("", 0)
        if not (self.term and self.term.lasts()):
            log.info("%s: this actuator holds the Lease", self._cluster)
        self._held_until = started + _HOLD_SECONDS
        self._begin(lambda: _clock() < self._held_until)

    def _write(self, lease: Json | None, spec: Json) -> Json:
        if lease is None:
            return self._api.call("POST", self._collection, {"metadata": {"name": LEASE_NAME}, "spec": spec})
        unchanged = {"resourceVersion": lease["metadata"]["resourceVersion"]}
        return self._api.call("PATCH", f"{self._collection}/{LEASE_NAME}", {"metadata": unchanged, "spec": spec})

    def release(self) -> None:
        """Spares the standby its wait. Call it once nothing is being done."""
        self._held_until = 0
        if self._held:
            try:
                self._write(self._held, {"holderIdentity": None})
            except Fault as error:
                log.debug("%s: the Lease will run out by itself: %s", self._cluster, error)
