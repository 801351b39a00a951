"""The watcher against a real API server that misbehaves."""

import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from pipeline.engine.problems import problems_of
from pipeline.engine.shard import Shard
from pipeline.model import wire
from pipeline.model.base import InputError
from pipeline.sim import manifests
from pipeline.watch import api as api_module
from pipeline.watch.api import Api
from pipeline.watch.follower import Timing
from pipeline.watch.watcher import Watcher
from tests.builders import logged, workload
from tests.conftest import events_of, fleetscale, needing_stack, write_json
from tests.stack.kubernetes import CRDS, Kubernetes
from tests.stack.processes import free_port, wait_for
from tests.world import SMALL

QUICK = Timing(watch_seconds=2, grace_seconds=1, survey_seconds=0.5, longest_backoff_seconds=0.5)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with needing_stack(), Kubernetes(tmp_path_factory.mktemp("server"), scheduler=False, controllers=False) as own:
        yield own


class Mirror:
    """A watcher that feeds an engine directly."""

    def __init__(self, api):
        self.shard, self.epochs = Shard(), set()
        self.watcher = Watcher("lab", api, self._fold, lambda: (logged({}), None), QUICK)

    def _fold(self, name, data):
        self.shard.fold(name, data)
        if (record := wire.decode(data))["type"] != "trouble":
            self.epochs.add(record["epoch"])

    @property
    def cluster(self):
        return self.shard.clusters.get("lab")

    def wait_until_equal(self, server):
        wait_for(
            lambda: (
                self.cluster and self.cluster.can_decide and sorted(self.cluster.tables.nodes) == server.node_names()
            ),
            "equal tables",
        )

    @contextmanager
    def running(self):
        threading.Thread(target=self.watcher.run, daemon=True).start()
        try:
            yield self
        finally:
            self.watcher.stop()


class SlowLister(Api):
    """Lets something happen after the first page of one path."""

    def __init__(self, server, path, meanwhile):
        super().__init__(str(server.kubeconfig), "lab")
        self._path, self._meanwhile, self.listings, self.watched = path, meanwhile, Counter(), set()

    def pages(self, path, **params):
        self.listings[path] += 1
        for number, page in enumerate(super().pages(path, **params)):
            yield page
            if (path, number) == (self._path, 0):
                self._meanwhile()

    def watch(self, path, *arguments):
        self.watched.add(path)
        return super().watch(path, *arguments)


def add_nodes(server, *names):
    for name in names:
        server.create(manifests.node(name, {}, SMALL))


def compact(server):
    revision = server.api.call("GET", "/api/v1/nodes")["metadata"]["resourceVersion"]
    subprocess.run(
        [server.bin / "etcdctl", "--endpoints", server.etcd_url, "compact", revision], check=True, capture_output=True
    )


