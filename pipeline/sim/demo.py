"""Three simulated clusters: a burst and its consolidation, a GPU job under Kueue, and a pod that no node can help."""

import logging
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson

from pipeline.audit.space import Limits
from pipeline.hosts.embedded import Show, open_engine, run_live
from pipeline.hosts.service import Service, find_targets
from pipeline.inputs.config_file import Config
from pipeline.model.base import Fault, InputError, Json, plural
from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import CHECK, GPU, SimCluster
from pipeline.sim.manifests import pod_spec, scale_actuator
from pipeline.sim.server import serve_stores
from pipeline.web.recorder import keep_history
from pipeline.web.view import FleetView

log = logging.getLogger(__name__)

Scene = Callable[[str, str], None]
# A script yields what it waits for.
Script = Iterator[Callable[[], bool]]

LONGEST_SECONDS = 17
GENERAL = MachineType({"cpu": "3920m", "memory": "14Gi"}, zones=("zone-a", "zone-b", "zone-c"))
GPU_NODE = MachineType(
    {"cpu": "32", "memory": "120Gi", GPU: "4"}, [{"key": GPU, "value": "present", "effect": "NoSchedule"}]
)
CONFIG: Json = {
    "pool_label": "pool",
    "policy": {"idle_after": "2s", "consolidate": True},
    "pools": {"general": {"min": 2, "max": 10, "price": 0.19, "actuator": scale_actuator("general")}},
    "clusters": {
        "shop": {},
        "ml": {
            "policy": {"admission_checks": [CHECK]},
            "pools": {
                "gpu": {
                    "max": 4,
                    "price": 12.24,
                    "template": {"allocatable": GPU_NODE.allocatable, "taints": GPU_NODE.taints},
                    "actuator": scale_actuator("gpu"),
                }
            },
        },
        "batch": {},
    },
}


def _after(seconds: float) -> Callable[[], bool]:
    due = time.monotonic() + seconds
    return lambda: time.monotonic() >= due


def _burst(shop: SimCluster, scene: Scene, again: bool) -> Script:
    web = pod_spec({"cpu": "1300m", "memory": "1Gi"})
    shop.deploy("store", "web", 4, web)
    yield _after(0.5)
    while True:
        scene("shop", "a burst: web goes from 4 to 14 replicas")
        shop.deploy("store", "web", 14, web)
        yield lambda: not shop.unbound()
        yield _after(10 if again else 0.7)
        scene("shop", "the burst ebbs: web goes down to 10 replicas, which leaves no node empty")
        shop.deploy("store", "web", 10, web)
        yield lambda: len(shop.store.items("/api/v1/nodes")) <= 4
        yield _after(10 if again else 0.5)
        if not again:
            return
        scene("shop", "the burst is over: web goes back to 4 replicas")
        shop.deploy("store", "web", 4, web)
        yield lambda: len(shop.store.items("/api/v1/nodes")) == 2
        yield _after(10)


def _gpu_job(ml: SimCluster, scene: Scene) -> Script:
    spec = pod_spec({"cpu": "8", "memory": "32Gi", GPU: "4"}, tolerations=[{"key": GPU, "operator": "Exists"}])
    yield _after(4)
    scene(
        "ml", "train asks Kueue for 2 pods of 4 GPUs, then tune for 1; the quota is 8 GPUs, and the GPU pool is empty"
    )
    ml.submit_job("research", "train", 2, spec)
    ml.submit_job("research", "tune", 1, spec)
    yield lambda: len(ml.store.items("/api/v1/pods")) == 2 and not ml.unbound()


def _typo(batch: SimCluster, scene: Scene) -> Script:
    yield _after(7.5)
    scene("batch", "report is submitted, with a typo in its node selector")
    batch.add_pods(
        "Job", "reports", "report", 1, pod_spec({"cpu": "1", "memory": "1Gi"}, nodeSelector={"pool": "genral"})
    )
    yield _after(0.5)


class _Fleet:
    def __init__(self) -> None:
        self.clusters = {"shop": SimCluster(), "ml": SimCluster(gpu_quota=8), "batch": SimCluster()}
        self.clusters["ml"].cloud.add_pool("gpu", GPU_NODE, 0)
        for cluster in self.clusters.values():
            cloud = cluster.cloud
            cloud.add_pool("general", GENERAL, 2)
            boot_seconds, cloud.boot_seconds = cloud.boot_seconds, 0
            cloud.step()
            cloud.boot_seconds = boot_seconds

    def publish(
        self, directory: Path, address: tuple[str, int] = ("127.0.0.1", 0), advertise: str = "127.0.0.1"
    ) -> Path:
        kubeconfig = serve_stores({name: cluster.store for name, cluster in self.clusters.items()}, address, advertise)
        (directory / "config.yaml").write_bytes(orjson.dumps(CONFIG, option=orjson.OPT_INDENT_2))
        (directory / "kubeconfig").write_bytes(orjson.dumps(kubeconfig))
        return directory / "kubeconfig"

    def play(self, service: Service, scene: Scene, endless: bool, is_watched: Callable[[], bool]) -> None:
        deadline = _after(LONGEST_SECONDS)
        scripts = (
            _burst(self.clusters["shop"], scene, endless),
            _gpu_job(self.clusters["ml"], scene),
            _typo(self.clusters["batch"], scene),
        )
        waiting = dict.fromkeys(scripts, is_watched)
        while waiting and not service.stop.wait(0.05):
            service.health.beat()
            for name, cluster in self.clusters.items():
                if ready := cluster.step():
                    scene(name, f"{plural(len(ready), 'node')} Ready: {', '.join(ready)}")
            for script, is_over in list(waiting.items()):
                if is_over():
                    del waiting[script]
                    if following := next(script, None):
                        waiting[script] = following
            if not endless and deadline():
                scene("demo", "time is up before every scene has ended; this machine is slow or busy")
                break
        service.stop.set()


def run_demo(service: Service, view: FleetView, data: Path | None, endless: bool, show: Show, scene: Scene) -> None:
    if data and data.exists() and any(data.iterdir()):
        raise InputError(f"{data}: is not empty; the demo's clusters are new each time, so give it a new --data")
    fleet, config = _Fleet(), Config(CONFIG)
    with tempfile.TemporaryDirectory() as scratch:
        kubeconfig, data = str(fleet.publish(Path(scratch))), data or Path(scratch, "data")
        with open_engine(data, Limits(), view) as engine:
            service.spawn(lambda: keep_history(view, data, None, service.stop))
            service.spawn(lambda: fleet.play(service, scene, endless, lambda: service.health.obstacle() is None))
            run_live(
                service,
                find_targets(config, kubeconfig, (), None),
                kubeconfig,
                None,
                config,
                data,
                engine,
                view.pauses,
                show,
            )


def serve_fleet(service: Service, directory: Path, address: tuple[str, int], advertise: str) -> None:
    fleet = _Fleet()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not (key := directory / "signing-key").exists():
            key.touch(0o600)
            key.write_text(secrets.token_hex(32))
        fleet.publish(directory, address, advertise)
    except OSError as error:
        raise Fault(f"{directory}: cannot write: {error.strerror}") from None
    fleet.play(service, lambda cluster, text: log.info("%s: %s", cluster, text), True, lambda: True)
