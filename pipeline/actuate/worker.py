"""A thread that takes the newest order for each subject, once, while it is fresh."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from pipeline.actuate.provider import Refused
from pipeline.actuate.results import Results
from pipeline.model.base import Fault
from pipeline.model.events import Order
from pipeline.model.times import MINUTE, format_duration, parse_time
from pipeline.telemetry import now_ms
from pipeline.watch import fence
from pipeline.watch.api import Api

log = logging.getLogger(__name__)

MAX_AGE = 2 * MINUTE


def _rank(order: Order) -> tuple[int, int]:
    return parse_time(order["ts"]), int(order["position"]["seq"])


class OrderWorker[O: Order](ABC):
    """Each pool has a worker of its own, so that a slow provider delays no other."""

    def __init__(self, api: Api, results: Results, stop: threading.Event) -> None:
        self.api, self.results, self.stop = api, results, stop
        self.newest: dict[str, O] = {}
        self._waiting: list[tuple[str, O]] = []
        self._turn = threading.Condition()
        self._may_act: Callable[[], bool] = lambda: True
        self.thread = threading.Thread(target=self._run, daemon=True)

    def offer(self, subject: str, order: O, answered: bool) -> None:
        """An order that is not to be applied still supersedes those before it. A malformed one raises here."""
        rank, is_to_apply = _rank(order), order["id"] and order["apply"] and not answered
        with self._turn:
            newest = self.newest.get(subject)
            from_future = rank[0] > now_ms() + MAX_AGE
            if not from_future and (newest is None or rank > _rank(newest)):
                self.newest[subject] = order
            if is_to_apply:
                self._waiting.append((subject, order))
                self._turn.notify()

    def start_thread(self, may_act: Callable[[], bool]) -> None:
        self._may_act = may_act
        self.thread.start()

    def _run(self) -> None:
        fence.guard_this_thread(self._may_act)
        while not self.stop.is_set():
            try:
                self.work(wait_seconds=0.5)
            except fence.Deposed:
                return
            except Exception as error:
                # The worker must live on: the engine issues a decision again until it has a result.
                log.error("%s", error, exc_info=not isinstance(error, Fault))

    @property
    def has_orders(self) -> bool:
        return bool(self._waiting)

    def work(self, wait_seconds: float = 0) -> None:
        """Handles the next order, or else does its chores."""
        with self._turn:
            self._turn.wait_for(lambda: self._waiting, timeout=wait_seconds)
            taken = self._waiting.pop(0) if self._waiting else None
            if not self._waiting:
                self.newest = {s: o for s, o in self.newest.items() if _rank(o)[0] > now_ms() - 2 * MAX_AGE}
        if taken:
            self._handle(*taken)
        else:
            self.tend()

    def _handle(self, subject: str, order: O) -> None:
        age = now_ms() - parse_time(order["ts"])
        if abs(age) > MAX_AGE:
            when = f"{format_duration(age)} old" if age > 0 else f"dated {format_duration(-age)} ahead"
            self.results.tell(order, "skipped", "too_old", f"the decision is {when}; the limit is 2m")
        elif subject not in self.newest or self.newest[subject]["id"] != order["id"]:
            self.results.tell(order, "skipped", "superseded", "a newer decision has replaced it")
        else:
            try:
                if (uid := self.api.cluster_uid()) != order["cluster_uid"]:
                    self.results.tell(
                        order,
                        "skipped",
                        "cluster_mismatch",
                        f"it is for cluster {order['cluster_uid']}, and this one is {uid}",
                    )
                else:
                    self.apply(order)
            except Exception as error:
                log.debug("%s failed", order["id"], exc_info=True)
                self.results.tell(
                    order, "failed", "refused" if isinstance(error, Refused) else "provider_error", str(error)
                )

    @abstractmethod
    def apply(self, order: O) -> None: ...

    @abstractmethod
    def tend(self) -> None:
        """Called about twice a second while no order waits."""
