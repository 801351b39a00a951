"""An AWS Auto Scaling group, named directly or by its EKS node group."""

import re
import time
from collections import Counter
from typing import Any

from pipeline.actuate.provider import PoolState, Refused, provider_id
from pipeline.model.base import Fault, InputError, Json
from pipeline.model.config import AsgActuator

_REFRESHING = ("Pending", "InProgress", "Cancelling", "RollbackInProgress", "Baking")
_BUSY = ("ScalingActivityInProgress", "ResourceContention", "Throttling", "ThrottlingException")
_ROLE_SECONDS = 3600


def _staying(group: Json) -> list[Json]:
    return [i for i in group["Instances"] if i["LifecycleState"].partition(":")[0] in ("Pending", "InService")]


def _instance_id(node: Json) -> str:
    return provider_id(node).rpartition("/")[2]


class AsgProvider:
    def __init__(self, config: AsgActuator) -> None:
        try:
            import boto3
        except ImportError:
            raise InputError("the aws-asg actuator needs boto3: install fleetscale with its aws extra") from None
        self._boto3, self._config = boto3, config
        self._clients: dict[str, Any] = {}
        self._renew_at = 0.0

    def _client(self, service: str) -> Any:
        from botocore.config import Config

        if time.monotonic() > self._renew_at:
            config = self._config
            session = self._boto3.Session(region_name=config.region)
            # A retry after a lost answer could lower the size twice, so `_call` retries only plain refusals.
            settings = {
                "endpoint_url": config.endpoint_url,
                "config": Config(connect_timeout=5, read_timeout=20, retries={"total_max_attempts": 1}),
            }
            if config.role_arn:
                keys = session.client("sts", **settings).assume_role(
                    RoleArn=config.role_arn, RoleSessionName="fleetscale", DurationSeconds=_ROLE_SECONDS
                )["Credentials"]
                session = self._boto3.Session(
                    keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"], config.region
                )
            self._clients = {name: session.client(name, **settings) for name in ("autoscaling", "eks")}
            self._renew_at = time.monotonic() + _ROLE_SECONDS / 2
        return self._clients[service]

    def _call(self, operation: str, service: str = "autoscaling", **arguments: object) -> Json:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        pauses = [4.0, 2.0, 0.5]
        while True:
            try:
                answer: Json = getattr(self._client(service), operation)(**arguments)
                return answer
            except ClientError as error:
                busy = error.response["Error"].get("Code") in _BUSY
                if not (busy and pauses):
                    raise (Refused if busy or error.response["ResponseMetadata"]["HTTPStatusCode"] < 500 else Fault)(
                        str(error)[:500]
                    ) from None
                time.sleep(pauses.pop())
            except (BotoCoreError, ResponseParserError) as error:
                raise Fault(f"AWS: {str(error)[:300]}") from None

    def _group(self) -> Json:
        name, updating = self._config.name, False
        if not name:
            nodegroup = self._call(
                "describe_nodegroup", "eks", clusterName=self._config.eks_cluster, nodegroupName=self._config.nodegroup
            )["nodegroup"]
            groups = (nodegroup.get("resources") or {}).get("autoScalingGroups") or []
            if len(groups) != 1:
                raise Refused(f"node group {self._config.nodegroup} has {len(groups)} Auto Scaling groups, not one")
            name, updating = groups[0]["name"], nodegroup["status"] == "UPDATING"
        found = self._call("describe_auto_scaling_groups", AutoScalingGroupNames=[name])["AutoScalingGroups"]
        if not found:
            raise Refused(f"there is no Auto Scaling group {name}")
        group: Json = found[0] | {"updating": updating}
        overrides = group.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {}).get("Overrides", ())
        weighted = any(entry.get("WeightedCapacity", "1") != "1" for entry in (*overrides, *group["Instances"]))
        if weighted or group.get("DesiredCapacityType", "units") != "units":
            raise Refused(f"{name} measures its size in weights, CPUs or memory, not in instances")
        return group

    def _rollout(self, group: Json) -> str | None:
        name = group["AutoScalingGroupName"]
        try:
            refreshes = self._call("describe_instance_refreshes", AutoScalingGroupName=name, MaxRecords=5)[
                "InstanceRefreshes"
            ]
        except Fault as error:
            # Other implementations of this API have no instance refreshes. With AWS itself, never guess.
            if re.search(
                r"\.amazonaws\.com|\.aws\b", self._client("autoscaling").meta.endpoint_url
            ) or "AccessDenied" in str(error):
                raise
            refreshes = []
        return (
            f"{name} is rolling out"
            if group["updating"] or any(r["Status"] in _REFRESHING for r in refreshes)
            else None
        )

    def state(self, since: int) -> PoolState:
        group = self._group()
        failure = None
        if len(_staying(group)) < group["DesiredCapacity"]:
            activities = self._call(
                "describe_scaling_activities", AutoScalingGroupName=group["AutoScalingGroupName"], MaxRecords=1
            )["Activities"]
            # Only the latest counts: after a failure the group tries other zones and instance types.
            if (
                activities
                and activities[0]["StatusCode"] == "Failed"
                and activities[0]["StartTime"].timestamp() * 1000 >= since
            ):
                failure = activities[0].get("StatusMessage") or "a launch failed"
        try:
            no_removals = self._rollout(group)
        except Fault as error:
            no_removals = f"cannot tell whether it is rolling out: {error}"
        lost = group["DesiredCapacity"] - len(_staying(group))
        return PoolState(group["DesiredCapacity"], group["MinSize"], group["MaxSize"], no_removals, failure, lost)

    def _set_size(self, group: Json, size: int) -> int:
        self._call(
            "set_desired_capacity",
            AutoScalingGroupName=group["AutoScalingGroupName"],
            DesiredCapacity=size,
            HonorCooldown=False,
        )
        return size

    def grow(self, size: int, key: str) -> int:
        group = self._group()
        return self._set_size(group, size) if group["DesiredCapacity"] < size else int(group["DesiredCapacity"])

    def _terminate(self, instance: Json) -> None:
        self._call(
            "terminate_instance_in_auto_scaling_group",
            InstanceId=instance["InstanceId"],
            ShouldDecrementDesiredCapacity=True,
        )

    def remove(self, node: Json, key: str, least: int) -> int:
        group, name = self._group(), node["metadata"]["name"]
        instance = next((i for i in group["Instances"] if i["InstanceId"] == _instance_id(node)), None)
        if instance and instance["LifecycleState"].startswith("Terminat"):
            return int(group["DesiredCapacity"])
        if instance is None or instance not in _staying(group):
            raise Refused(f"{name} is not in service in {group['AutoScalingGroupName']}")
        if problem := self._rollout(group) or _objection(group, instance, least):
            raise Refused(f"{name}: {problem}")
        self._terminate(instance)
        return int(group["DesiredCapacity"]) - 1

    def took_effect(self, node: Json, key: str) -> bool:
        instances = (i for i in self._group()["Instances"] if i["InstanceId"] == _instance_id(node))
        return any(instance["LifecycleState"].startswith("Terminat") for instance in instances)

    def cancel_removal(self, node: Json, key: str) -> None:
        """One call does the whole removal, so nothing is ever left half done."""

    def withdraw(self, size: int, nodes: list[Json], key: str) -> int:
        group = self._group()
        if problem := self._rollout(group):
            raise Refused(problem)
        desired, instances = int(group["DesiredCapacity"]), _staying(group)
        # Below the number of instances, AWS would pick victims.
        if desired > (lowest := max(size, len(instances))):
            desired = self._set_size(group, lowest)
        # A node that has not been given its provider id could be any of them.
        if all(map(provider_id, nodes)):
            registered = set(map(_instance_id, nodes))
            for instance in instances:
                if (
                    desired > size
                    and instance["InstanceId"] not in registered
                    and not _objection(group, instance, size)
                ):
                    self._terminate(instance)
                    group["Instances"].remove(instance)
                    group["DesiredCapacity"] = desired = desired - 1
        return desired


def _objection(group: Json, instance: Json, least: int) -> str | None:
    if group["DesiredCapacity"] <= least:
        return f"the group is at its minimum of {least}"
    if instance.get("ProtectedFromScaleIn"):
        return "it is protected from scale-in"
    sizes = Counter(i["AvailabilityZone"] for i in _staying(group))
    rebalances = all(process["ProcessName"] != "AZRebalance" for process in group.get("SuspendedProcesses", ()))
    if rebalances and sizes[instance["AvailabilityZone"]] < max(sizes.values()):
        return (
            "its zone would fall behind, and AWS would rebalance by killing busy "
            "nodes (suspend AZRebalance to allow this)"
        )
    return None
