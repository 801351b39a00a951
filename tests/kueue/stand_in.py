"""Stands in for Kueue 0.19 in CI, for Jobs and GPU quota. The same scenarios run against it and the real one.

It keeps the habits that matter to fleetscale. A Retry with a delay holds the quota for that long, unless someone evicts
the Workload. A preemptor gets quota while its victims' pods are still ending. A topology-aware flavor gives no quota
until nodes have room, unless its queue makes ProvisioningRequests.
"""

from collections import Counter
from contextlib import suppress
from copy import deepcopy

from pipeline.actuate.status import now, set_status, with_condition
from pipeline.model.names import ATOMIC_SCALE_UP, KUEUE_POD_SET, KUEUE_WORKLOAD, REQUEST_VERSIONS, ZONE
from pipeline.model.slim_objects import condition_of
from pipeline.model.times import SECOND, format_time, parse_time
from pipeline.sim.manifests import KUEUE, owned_by
from pipeline.telemetry import now_ms
from pipeline.watch.api import ApiError
from tests.builders import GPU
from tests.kueue.team import holds

REQUEST_CHECK = "request"


def _name(obj):
    return obj["metadata"]["name"]


def _path(obj):
    return f"/apis/{obj['apiVersion']}/namespaces/{obj['metadata']['namespace']}/{obj['kind'].lower()}s/{_name(obj)}"


def _gpus(spec):
    return int(spec["containers"][0]["resources"].get("limits", {}).get(GPU, 0))


def _usage(workload):
    admission = workload["status"].get("admission") if not holds(workload, "Finished") else None
    return int(admission["podSetAssignments"][0]["resourceUsage"][GPU]) if admission else 0


def _set(workload, kind, is_true, reason, message=""):
    status = workload["status"]
    status["conditions"] = with_condition(status.get("conditions"), kind, is_true, reason, message)


def _evict(workload, reason, message):
    _set(workload, "Evicted", True, reason, message)
    for check in workload["status"]["admissionChecks"]:
        check["state"] = "Pending"


