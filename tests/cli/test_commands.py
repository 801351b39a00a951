import pytest
import yaml

from pipeline.sim import manifests
from tests.builders import fixture_text, pod, workload
from tests.conftest import fleetscale, json_lines, write_json
from tests.stack.processes import free_port, wait_for
from tests.world import SMALL, pool_config

SNAPSHOT = fixture_text("snapshot")


def test_explain_gives_each_true_cause_on_one_screen_without_a_config():
    text = fleetscale("explain", "-f", "-", stdin=SNAPSHOT).stdout
    lines = text.splitlines()
    causes = {line.partition(":")[0]: lines[number + 1] for number, line in enumerate(lines) if "waiting " in line}
    expected = {
        "deployment/shop/cache": "anti-affinity",
        "deployment/shop/report": "it needs 32 CPU and a new node has 3720m",
        "deployment/shop/typo": "no pool has label pool=genral; did you mean general?",
        "deployment/shop/billing": "preempting pods on highmem-a1",
        "deployment/shop/reindex": "needs 16Gi memory",
        "job/ml/train-2": "needs 2 nvidia.com/gpu",
        "job/ml/train-3": "held by job/ml/train-1 (4), job/ml/train-2 (2)",
        "job/ml/lost": "no-such-queue doesn't exist",
    }
    assert {subject: text for subject, text in expected.items() if text in causes[subject]} == expected
    assert (len(causes), len(lines) <= 30, "2 more nodes in general" in text) == (8, True, True)


def test_explain_follows_a_name_and_completes_the_schedulers_message():
    for subject in ("job/train-2", "workload/job-train-2-386f6", "pods/train-2-flcv8", "train-2"):
        (document,) = json_lines(
            fleetscale("explain", subject, "-n", "ml", "-f", "-", "-o", "json", stdin=SNAPSHOT).stdout
        )
        assert [item["subject"] for item in document["items"]] == ["job/ml/train-2"]
    assert (
        "taint nvidia.com/gpu=present:NoSchedule"
        in fleetscale("explain", "deploy/report", "-f", "-", stdin=SNAPSHOT).stdout
    )
    assert "is not pending" in fleetscale("explain", "job/train-1", "-f", "-", stdin=SNAPSHOT).stdout
    assert "was not found" in fleetscale("explain", "job/nope", "-f", "-", stdin=SNAPSHOT, status=1).stderr


def test_explain_on_a_live_cluster_covers_containers_that_cannot_start_and_refused_jobs(k8s):
    k8s.add_node(manifests.node("n1", {}, SMALL))
    k8s.create(manifests.pod("default", "broken", manifests.pod_spec({}, nodeName="n1")))
    waiting = {
        "name": "main",
        "image": "x",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": {"waiting": {"reason": "ImagePullBackOff"}},
    }
    k8s.api.call("PATCH", "/api/v1/namespaces/default/pods/broken/status", {"status": {"containerStatuses": [waiting]}})
    spec = manifests.pod_spec({}, restartPolicy="Never", priorityClassName="absent")
    k8s.create(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "nightly", "namespace": "default"},
            "spec": {"template": {"spec": spec}},
        }
    )
    text = wait_for(lambda: "job/" in (found := fleetscale("explain", "--kubeconfig", k8s.kubeconfig).stdout) and found)
    assert "container main on n1 is in ImagePullBackOff" in text
    assert "no PriorityClass with name absent" in text


def test_text_from_a_cluster_cannot_drive_the_terminal(tmp_path):
    path = write_json(
        tmp_path / "s.json", pod("web", nodeSelector={"\x1b[2J\x9b\nfake": "\x1b[2J"}, message="\x1b]0;title\x07")
    )
    config = write_json(tmp_path / "c.json", {"pools": {"a": {"template": {"allocatable": SMALL}}}})
    for command in (("plan", path), ("explain", "web", "-f", path), ("plan", path, "-o", "json")):
        printed = fleetscale(*command, "--config", config).stdout
        assert "fake" in printed
        assert not {"\x1b", "\x9b", "\x07"} & set(printed)


