"""The webhook actuator, against the example receiver."""

import threading
from http.server import ThreadingHTTPServer

import pytest

from deploy import webhook_receiver
from pipeline.sim import manifests
from pipeline.sim.store import Store
from tests.actuate.harness import Harness


class Moody(webhook_receiver.Receiver):
    def do_POST(self):
        self.server.keys.append(self.headers["Idempotency-Key"])
        if self.path == "/slow":
            self.server.release.wait()
        if self.path == "/down":
            self.send_error(503)
        else:
            super().do_POST()

    def send_response(self, status, *args):
        """Loses the answer to the first removal, after doing it."""
        lost = webhook_receiver.REMOVED and not self.server.has_lost
        self.server.has_lost |= bool(lost)
        super().send_response(502 if lost else status, *args)


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("WEBHOOK_SECRET", "shared")
    monkeypatch.setenv("WRONG_SECRET", "other")
    monkeypatch.setattr(webhook_receiver, "SIZES", {})
    monkeypatch.setattr(webhook_receiver, "REMOVED", set())
    server = ThreadingHTTPServer(("127.0.0.1", 0), Moody)
    server.keys, server.has_lost, server.release = [], False, threading.Event()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.release.set()
    server.shutdown()


def pool(receiver, path="/", **fields):
    return {
        "max": 9,
        "actuator": {
            "type": "webhook",
            "url": f"http://127.0.0.1:{receiver.server_port}{path}",
            "secret_env": "WEBHOOK_SECRET",
            **fields,
        },
    }


def test_a_retried_removal_lowers_the_size_once(receiver, short_taint_wait):
    cluster = Store()
    cluster.call("POST", "/api/v1/nodes", manifests.node("n1", {"pool": "general"}, {}))
    with Harness(cluster, {"general": pool(receiver)}) as harness:
        assert harness.apply(3)["after"] == 3
        assert harness.apply(remove=["n1"])["after"] == 2
        assert harness.apply(0, withdraw=1)["code"] == "cannot_withdraw"
    assert (receiver.has_lost, len(receiver.keys) - len(set(receiver.keys)) >= 1) == (True, True)


def test_a_wrong_secret_fails_at_once_and_an_outage_after_three_tries(receiver):
    with Harness(
        Store(), {"general": pool(receiver, secret_env="WRONG_SECRET"), "down": pool(receiver, "/down")}
    ) as harness:
        assert ("401" in harness.apply(1)["reason"], len(receiver.keys)) == (True, 1)
        assert ("503" in harness.apply(1, pool="down")["reason"], len(receiver.keys)) == (True, 4)


def test_a_slow_provider_delays_only_its_own_pool_and_its_address_stays_private(receiver):
    with Harness(Store(), {"general": pool(receiver), "slow": pool(receiver, "/slow", timeout="1s")}) as harness:
        harness.actuator.take(slow := harness.decision(1, pool="slow"))
        harness.apply(1)
        assert harness.result_of(slow)["reason"] == "the webhook cannot be reached (ReadTimeoutError)"
    assert [result["pool"] for result in harness.results] == ["general", "slow"]
