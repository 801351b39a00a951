"""What every long-running role shares: stopping on a signal, threads that must not die unseen, and the config."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipeline.engine import tune_collector
from pipeline.inputs.config_file import Config, checked_cluster_name, load_config
from pipeline.model.base import InputError, Json
from pipeline.model.config import ClusterConfig
from pipeline.model.pauses import Pauses
from pipeline.telemetry import Health, Trouble, now_ms
from pipeline.watch.api import Api, current_context, runs_in_cluster

log = logging.getLogger(__name__)


STOP_SECONDS = 8


class Service:
    def __init__(self) -> None:
        self.stop = threading.Event()
        self.health = Health()
        self._failure: BaseException | None = None
        self._signalled = False
        self._threads: list[threading.Thread] = []

    def take_over_process(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._enforce_stop, daemon=True).start()
        tune_collector()

    def _on_signal(self, *_: object) -> None:
        self._signalled = True
        self.stop.set()

    def _enforce_stop(self) -> None:
        """Client libraries wait without limit for a broker that is down. Every role recovers from a sudden end."""
        self.stop.wait()
        time.sleep(STOP_SECONDS)
        log.warning("stopping without waiting any longer")
        os._exit(0 if self._signalled else 1)

    def spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._failure = self._failure or error
                self.stop.set()

        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def wait(self, *each_second: Callable[[], None]) -> None:
        while not self.stop.wait(1):
            self.health.beat()
            for chore in each_second:
                chore()

    def join(self, seconds: float = 2) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if self._failure:
            raise self._failure


class Target(NamedTuple):
    name: str
    api: Api


def find_targets(config: Config, kubeconfig: str | None, contexts: tuple[str, ...], name: str | None) -> list[Target]:
    """The given contexts, or else the config's clusters, or else the current context or the cluster we run in."""
    if name and len(contexts) > 1:
        raise InputError("--cluster names one cluster; with several contexts, name them under clusters in the config")
    if runs_in_cluster(kubeconfig):
        if contexts or not (name or len(config.cluster_names) == 1):
            raise InputError("inside a cluster, give its name with --cluster, and no --context")
        pairs: dict[str, str | None] = {name or config.cluster_names[0]: None}
    elif contexts:
        pairs = {name or config.name_of_context(context): context for context in contexts}
    elif names := [own for own in config.cluster_names if name in (None, own)]:
        pairs = {own: config.cluster(own).context or own for own in names}
    else:
        context = config.cluster(name or "").context or current_context(kubeconfig)
        pairs = {name or context: context}
    return [Target(checked_cluster_name(own), Api(kubeconfig, context)) for own, context in pairs.items()]


class LiveConfig:
    """The config file as it was when last valid, with the pauses in force."""

    def __init__(self, path: str | None, config: Config, names: list[str], pauses: Pauses) -> None:
        self._path, self._names, self._pauses = path, names, pauses
        self._trouble = Trouble(log, "the new config is refused, and the old one stays")
        self._adopt(config)
        self._loaded = self._seen = self._content()
        self._was_paused: dict[str, dict[str, bool]] = {}

    def _adopt(self, config: Config) -> None:
        config.check_one_writer(self._names)
        self._logged = {name: config.cluster(name).logged() for name in self._names}
        self._config = config

    def _content(self) -> bytes | None:
        try:
            return Path(self._path).read_bytes() if self._path and Path(self._path).is_file() else None
        except OSError:
            return None

    def reload(self) -> None:
        """A change counts once it has stood for a second: half of a file that is being saved can be valid too."""
        content, previous = self._content(), self._seen
        self._seen = content
        if content == previous and content != self._loaded:
            self._loaded = content
            try:
                if not (content or b"").strip():
                    raise InputError(f"{self._path}: is empty or gone; write {{}} to mean no settings")
                self._adopt(load_config(self._path))
            except InputError as error:
                self._trouble.report(error)
            else:
                self._trouble.problem = None
                log.info("loaded the changed config")

    def cluster(self, name: str) -> ClusterConfig:
        return self._config.cluster(name)

    def logged(self, name: str) -> tuple[Json, str | None]:
        """The config for the log, and who last paused or resumed a pool if that is what changed."""
        config, now = self._logged[name], now_ms()
        switches = {pool: self._pauses.deciding(name, pool, now) for pool in config["pools"]}
        paused = {pool: bool(switch and switch.paused) for pool, switch in switches.items()}
        before, self._was_paused[name] = self._was_paused.get(name, {}), paused
        by = next(
            (switch.by for pool, switch in switches.items() if switch and paused[pool] != before.get(pool, False)), None
        )
        if not any(paused.values()):
            return config, by
        return config | {
            "pools": {pool: rules | {"paused": paused[pool]} for pool, rules in config["pools"].items()}
        }, by