def test_classify_answers_every_line_and_reports_broken_ones_by_number(tmp_path):
    waiting = write_json(tmp_path / "w", workload("train", 1)).read_bytes()
    lines = [
        b"0/1 nodes are available: 1 Too many pods.",
        b'{"message": ',
        b"",
        b"caf\xe9",
        b'{"message": "who knows"}',
        waiting,
    ]
    done = fleetscale("classify", stdin=b"\r\n".join(lines), status=2)
    first, broken, blank, latin, other, summary = json_lines(done.stdout)
    assert (first["reasons"][0]["resource"], blank["reasons"], other["reasons"][0]["class"]) == ("pods", [], "Other")
    assert (broken["line"], latin["line"], summary["cause"]["check"]) == (2, 4, "capacity")
    assert "stdin:2: not valid JSON" in done.stderr


@pytest.mark.parametrize(("arguments", "message", "status"), [
    (("plan", "absent.json"), "absent.json: cannot be read", 2),
    (("plan",), "there is no kubeconfig", 2),
    (("plan", "-", "--now", "noon"), "is not a time", 2),
    (("replay", "/"), "holds no audit files", 2),
    (("pause", "--data", "absent"), "is not the --data directory", 2),
    (("demo", "--serve", "--listen", "0.0.0.0:0"), "needs a token", 2),
    (("status", "--server", f"127.0.0.1:{free_port()}"), "no pipeline answers", 1),
], ids=lambda value: " ".join(value[:2]) if isinstance(value, tuple) else "")  # fmt: skip
def test_a_mistake_gets_one_clear_message(arguments, message, status):
    assert message in fleetscale(*arguments, status=status).stderr.splitlines()[-1]


def test_init_writes_a_config_that_plans_and_points_out_unpooled_nodes(tmp_path):
    snapshot, stray = tmp_path / "s.json", write_json(tmp_path / "n.json", manifests.node("stray", {}, SMALL))
    snapshot.write_text(SNAPSHOT)
    done = fleetscale("init", snapshot, stray)
    assert "1 node in no pool" in done.stderr
    (tmp_path / "c.yaml").write_text(done.stdout)
    plan = yaml.safe_load(
        fleetscale("plan", snapshot, "-o", "yaml", env={"FLEETSCALE_CONFIG": str(tmp_path / "c.yaml")}).stdout
    )
    assert {pool["pool"]: pool["target"] for pool in plan["pools"]} == {"general": 9, "gpu": 2, "highmem": 2}


def test_doctor_says_how_to_fix_each_failure(world, bus, tmp_path):
    world.add_pool("general", 1)
    good = write_json(tmp_path / "good.yaml", {"pool_label": "pool", "pools": {"general": pool_config("general")}})
    assert (
        "FAIL"
        not in fleetscale("doctor", "--kubeconfig", world.cluster.kubeconfig, "--config", good, *bus.flags).stdout
    )
    bad = write_json(
        tmp_path / "bad.yaml", {"pools": {"typo": pool_config("typo")}, "policy": {"admission_checks": ["absent"]}}
    )
    text = fleetscale(
        "doctor", "--kubeconfig", world.cluster.kubeconfig, "--config", bad, *bus.flags[:3], "other.", status=1
    ).stdout
    assert (text.count("FAIL"), text.count("warn"), text.count("fix:")) == (3, 2, 5)


def test_completion_offers_commands():
    assert "_fleetscale_completion" in fleetscale("completion", "bash").stdout
    words = {"_FLEETSCALE_COMPLETE": "bash_complete", "COMP_WORDS": "fleetscale ex", "COMP_CWORD": "1"}
    assert fleetscale(env=words).stdout.split() == ["plain,explain", "plain,export"]
