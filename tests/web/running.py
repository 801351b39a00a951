"""`fleetscale run` as a process, on simulated clusters: one live, one in dry run, and one that cannot be reached."""

from contextlib import ExitStack
from urllib.parse import urlencode

import urllib3

from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import SimCluster
from pipeline.sim.manifests import pod_spec
from pipeline.sim.server import serve_stores
from pipeline.sim.store import Store
from pipeline.watch.api import ApiError
from tests.conftest import fleetscale, write_json
from tests.kueue.site import repeating
from tests.stack.processes import free_port, wait_for
from tests.world import SMALL, pool_config

ARN = "arn:aws:eks:eu-west-1:123456789012:cluster/a-production-cluster-with-a-long-name"


class Breakable(SimCluster):
    def __init__(self):
        super().__init__(boot_seconds=0)
        self.cloud.add_pool("general", MachineType(SMALL), 1)
        self.step()
        self.is_down = False
        self.store.call, self.store.lines_after = map(self._unless_down, (self.store.call, self.store.lines_after))

    def _unless_down(self, call):
        def guarded(*arguments, **params):
            if self.is_down:
                raise ApiError("the server is shutting down", 503)
            return call(*arguments, **params)

        return guarded

    def go_down(self):
        self.is_down = True
        Store.call(self.store, "POST", "/api/v1/namespaces/x/podtemplates", {"metadata": {}})  # ends the watches

    def add(self, name, count=1, cpu="3", kind="Deployment", **spec):
        self.add_pods(kind, "shop", name, count, pod_spec({"cpu": cpu}, **spec))


class Running(ExitStack):
    def __init__(self, spawn, folder):
        super().__init__()
        self._spawn, self.folder, self.port = spawn, folder, free_port()
        self.live, self.dry = Breakable(), Breakable()
        self.kubeconfig = serve_stores({"live": self.live.store, "dry": self.dry.store})
        self.config = {
            "pool_label": "pool",
            "policy": {"team_labels": ["app"]},
            "clusters": {
                ARN: {
                    "context": "live",
                    "pools": {
                        "general": pool_config("general", max=3, min=1, price=2),
                        "gpu": {"template": {"allocatable": {"cpu": "1"}}},
                    },
                },
                "dry": {},
            },
        }

    def add_unreachable(self, name):
        self.kubeconfig["clusters"].append({"name": name, "cluster": {"server": f"http://127.0.0.1:{free_port()}"}})
        self.kubeconfig["contexts"].append({"name": name, "context": {"cluster": name, "user": "anyone"}})
        self.config["clusters"][name] = {}

    def start(self, *flags):
        for cluster in (self.live, self.dry):
            self.enter_context(repeating(cluster.step, 0.1))
        files = write_json(self.folder / "kubeconfig", self.kubeconfig), write_json(self.folder / "c.yaml", self.config)
        self.process = self._spawn("run", "--kubeconfig", files[0], "--config", files[1], "--listen", self.port, *flags)
        self._wait()

    def _wait(self):
        wait_for(
            lambda: self.get("/").status == 401 or b'"dry"' in self.get("/api/v1/status").data,
            "the dashboard",
            ignoring=urllib3.exceptions.HTTPError,
        )
        wait_for(lambda: self.get("/cluster", name=ARN).status != 404, "the live cluster")

    def restart(self):
        assert self.process.terminate() == 0
        self.process.start()
        self._wait()

    def url(self, path="/", **values):
        return f"http://127.0.0.1:{self.port}{path}" + f"?{urlencode(values)}" * bool(values)

    def get(self, path, **values):
        return urllib3.request("GET", self.url(path, **values), retries=False)

    def command(self, *arguments, **options):
        return fleetscale(*arguments, "--server", self.url(), **options).stdout


def plotted(page, title):
    """The traces that Plotly has drawn in the chart with this title."""
    plot = page.locator("figure", has_text=title).locator(".js-plotly-plot")
    return {trace["name"]: trace for trace in plot.evaluate("plot => plot.data")}
