"""An AWS Auto Scaling group, named directly or by its EKS node group."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from pipeline.actuate.provider import Flaw, ListNodes, PoolState, Refused, membership_flaws, provider_id
from pipeline.model.base import Fault, InputError, Json
from pipeline.model.config import AsgActuator
from pipeline.watch import fence

_REFRESHING = ("Pending", "InProgress", "Cancelling", "RollbackInProgress", "Baking")
_BUSY = ("ScalingActivityInProgress", "ResourceContention", "Throttling", "ThrottlingException")
_ROLE_SECONDS = 3600
# AWS does not say how old an instance is, and a replacement must get its time to boot.
REPLACE_AFTER_SECONDS = 10 * 60
_MOST_ACTIVITIES = 100  # AWS's largest page
_WRITES = ["autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup"]


def _staying(group: Json) -> list[Json]:
    return [i for i in group["Instances"] if i["LifecycleState"].partition(":")[0] in ("Pending", "InService")]


def _instance_id(node: Json) -> str:
    return provider_id(node).rpartition("/")[2]


def _may_be_any_instance(node: Json) -> bool:
    return not provider_id(node) and (node["metadata"].get("labels") or {}).get("type") != "virtual-kubelet"


def _launch_failure(activities: list[Json], since: int) -> str | None:
    """Only the last launch counts: after a failure the group tries other zones and instance types.

    AWS lists activities in progress first, whatever their age, and ends a failed launch as Failed or Cancelled.
    """
    launches = [a for a in activities if a.get("Description", "Launching").startswith("Launching")]
    last = max(launches, key=lambda activity: activity["StartTime"], default=None)
    if last and last["StatusCode"] in ("Failed", "Cancelled") and last["StartTime"].timestamp() * 1000 >= since:
        return str(last.get("StatusMessage") or "a launch failed")
    return None


class AsgProvider:
    def __init__(self, config: AsgActuator) -> None:
        try:
            import boto3
        except ImportError:
            raise InputError("the aws-asg actuator needs boto3: install fleetscale with its aws extra") from None
        self._boto3, self._config = boto3, config
        self._clients: dict[str, Any] = {}
        self._renew_at = 0.0
        self._first_seen: dict[str, float] = {}  # instances that have not joined, and cannot be withdrawn

    def _endpoint(self, service: str) -> str | None:
        """`endpoint_url` is Auto Scaling's. Only an emulator on this machine is taken to serve the others too."""
        url = self._config.endpoint_url
        is_emulator = urlsplit(url or "").hostname in ("localhost", "127.0.0.1", "::1")
        has_its_own = os.environ.get(f"AWS_ENDPOINT_URL_{service.upper()}") or os.environ.get("AWS_ENDPOINT_URL")
        return url if service == "autoscaling" or (is_emulator and not has_its_own) else None

    def _connect(self, session: Any, service: str) -> Any:
        from botocore.config import Config

        # A retry after a lost answer could lower the size twice, so `_call` retries only plain refusals.
        limits = Config(connect_timeout=5, read_timeout=20, retries={"total_max_attempts": 1})
        return session.client(service, endpoint_url=self._endpoint(service), config=limits)

    def _client(self, service: str) -> Any:
        if time.monotonic() > self._renew_at:
            config = self._config
            session = self._boto3.Session(region_name=config.region)
            if config.role_arn:
                keys = self._connect(session, "sts").assume_role(
                    RoleArn=config.role_arn, RoleSessionName="fleetscale", DurationSeconds=_ROLE_SECONDS
                )["Credentials"]
                session = self._boto3.Session(
                    keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"], config.region
                )
            self._session, self._clients = session, {}
            self._renew_at = time.monotonic() + _ROLE_SECONDS / 2
        if service not in self._clients:
            self._clients[service] = self._connect(self._session, service)
        return self._clients[service]

    def _call(self, operation: str, service: str = "autoscaling", **arguments: object) -> Json:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        pauses = [4.0, 2.0, 0.5]
        while True:
            fence.check()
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
            name = group["AutoScalingGroupName"]
            found = self._call("describe_scaling_activities", AutoScalingGroupName=name, MaxRecords=_MOST_ACTIVITIES)
            failure = _launch_failure(found["Activities"], since)
        try:
            no_removals = self._rollout(group)
        except Fault as error:
            no_removals = f"cannot tell whether it is rolling out: {error}"
        lost = group["DesiredCapacity"] - len(_staying(group))
        return PoolState(group["DesiredCapacity"], group["MinSize"], group["MaxSize"], no_removals, failure, lost)

    def flaws(self, pool: str, nodes: dict[str, Json], pool_of: Callable[[Json], str | None]) -> Iterator[Flaw]:
        group = self._group()
        name, ids = group["AutoScalingGroupName"], {instance["InstanceId"] for instance in group["Instances"]}
        members = {node_name for node_name, node in nodes.items() if _instance_id(node) in ids}
        yield from membership_flaws(name, pool, members, nodes, pool_of, all(map(provider_id, nodes.values())))
        fix = f"allow {' and '.join(_WRITES)} on autoScalingGroupName/{name}"
        try:
            denied = self._denied_writes(group)
        except Fault as error:
            text = f"cannot tell whether it may resize {name}: {error}"
            yield Flaw(text, f"allow iam:SimulatePrincipalPolicy for this check, or make sure to {fix}", False)
        else:
            if denied:
                yield Flaw(f"it may not call {' or '.join(denied)} on {name}", fix)

    def _denied_writes(self, group: Json) -> list[str]:
        """Auto Scaling has no dry run, so IAM is asked what it would answer."""
        caller = self._config.role_arn or self._call("get_caller_identity", "sts")["Arn"]
        tags = [
            {
                "ContextKeyName": f"{scope}:ResourceTag/{tag['Key']}",
                "ContextKeyValues": [tag["Value"]],
                "ContextKeyType": "string",
            }
            for tag in group.get("Tags", ())
            for scope in ("aws", "autoscaling")
        ]
        results = self._call(
            "simulate_principal_policy",
            "iam",
            PolicySourceArn=re.sub(r":sts::(\d+):assumed-role/([^/]+)/.*", r":iam::\1:role/\2", caller),
            ActionNames=_WRITES,
            ResourceArns=[group["AutoScalingGroupARN"]],
            ContextEntries=tags,
        )["EvaluationResults"]
        denied = [result for result in results if result["EvalDecision"] != "allowed"]
        # A condition on a key that we cannot supply, such as the source VPC, would be denied here only.
        if unknown := sorted({key for result in denied for key in result.get("MissingContextValues", ())}):
            raise Fault(f"its policy depends on {', '.join(unknown)}")
        return [result["EvalActionName"] for result in denied]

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

    def _terminate(self, instance: Json, lower_size: bool = True) -> None:
        self._call(
            "terminate_instance_in_auto_scaling_group",
            InstanceId=instance["InstanceId"],
            ShouldDecrementDesiredCapacity=lower_size,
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

    def withdraw(self, size: int, list_nodes: ListNodes, key: str) -> int:
        group = self._group()
        if problem := self._rollout(group):
            raise Refused(problem)
        before = group["DesiredCapacity"]
        # Below the number of instances, AWS would pick victims.
        if before > (lowest := max(size, len(_staying(group)))):
            group["DesiredCapacity"] = self._set_size(group, lowest)
        problem = self._drop_unregistered(group, size, list_nodes) if group["DesiredCapacity"] > size else None
        if problem and group["DesiredCapacity"] == before:
            raise Refused(problem)
        return int(group["DesiredCapacity"])

    def _drop_unregistered(self, group: Json, size: int, list_nodes: ListNodes) -> str | None:
        """Returns why some are left."""
        while group["DesiredCapacity"] > size:
            nodes = list_nodes()
            if nameless := next((node for node in nodes if _may_be_any_instance(node)), None):
                return f"node {nameless['metadata']['name']} has no provider id yet, so it may be any instance"
            registered = set(map(_instance_id, nodes))
            left = [instance for instance in _staying(group) if instance["InstanceId"] not in registered]
            instance = next((instance for instance in left if not _objection(group, instance, size)), None)
            if instance is None:
                return self._replace_one(group, left, size)
            self._terminate(instance)
            group["Instances"].remove(instance)
            group["DesiredCapacity"] -= 1
        return None

    def _replace_one(self, group: Json, unregistered: list[Json], size: int) -> str | None:
        """The size cannot drop without harm, so the group at least gets another try at a machine that joins."""
        for instance in unregistered:
            problem = f"{instance['InstanceId']} never joined, and {_objection(group, instance, size)}"
            if instance.get("ProtectedFromScaleIn") or instance["LifecycleState"] != "InService":
                return problem
            if (
                self._first_seen.setdefault(instance["InstanceId"], time.monotonic()) + REPLACE_AFTER_SECONDS
                > time.monotonic()
            ):
                return problem
            self._terminate(instance, lower_size=False)
            del self._first_seen[instance["InstanceId"]]
            return f"{problem}; it was replaced instead"
        return None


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
