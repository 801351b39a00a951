"""The aws-asg actuator, on moto's server on loopback."""

import datetime
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

from pipeline.actuate.asg import AsgProvider
from pipeline.sim import manifests
from pipeline.sim.store import Store
from tests.actuate.harness import Harness
from tests.stack.processes import free_port, wait_for

REGION = "us-east-1"


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


class Group:
    def __init__(self, endpoint, size):
        self.endpoint, self.name, self.cluster = endpoint, uuid.uuid4().hex, Store()
        self.aws = boto3.client("autoscaling", REGION, endpoint_url=endpoint)
        self.aws.create_launch_configuration(
            LaunchConfigurationName=self.name, ImageId="ami-12c6146b", InstanceType="m5.large"
        )
        self.aws.create_auto_scaling_group(
            AutoScalingGroupName=self.name,
            LaunchConfigurationName=self.name,
            MinSize=0,
            MaxSize=6,
            DesiredCapacity=size,
            AvailabilityZones=[f"{REGION}a"],
        )
        self.first = self.instances()
        for instance in self.first:
            node = manifests.node(instance, {"pool": "general"}, {})
            self.cluster.call("POST", "/api/v1/nodes", node | {"spec": {"providerID": f"aws:///{REGION}a/{instance}"}})

    def described(self):
        return self.aws.describe_auto_scaling_groups(AutoScalingGroupNames=[self.name])["AutoScalingGroups"][0]

    def instances(self):
        return sorted(instance["InstanceId"] for instance in self.described()["Instances"])

    def harness(self, **target):
        actuator = {
            "type": "aws-asg",
            "region": REGION,
            "endpoint_url": self.endpoint,
            **(target or {"name": self.name}),
        }
        return Harness(self.cluster, {"general": {"max": 10, "actuator": actuator}})


def answering(monkeypatch, **edits):
    """Changes answers that moto cannot be made to give."""
    real = AsgProvider._call

    def call(self, operation, *args, **arguments):
        def original():
            return real(self, operation, *args, **arguments)

        return edits[operation](original) if operation in edits else original()

    monkeypatch.setattr(AsgProvider, "_call", call)


def test_grows_removes_the_named_instance_and_withdraws_only_unregistered_ones(endpoint, short_taint_wait):
    group = Group(endpoint, 3)
    with group.harness(name=group.name, role_arn="arn:aws:iam::123456789012:role/fleetscale") as harness:
        assert [harness.apply(size)["after"] for size in (5, 4)] == [5, 5]
        assert [harness.apply(9)[field] for field in ("code", "after")] == ["capped", 6]
        assert harness.apply(remove=group.first[:1])["after"] == 5
        assert harness.apply(0, withdraw=5)["after"] == 2
    assert (group.instances(), group.described()["DesiredCapacity"]) == (group.first[1:], 2)


def test_finds_the_group_of_an_eks_node_group(endpoint, monkeypatch):
    group, eks = Group(endpoint, 1), boto3.client("eks", REGION, endpoint_url=endpoint)
    role = "arn:aws:iam::123456789012:role/eks"
    eks.create_cluster(name=group.name, roleArn=role, resourcesVpcConfig={})
    eks.create_nodegroup(clusterName=group.name, nodegroupName="workers", nodeRole=role, subnets=["subnet-1"])
    name = eks.describe_nodegroup(clusterName=group.name, nodegroupName="workers")["nodegroup"]["resources"][
        "autoScalingGroups"
    ][0]["name"]
    group.aws.create_auto_scaling_group(
        AutoScalingGroupName=name,
        LaunchConfigurationName=group.name,
        MinSize=0,
        MaxSize=6,
        AvailabilityZones=[f"{REGION}a"],
    )
    with group.harness(eks_cluster=group.name, nodegroup="workers") as harness:
        assert harness.apply(2)["after"] == 2
    with group.harness(eks_cluster=group.name, nodegroup="absent") as harness:
        assert harness.apply(2)["outcome"] == "failed"


def test_a_removal_keeps_the_zones_balanced(endpoint, short_taint_wait, monkeypatch):
    group = Group(endpoint, 3)

    def first_in_another_zone(original):
        answer = original()
        for instance in answer["AutoScalingGroups"][0]["Instances"]:
            instance["AvailabilityZone"] = "b" if instance["InstanceId"] == group.first[0] else "a"
        return answer

    answering(monkeypatch, describe_auto_scaling_groups=first_in_another_zone)
    with group.harness() as harness:
        result = harness.apply(remove=group.first[:2])
    assert (result["removed"], "rebalance" in result["reason"]) == ([group.first[1]], True)


def test_nothing_is_removed_during_an_instance_refresh(endpoint, monkeypatch):
    group = Group(endpoint, 2)
    answering(monkeypatch, describe_instance_refreshes=lambda _: {"InstanceRefreshes": [{"Status": "InProgress"}]})
    with group.harness() as harness:
        assert "rolling out" in harness.apply(remove=group.first[:1])["reason"]
    assert group.instances() == group.first


def test_a_launch_that_fails_later_is_reported(endpoint, monkeypatch):
    def without_instances(original):
        return {"AutoScalingGroups": [original()["AutoScalingGroups"][0] | {"Instances": []}]}

    def failed(_):
        return {
            "Activities": [
                {
                    "StatusCode": "Failed",
                    "StartTime": datetime.datetime.now(datetime.UTC),
                    "StatusMessage": "InsufficientInstanceCapacity",
                }
            ]
        }

    answering(monkeypatch, describe_auto_scaling_groups=without_instances, describe_scaling_activities=failed)
    with Group(endpoint, 0).harness() as harness:
        harness.apply(2)
        wait_for(lambda: len(harness.results) == 2)
    assert (harness.results[1]["code"], harness.results[1]["reason"]) == ("no_capacity", "InsufficientInstanceCapacity")


def test_a_weighted_group_is_refused(endpoint, monkeypatch):
    def weighted(original):
        return {"AutoScalingGroups": [original()["AutoScalingGroups"][0] | {"DesiredCapacityType": "vcpu"}]}

    answering(monkeypatch, describe_auto_scaling_groups=weighted)
    with Group(endpoint, 1).harness() as harness:
        assert "not in instances" in harness.apply(2)["reason"]
