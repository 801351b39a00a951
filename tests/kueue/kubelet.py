"""Plays the kubelets for jobs. A pod's annotations say how long it runs, and how long it takes to stop."""

import time
from contextlib import suppress

from pipeline.sim.cloud import delete_pod, pod_path, timestamp
from pipeline.watch.api import ApiError


class Kubelet:
    def __init__(self, api):
        self._api, self._since = api, {}
        self.started, self.stopped = {}, {}  # by namespace and job: when its latest pod did

    def step(self):
        for pod in self._api.items("/api/v1/pods", fieldSelector="status.phase!=Succeeded,status.phase!=Failed"):
            with suppress(ApiError):
                self._tend(pod)

    def _has_lasted(self, pod, what, default):
        since = self._since.setdefault((pod["metadata"]["uid"], what), time.monotonic())
        return time.monotonic() - since >= float(pod["metadata"].get("annotations", {}).get(what, default))

    def _set_phase(self, pod, phase):
        others = [own for own in pod["status"].get("conditions", ()) if own["type"] != "Ready"]
        ready = {"type": "Ready", "status": str(phase == "Running"), "lastTransitionTime": timestamp()}
        self._api.call("PATCH", f"{pod_path(pod)}/status", {"status": {"phase": phase, "conditions": [*others, ready]}})

    def _tend(self, pod):
        metadata = pod["metadata"]
        job = metadata["namespace"], metadata.get("labels", {}).get("job-name")
        if "deletionTimestamp" in metadata:
            if self._has_lasted(pod, "stop-seconds", 0):
                self._set_phase(pod, "Failed")
                self.stopped[job] = time.monotonic()
                delete_pod(self._api, pod)
        elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
            self._set_phase(pod, "Running")
            self.started[job] = time.monotonic()
        elif pod["status"]["phase"] == "Running" and self._has_lasted(pod, "run-seconds", "inf"):
            self._set_phase(pod, "Succeeded")
