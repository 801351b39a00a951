"""One cluster's actuator: a worker for each pool, one for drains, and one for Kueue and unfinished removals."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from pipeline.actuate import kueue, machine_pool, provisioning
from pipeline.actuate.asg import AsgProvider
from pipeline.actuate.drain_worker import DrainWorker
from pipeline.actuate.pool_worker import PoolWorker, Setup
from pipeline.actuate.provider import Provider, Refused
from pipeline.actuate.removal import Nodes, intent_of
from pipeline.actuate.results import Report, Results
from pipeline.actuate.scale import ScaleProvider
from pipeline.actuate.webhook import WebhookProvider
from pipeline.actuate.worker import OrderWorker
from pipeline.model.base import Fault
from pipeline.model.config import Actuator, AsgActuator, ClusterConfig, LoggedConfig, WebhookActuator
from pipeline.model.events import Admission, GangNews, Order
from pipeline.model.pauses import Pauses
from pipeline.model.times import SECOND
from pipeline.model.wire import PRESENCE_EVERY
from pipeline.telemetry import ACTUATIONS, Trouble, now_ms
from pipeline.watch.api import Api

log = logging.getLogger(__name__)

SWEEP_EVERY = 20 * SECOND


def make_provider(config: Actuator, cluster: str, pool: str, api: Api, kubeconfig: str | None) -> Provider:
    if isinstance(config, WebhookActuator):
        return WebhookProvider(config, cluster, pool)
    if isinstance(config, AsgActuator):
        return AsgProvider(config)
    return (machine_pool.MachinePoolProvider if config.kind in machine_pool.KINDS else ScaleProvider)(
        config, Api(config.kubeconfig or kubeconfig, config.context) if config.context or config.kubeconfig else api
    )


class ClusterActuator(OrderWorker[Admission | GangNews]):
    def __init__(
        self,
        name: str,
        api: Api,
        kubeconfig: str | None,
        config: Callable[[], ClusterConfig],
        pauses: Pauses,
        report: Report,
        stop: threading.Event,
        announce: Callable[[str, str], None] = lambda cluster, uid: None,
    ) -> None:
        """`announce` tells the cluster's log that its actuator is there."""
        super().__init__(api, Results(api, report), stop)
        self._name, self._kubeconfig, self._config, self._pauses = name, kubeconfig, config, pauses
        self._workers: dict[str, PoolWorker] = {}
        self._providers: dict[str, tuple[Actuator, Provider]] = {}
        self._drains = DrainWorker(api, self.results, stop, config, lambda pool: pauses.is_paused(name, pool, now_ms()))
        self._lock = threading.Lock()
        self._started = False
        self._announce, self._next_sweep, self._next_announcement = announce, 0, 0
        self._has_swept = False
        ACTUATIONS.labels(name, "failed")  # so that the first failure shows as an increase
        self.trouble = Trouble(log, f"{name}: actuator")

    def start(self, may_act: Callable[[], bool] = lambda: True) -> None:
        """Orders offered before this are all seen first, so that a backlog is not applied one by one."""
        with self._lock:
            self._started = True
            for worker in self.workers:
                worker.start_thread(may_act)

    @property
    def workers(self) -> list[ClusterActuator | DrainWorker | PoolWorker]:
        return [self, self._drains, *self._workers.copy().values()]

    @property
    def is_running(self) -> bool:
        return any(worker.thread.is_alive() for worker in self.workers)

    @property
    def obstacle(self) -> str | None:
        with self._lock:
            has_died = (
                self._started
                and not self.stop.is_set()
                and self._may_act()
                and not all(worker.thread.is_alive() for worker in self.workers)
            )
        return f"a thread of the actuator of {self._name} has died" if has_died else self.trouble.problem

    def _say_present(self) -> None:
        if self._config().needs_actuator and now_ms() >= self._next_announcement:
            self._announce(self._name, self.api.cluster_uid())
            self._next_announcement = now_ms() + PRESENCE_EVERY

    def take(self, event: Order, answered: bool = False) -> None:
        if event["cluster_uid"] is None:
            return  # from a recording
        if event["kind"] == "admission" or event["kind"] == "gang":
            self.offer(f"{event['subject']} {event['check']}", event, answered)
        elif event["kind"] == "drain":
            self._drains.offer(event["action"], event, answered)
        elif event["mode"] in ("live", "paused") or event["pool"] in self._workers:
            self._worker(event["pool"]).offer(event["pool"], event, answered)

    def _worker(self, pool: str) -> PoolWorker:
        with self._lock:
            if pool not in self._workers:
                self._workers[pool] = PoolWorker(
                    self._name,
                    pool,
                    self.api,
                    self.results,
                    self.stop,
                    partial(self._setup, pool),
                    lambda: self._pauses.is_paused(self._name, pool, now_ms()),
                )
                if self._started:
                    self._workers[pool].start_thread(self._may_act)
            return self._workers[pool]

    def _setup(self, pool: str) -> Setup | None:
        config = self._config()
        wanted = config.pools[pool].actuator if pool in config.pools else None
        if wanted is None:
            return None
        if self._providers.get(pool, (None,))[0] != wanted:
            self._providers[pool] = (wanted, make_provider(wanted, self._name, pool, self.api, self._kubeconfig))
        return Setup(self._providers[pool][1], LoggedConfig.model_validate(config.logged()))

    def apply(self, order: Admission | GangNews) -> None:
        policy = self._config().policy
        try:
            if order["kind"] == "gang" and order["check"] is None:
                provisioning.answer_request(self.api, order, policy.provisioning_classes)
                done = f"the request is {order['state'].replace('_', ' ')}"
            elif order["state"] == "evict" and policy.provisioning_classes:
                kueue.evict_for_backoff(self.api, kueue.Answer.of(order))
                done = "evicted"
            elif order["state"] != "evict" and order["check"] in policy.admission_checks:
                kueue.answer_check(self.api, answer := kueue.Answer.of(order))
                done = f"check {answer.check} is {answer.state}"
            else:
                raise Refused("the check is not among the actuator's admission_checks")
        except Refused as refusal:
            self.results.tell(order, "skipped", "stale_answer", str(refusal))
        else:
            self.results.tell(order, "applied", "answered", f"{done}: {order['reason']}")

    def tend(self) -> None:
        if now_ms() < self._next_sweep:
            return
        self._next_sweep = now_ms() + SWEEP_EVERY
        problems = []
        chores: list[Callable[[], None]] = [self._say_present, self._sweep_removals]
        chores += [partial(kueue.mark_active, self.api, check) for check in self._config().policy.admission_checks]
        for chore in chores:
            try:
                chore()
            except Fault as error:
                problems.append(str(error))
        if problems:
            self.trouble.report("; ".join(problems))
        else:
            self.trouble.clear()

    def _sweep_removals(self) -> None:
        # An actuator that was never given a pool must not undo another's work, as a dry run beside it would.
        if not self._providers and not any(pool.actuator for pool in self._config().pools.values()):
            return
        nodes = Nodes(self.api)
        for node in nodes.under_removal():
            if intent := intent_of(node):
                self._worker(intent.pool).unfinished.setdefault(node["metadata"]["name"], (node, not self._has_swept))
            else:
                nodes.move(node, None, None)
        self._has_swept = True
