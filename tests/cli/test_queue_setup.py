import yaml

from pipeline.explain.queue_setup import mismatches
from pipeline.model.names import ATOMIC_SCALE_UP, KUEUE_PROVISIONING, OUR_CONTROLLER
from tests.builders import GPU, kueue_object, live, node, snapshot
from tests.conftest import fleetscale, write_json


def queue(name, gpus, *checks):
    quota = {"name": "gpu", "resources": [{"name": GPU, "nominalQuota": gpus}]}
    strategy = {"admissionChecks": [{"name": check} for check in checks]}
    return kueue_object("ClusterQueue", name, resourceGroups=[{"flavors": [quota]}], admissionChecksStrategy=strategy)


OBJECTS = [
    node("g1", "gpu", devices={GPU: "4"}),
    kueue_object("ResourceFlavor", "gpu", nodeLabels={"pool": "gpu"}),
    kueue_object("ResourceFlavor", "typo", nodeLabels={"pool": "gup"}),
    kueue_object("AdmissionCheck", "capacity", controllerName=OUR_CONTROLLER),
    kueue_object("AdmissionCheck", "budget", controllerName="example.com/budget"),
    kueue_object("AdmissionCheck", "nodes", controllerName=KUEUE_PROVISIONING, parameters={"name": "atomic"}),
    kueue_object("ProvisioningRequestConfig", "atomic", provisioningClassName=ATOMIC_SCALE_UP),
    queue("large", 9, "capacity", "nodes"),
    queue("bare", 8, "budget"),
]


def test_each_mismatch_between_kueue_and_the_pools_is_named():
    cluster = snapshot(OBJECTS, pools={"gpu": live(max=2)})
    assert [own.text for own in mismatches(cluster.tables, cluster.inventory(), cluster.config.policy)] == [
        "ResourceFlavor typo matches no pool: pool=gup",
        f"ClusterQueue large has a quota of 9 {GPU} in flavor gpu, and gpu can hold 8 {GPU}",
        "AdmissionCheck budget belongs to example.com/budget",
        "nothing answers AdmissionCheck capacity",
        f"AdmissionCheck nodes makes requests of the class {ATOMIC_SCALE_UP}, which fleetscale does not answer",
        "ClusterQueue bare has no check for nodes, so its jobs are admitted before they have any",
    ]


def test_init_writes_the_policy_that_answers_kueue(tmp_path):
    path = write_json(tmp_path / "snapshot.json", {"kind": "List", "items": OBJECTS})
    done = fleetscale("init", path, "--pool-label", "pool")
    policy = {"consolidate": True, "admission_checks": ["capacity"], "provisioning_classes": [ATOMIC_SCALE_UP]}
    assert yaml.safe_load(done.stdout)["policy"] == policy
    assert "typo matches no pool" in done.stderr