class StandIn:
    def __init__(self, cluster):
        self._cluster, self._api = cluster, cluster.api
        cluster.define_kueue()
        cluster.define(KUEUE, "LocalQueue")
        for kind in ("ClusterQueue", "ProvisioningRequestConfig"):
            cluster.define(KUEUE, kind, namespaced=False)
        cluster.define(REQUEST_VERSIONS[0], "ProvisioningRequest", status={})

    def _by_name(self, plural):
        return {_name(obj): obj["spec"] for obj in self._api.items(f"/apis/{KUEUE}/{plural}")}

    def step(self):
        jobs = {
            job["metadata"]["uid"]: job | {"apiVersion": "batch/v1", "kind": "Job"}
            for job in self._api.items("/apis/batch/v1/jobs")
        }
        self._queues, self._flavors = self._by_name("clusterqueues"), self._by_name("resourceflavors")
        self._requests = {
            own["metadata"]["ownerReferences"][0]["uid"]: own
            for own in self._api.items(f"/apis/{REQUEST_VERSIONS[0]}/provisioningrequests")
            if "ownerReferences" in own["metadata"]
        }
        self._workloads = [{"status": {}} | own for own in self._api.items(f"/apis/{KUEUE}/workloads")]
        self._workloads.sort(key=lambda own: (-own["spec"]["priority"], own["metadata"]["creationTimestamp"]))
        for workload in self._workloads:
            if job := jobs.pop(workload["metadata"]["ownerReferences"][0]["uid"], None):
                self._change(workload, self._reconcile, job)
            else:
                self._api.call("DELETE", _path(workload))
        for job in jobs.values():
            self._make_workload(job)

    def _change(self, workload, how, *arguments):
        before = deepcopy(workload["status"])
        with suppress(ApiError):
            how(workload, *arguments)
            if workload["status"] != before:
                set_status(self._api, _path(workload), workload, workload["status"])

    def _make_workload(self, job):
        metadata, template = job["metadata"], job["spec"]["template"]
        pod_set = {"name": "main", "count": job["spec"]["parallelism"], "template": template}
        if least := metadata.get("annotations", {}).get("kueue.x-k8s.io/job-min-parallelism"):
            pod_set["minCount"] = int(least)
        if domain := template["metadata"]["annotations"].get("kueue.x-k8s.io/podset-required-topology"):
            pod_set["topologyRequest"] = {"required": domain}
        spec = {
            "active": True,
            "queueName": metadata["labels"]["kueue.x-k8s.io/queue-name"],
            "priority": 1000 * ("kueue.x-k8s.io/priority-class" in metadata["labels"]),
            "podSets": [pod_set],
        }
        own = {"name": f"job-{_name(job)}", "namespace": metadata["namespace"], "ownerReferences": owned_by(job)}
        self._cluster.create({"apiVersion": KUEUE, "kind": "Workload", "metadata": own, "spec": spec})

    def _reconcile(self, workload, job):
        status = workload["status"]
        if "admissionChecks" not in status:
            rules = self._queues[workload["spec"]["queueName"]].get("admissionChecksStrategy", {})
            status["admissionChecks"] = [
                {"name": own["name"], "state": "Pending", "message": ""} for own in rules.get("admissionChecks", ())
            ]
        if condition_of(job, "Complete"):
            _set(workload, "Finished", True, "Succeeded")
        elif holds(workload, "Evicted") and holds(workload, "QuotaReserved"):
            self._stop(workload, job)
        elif self._is_backing_off(status):
            pass
        elif holds(workload, "QuotaReserved"):
            self._follow_checks(workload, job)
        elif workload["spec"]["active"] and all(check["state"] != "Retry" for check in status["admissionChecks"]):
            self._schedule(workload)

    @staticmethod
    def _is_backing_off(status):
        for check in status["admissionChecks"]:
            if check["state"] == "Retry" and check.get("requeueAfterSeconds"):
                until = parse_time(check["lastTransitionTime"]) + check["requeueAfterSeconds"] * SECOND
                status["requeueState"] = {"requeueAt": format_time(until)}
        until = status.get("requeueState", {}).get("requeueAt")
        return bool(until) and parse_time(until) > now_ms()

    def _stop(self, workload, job):
        if request := self._requests.get(workload["metadata"]["uid"]):
            self._api.call("DELETE", _path(request))
        if not job["spec"]["suspend"]:
            self._api.call("PATCH", _path(job), {"spec": {"suspend": True}})
        elif not job["status"].get("active"):
            _set(workload, "QuotaReserved", False, "Pending", condition_of(workload, "Evicted")["message"])
            _set(workload, "Admitted", False, "NoReservation")
            workload["status"]["admission"] = None

    def _follow_checks(self, workload, job):
        checks = workload["status"]["admissionChecks"]
        for check in checks:
            if check["name"] == REQUEST_CHECK and check["state"] == "Pending":
                self._follow_request(workload, check)
                return
        if rejected := next((check for check in checks if check["state"] == "Rejected"), None):
            cause = f'AdmissionCheck in Rejected state: "{rejected["name"]}" ({rejected["message"]})'
            workload["metadata"] = self._api.call("PATCH", _path(workload), {"spec": {"active": False}})["metadata"]
            _evict(workload, "DeactivatedDueToAdmissionCheck", f"The workload is deactivated due to {cause}")
        elif not workload["spec"]["active"]:
            _evict(workload, "Deactivated", "The workload is deactivated")
        elif any(check["state"] == "Retry" for check in checks):
            _evict(workload, "AdmissionCheck", "Evicted due to AdmissionCheck in Retry state")
        elif not holds(workload, "Admitted") and all(check["state"] == "Ready" for check in checks):
            _set(workload, "Admitted", True, "Admitted")
        elif holds(workload, "Admitted") and job["spec"]["suspend"]:
            self._start(workload, job)

    def _follow_request(self, workload, check):
        if (request := self._requests.get(workload["metadata"]["uid"])) is None:
            count = workload["status"]["admission"]["podSetAssignments"][0]["count"]
            spec = {
                "provisioningClassName": ATOMIC_SCALE_UP,
                "podSets": [{"podTemplateRef": {"name": "main"}, "count": count}],
            }
            own = {
                "name": _name(workload),
                "namespace": workload["metadata"]["namespace"],
                "ownerReferences": owned_by(workload),
            }
            self._cluster.create(
                {"apiVersion": REQUEST_VERSIONS[0], "kind": "ProvisioningRequest", "metadata": own, "spec": spec}
            )
        elif holds(request, "Failed"):
            message = f"Retrying after failure: {condition_of(request, 'Failed')['message']}"
            check |= {"state": "Retry", "message": message, "requeueAfterSeconds": 60, "lastTransitionTime": now()}
        elif provisioned := condition_of(request, "Provisioned"):
            check |= {
                "state": "Ready" if holds(request, "Provisioned") else "Pending",
                "message": provisioned["message"],
            }

    def _start(self, workload, job):
        assignment = workload["status"]["admission"]["podSetAssignments"][0]
        flavor, spec = self._flavors[assignment["flavors"][GPU]], {"parallelism": assignment["count"], "suspend": False}
        selector = flavor["nodeLabels"] | (self._domain_with_room(workload, flavor, assignment["count"]) or {})
        if "startTime" not in job["status"] and not job["spec"]["template"]["spec"].get("tolerations"):
            metadata = {"labels": {KUEUE_POD_SET: "main"}, "annotations": {KUEUE_WORKLOAD: _name(workload)}}
            spec["template"] = {
                "metadata": metadata,
                "spec": {"nodeSelector": selector, "tolerations": flavor["tolerations"]},
            }
        self._api.call("PATCH", _path(job), {"spec": spec})

    def _domain_with_room(self, workload, flavor, count):
        """As a node selector. None if there is none."""
        if "topologyName" not in flavor:
            return {}
        pod_set, used, room = workload["spec"]["podSets"][0], Counter(), Counter()
        for pod in self._api.items("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed"):
            used[pod["spec"].get("nodeName")] += _gpus(pod["spec"])
        own = str(pod_set["template"]["spec"].get("affinity", ""))
        for node in self._api.items("/api/v1/nodes"):
            labels = node["metadata"]["labels"]
            if (
                holds(node, "Ready")
                and flavor["nodeLabels"].items() <= labels.items()
                and (not own or repr(labels["pool"]) in own)
            ):
                room[labels[ZONE]] += (int(node["status"]["allocatable"][GPU]) - used[_name(node)]) // _gpus(
                    pod_set["template"]["spec"]
                )
        return next(({ZONE: zone} for zone, pods in room.items() if pods >= count), None)

    def _schedule(self, workload):
        name, pod_set = workload["spec"]["queueName"], workload["spec"]["podSets"][0]
        queue, each = self._queues[name], _gpus(pod_set["template"]["spec"])
        family = [
            own for own, spec in self._queues.items() if spec.get("cohortName", own) == queue.get("cohortName", name)
        ]
        rivals = [other for other in self._workloads if other["spec"]["queueName"] in family and _usage(other)]
        flavor = queue["resourceGroups"][0]["flavors"][0]["name"]
        free = sum(map(self._quota, family)) - sum(map(_usage, rivals))
        count = max(min(pod_set["count"], free // each), pod_set.get("minCount", pod_set["count"]))
        makes_requests = any(check["name"] == REQUEST_CHECK for check in workload["status"]["admissionChecks"])
        if count * each > free:
            self._preempt(workload, rivals)
            problem = f"insufficient unused quota for {GPU} in flavor {flavor}, {count * each - free} more needed"
        elif not makes_requests and self._domain_with_room(workload, self._flavors[flavor], count) is None:
            problem = f"no topology domains at level: {ZONE}"
        else:
            assignment = {
                "name": "main",
                "count": count,
                "flavors": {GPU: flavor},
                "resourceUsage": {GPU: str(count * each)},
            }
            workload["status"]["admission"] = {"clusterQueue": name, "podSetAssignments": [assignment]}
            _set(workload, "QuotaReserved", True, "QuotaReserved")
            _set(workload, "Evicted", False, "QuotaReserved")
            return
        _set(workload, "QuotaReserved", False, "Pending", f"couldn't assign flavors to pod set main: {problem}")

    def _quota(self, queue):
        return self._queues[queue]["resourceGroups"][0]["flavors"][0]["resources"][-1]["nominalQuota"]

    def _preempt(self, workload, rivals):
        for rival in rivals:
            queue = rival["spec"]["queueName"]
            if queue == workload["spec"]["queueName"]:
                must_yield = rival["spec"]["priority"] < workload["spec"]["priority"]
            else:
                must_yield = _usage(rival) > self._quota(queue)
            if must_yield and not holds(rival, "Evicted"):
                self._change(rival, _evict, "Preempted", "Preempted to accommodate a workload")