class Cable:
    """A TCP relay whose open connections can be made to swallow everything."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._target, self._sockets, self._cut = self._listener.getsockname()[1], port, [], set()
        self.refusing = False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            self._sockets += [near, far]
            self._cut.update([near, far] * self.refusing)
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._cut:
                    sink.sendall(data)
        if source not in self._cut:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self._cut.update(self._sockets)


def test_a_silent_connection_is_noticed_and_a_410_is_mended_within_the_epoch(server, tmp_path, monkeypatch):
    monkeypatch.setattr(api_module, "READ_SECONDS", 2)
    monkeypatch.setattr(api_module, "CONNECT_SECONDS", 1)
    cable = Cable(server.port)
    add_nodes(server, "stays", "goes")
    with Mirror(
        Api(str(server.write_kubeconfig(tmp_path / "kubeconfig", {"token": server.token}, cable.port)))
    ).running() as mirror:
        mirror.wait_until_equal(server)
        cable.cut()
        add_nodes(server, "unheard")
        mirror.wait_until_equal(server)
        assert len(mirror.epochs) == 1

        cable.refusing = True
        cable.cut()
        wait_for(lambda: not mirror.cluster.can_decide, "the engine to hold")
        server.api.call("DELETE", "/api/v1/nodes/goes")
        server.server.restart()
        server.wait_until_ready()
        cable.refusing = False
        mirror.wait_until_equal(server)
        assert len(mirror.epochs) == 1


def test_a_page_token_that_expires_starts_the_listing_again(server, monkeypatch):
    monkeypatch.setattr(api_module, "PAGE_SIZE", 2)
    add_nodes(server, *(f"page-{n}" for n in range(5)))

    def expire_token_once():
        if api.listings["/api/v1/nodes"] == 1:
            add_nodes(server, "later", "latest")
            compact(server)
            server.server.restart()
            server.wait_until_ready()

    api = SlowLister(server, "/api/v1/nodes", expire_token_once)
    with Mirror(api).running() as mirror:
        mirror.wait_until_equal(server)
    assert api.listings["/api/v1/nodes"] > 1


def test_a_kind_is_watched_while_it_is_still_being_listed_and_delays_no_other_watch(server, monkeypatch):
    monkeypatch.setattr(api_module, "PAGE_SIZE", 2)
    add_nodes(server, *(f"slow-{n}" for n in range(5)))

    def change_meanwhile():
        wait_for(lambda: {"/api/v1/nodes", "/api/v1/pods"} <= api.watched, "watches before the listing's end")
        server.api.call("DELETE", "/api/v1/nodes/slow-4")
        add_nodes(server, "a-newcomer")

    api = SlowLister(server, "/api/v1/nodes", change_meanwhile)
    with Mirror(api).running() as mirror:
        mirror.wait_until_equal(server)
    assert set(api.listings.values()) == {1}


def service_account_token(server, name, role=None):
    server.kubectl("create", "serviceaccount", name)
    if role:
        server.kubectl(
            "create", "clusterrolebinding", name, f"--clusterrole={role}", f"--serviceaccount=default:{name}"
        )
    return server.kubectl("create", "token", name).strip()


def test_a_rotated_token_is_fetched_again(server, tmp_path):
    def issue(name):
        token = service_account_token(server, name, "cluster-admin")
        write_json(
            tmp_path / "credential", {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        )

    version = "client.authentication.k8s.io/v1"
    plugin = {
        "apiVersion": version,
        "command": sys.executable,
        "args": ["-c", f"print(open({str(tmp_path / 'credential')!r}).read())"],
    }
    issue("first")
    first = server.write_kubeconfig(tmp_path / "first", {"token": server.kubectl("create", "token", "first").strip()})
    with Mirror(Api(str(server.write_kubeconfig(tmp_path / "kubeconfig", {"exec": plugin})))).running() as mirror:
        mirror.wait_until_equal(server)
        issue("second")
        server.kubectl("delete", "serviceaccount", "first")
        server.server.restart()
        server.wait_until_ready()
        assert "401" in fleetscale("plan", "--kubeconfig", first, status=1).stderr
        add_nodes(server, "after-rotation")
        mirror.wait_until_equal(server)


def test_a_credential_plugin_that_fails_once_is_run_again(server, tmp_path):
    version, token = "client.authentication.k8s.io/v1", service_account_token(server, "patient", "cluster-admin")
    answer = write_json(
        tmp_path / "answer", {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
    )
    plugin = {"apiVersion": version, "command": "cat", "args": [str(tmp_path / "credential")]}
    with Mirror(Api(str(server.write_kubeconfig(tmp_path / "kubeconfig", {"exec": plugin})))).running() as mirror:
        wait_for(lambda: "exec plugin" in (mirror.watcher.trouble.problem or ""), "the failure")
        answer.rename(tmp_path / "credential")
        mirror.wait_until_equal(server)


def test_a_kind_that_may_not_be_listed_blocks_nothing_else_and_recovers_by_itself(server, tmp_path):
    server.define_kueue()
    server.create(workload("train", 1, namespace="default"))
    kinds = "pods,nodes,namespaces,persistentvolumeclaims,persistentvolumes,daemonsets,storageclasses,csinodes"
    kinds += ",replicasets,poddisruptionbudgets,deviceclasses,resourceslices,resourceclaims,resourceclaimtemplates"
    server.kubectl("create", "clusterrole", "no-kueue", "--verb=get,list,watch", f"--resource={kinds}")
    token = service_account_token(server, "partial", "no-kueue")
    with Mirror(Api(str(server.write_kubeconfig(tmp_path / "kubeconfig", {"token": token})))).running() as mirror:
        add_nodes(server, "despite-kueue")
        mirror.wait_until_equal(server)
        assert [problem.code for problem in problems_of(mirror.cluster)] == ["kind_unwatched"]
        server.kubectl(
            "create", "clusterrolebinding", "all", "--clusterrole=cluster-admin", "--serviceaccount=default:partial"
        )
        wait_for(lambda: mirror.cluster.tables.objects["Workload"] and not mirror.cluster.link.down, "the Workload")
        assert len(mirror.epochs) == 1
    remove_kueue(server)


def remove_kueue(server):
    for plural in ("workloads", "resourceflavors", "admissionchecks"):
        server.api.call("DELETE", f"{CRDS}/{plural}.kueue.x-k8s.io")
    wait_for(lambda: not server.api.items(CRDS), "the CRDs to go")


def test_kueue_can_be_installed_and_removed_while_it_runs(server):
    with Mirror(server.api).running() as mirror:
        mirror.wait_until_equal(server)
        for version in ("kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"):
            server.define_kueue(version)
            server.create(workload("train", 1, namespace="default") | {"apiVersion": version})
            found = wait_for(
                lambda: mirror.cluster.can_decide and mirror.cluster.tables.objects["Workload"], "the Workload"
            )
            assert found["default/train"]["object"]["apiVersion"] == version
            remove_kueue(server)
            add_nodes(server, version[-7:])
            mirror.wait_until_equal(server)
            assert not mirror.cluster.tables.objects["Workload"]


def test_one_clusters_trouble_is_told_once_and_stops_no_other(server, spawn, tmp_path):
    users = {"good": server.token, "forbidden": service_account_token(server, "nobody"), "down": "x"}
    kubeconfig = {
        "current-context": "good",
        "users": [{"name": name, "user": {"token": token}} for name, token in users.items()],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}} for name in users],
        "clusters": [
            {
                "name": name,
                "cluster": {
                    "server": f"https://127.0.0.1:{free_port() if name == 'down' else server.port}",
                    "certificate-authority": str(server.certificate),
                },
            }
            for name in users
        ],
    }
    contexts = [flag for name in (*users, "absent") for flag in ("--context", name)]
    run = spawn(
        "run", "--kubeconfig", write_json(tmp_path / "kubeconfig", kubeconfig), *contexts, "-o", "json", "--listen", "0"
    )
    wait_for(lambda: events_of(run, "config", cluster="good"), "the good cluster")
    for message in (
        "down: cannot reach the API server",
        "forbidden: GET /api/v1/namespaces/kube-system: 403",
        "absent: ",
    ):
        run.wait_for_line(f"error: {message}")
    assert (run.terminate(), run.output().count("error: ")) == (0, 3)


def test_a_context_is_not_ignored_in_a_pod_without_a_kubeconfig(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with pytest.raises(InputError, match="the context management needs a kubeconfig"):
        Api(None, "management").load_credentials()
