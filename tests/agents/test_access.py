"""TLS, SASL and exactly the ACLs that `fleetscale topics` prints."""

import base64
import time

import orjson
import pytest
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from pipeline.sim.cloud import MachineType
from pipeline.sim.cluster import SimCluster
from pipeline.sim.manifests import pod_spec
from pipeline.sim.server import serve_stores
from tests.conftest import fleetscale, json_lines, needing_stack, write_json
from tests.stack.kafka import USERS, Kafka, password_of
from tests.stack.processes import wait_for
from tests.world import SMALL, pool_config


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with needing_stack(), Kafka(tmp_path_factory.mktemp("secure"), secure=True) as broker:
        mutual_tls = (
            "--kafka",
            f"127.0.0.1:{broker.tls_port}",
            "--kafka-ca-file",
            broker.certificate,
            "--kafka-cert-file",
            broker.certificate,
            "--kafka-key-file",
            broker.key,
        )
        fleetscale("topics", *mutual_tls, "--partitions", 1)
        acls = [
            ACL(
                f"User:{e['role']}",
                "*",
                ACLOperation[e["operation"].upper()],
                ACLPermissionType.ALLOW,
                ResourcePattern(ResourceType[e["resource"].upper()], e["name"]),
            )
            for e in json_lines(fleetscale("topics", "--print", "-o", "json").stdout)[0]["acls"]
        ]
        with broker.admin() as admin:
            assert not admin.create_acls(acls)["failed"]
        broker.mutual_tls = mutual_tls
        yield broker


def login(broker, user, mechanism):
    """Configured once, in variables."""
    claims = ({"alg": "none"}, {"sub": user, "iat": int(time.time()), "exp": int(time.time()) + 3600})
    token = broker.folder / f"{user}.token"
    token.write_text(
        "".join(base64.urlsafe_b64encode(orjson.dumps(part)).decode().rstrip("=") + "." for part in claims)
    )
    settings = {
        "": f"127.0.0.1:{broker.sasl_port}",
        "_CA_FILE": broker.certificate,
        "_SASL": mechanism,
        "_USERNAME": user,
        "_PASSWORD": password_of(user),
        "_TOKEN_FILE": token,
    }
    return {f"FLEETSCALE_KAFKA{name}": str(value) for name, value in settings.items()}


def test_every_role_works_with_only_its_own_acls(secure, spawn, tmp_path):
    cluster = SimCluster(boot_seconds=0)
    cluster.cloud.add_pool("general", MachineType(SMALL), 0)
    cluster.add_pods("Deployment", "shop", "web", 1, pod_spec({"cpu": "3"}))
    cluster.step()
    config = write_json(tmp_path / "config.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general")}})
    flags = (
        "-v",
        "--kubeconfig",
        write_json(tmp_path / "kubeconfig", serve_stores({"east": cluster.store})),
        "--config",
        config,
    )
    roles = [
        spawn("agents", "-v", env=login(secure, "agents", "SCRAM-SHA-512")),
        spawn("watch", *flags, env=login(secure, "watch", "PLAIN")),
        spawn("actuate", *flags, env=login(secure, "actuate", "OAUTHBEARER")),
        spawn("audit", "-v", "--data", "audit", "--listen", "0", env=login(secure, "audit", "SCRAM-SHA-256")),
    ]
    wait_for(lambda: [event["after"] for event in secure.events("fleetscale.actuations")] == [1], "the resize")
    fleetscale("pause", "--by", "ann", env=login(secure, "operator", "PLAIN"))
    wait_for(lambda: any(event.get("by") == "ann" for event in secure.events("fleetscale.decisions")), "the pause")
    assert [role.terminate() for role in roles] == [0] * 4
    assert secure.records("fleetscale.checkpoints")
    assert secure.records("fleetscale.audit-heads")
    fleetscale("replay", tmp_path / "audit", "--verify")
    written = "".join(role.output() for role in roles) + (tmp_path / "audit/audit-000001.sqlite").read_text("latin-1")
    assert not any(
        secret in written for secret in (*map(password_of, USERS), (secure.folder / "actuate.token").read_text())
    )


@pytest.mark.parametrize("mechanism", ["PLAIN", "OAUTHBEARER", "mutual TLS"])
def test_the_faust_worker_has_each_way_in(secure, spawn, mechanism):
    worker = (
        spawn("agents", *secure.mutual_tls)
        if mechanism == "mutual TLS"
        else spawn("agents", env=login(secure, "agents", mechanism))
    )
    worker.wait_for_line("ready, with partitions [0]")
    assert worker.terminate() == 0


def test_a_watcher_may_not_pause_and_a_wrong_password_is_not_shown(secure):
    assert "Authorization" in fleetscale("pause", env=login(secure, "watch", "PLAIN"), status=1).stderr
    refused = fleetscale(
        "pause", env=login(secure, "operator", "PLAIN") | {"FLEETSCALE_KAFKA_PASSWORD": "hunter2"}, status=1
    )
    assert "SASL" in refused.stderr
    assert "hunter2" not in refused.stderr
