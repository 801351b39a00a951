"""Explains what the log does not carry: containers that cannot start, and Jobs without pods."""

from pipeline.explain.items import Item
from pipeline.model.base import Json
from pipeline.model.requests import container_statuses
from pipeline.model.slim import key_of
from pipeline.model.slim_objects import condition_of
from pipeline.model.slim_shape import controller_of, time_of

_HELP = {
    "ErrImagePull": "no node helps: fix the image name or the pull secret",
    "ImagePullBackOff": "no node helps: fix the image name or the pull secret",
    "InvalidImageName": "no node helps: fix the image name",
    "CreateContainerConfigError": "no node helps: create the missing Secret or ConfigMap, or fix the reference",
    "CrashLoopBackOff": "no node helps: read the container's logs",
    "ContainerCreating": "if this lasts, kubectl describe pod shows volume and network errors",
}


class StartupTrouble:
    """Shown raw objects one by one, it keeps only those that it can explain."""

    def __init__(self) -> None:
        self._containers: dict[tuple[str, str], Item] = {}
        self._jobs: dict[str, Json] = {}
        self._refusals: dict[str, str] = {}

    def see(self, obj: Json) -> None:
        if obj["kind"] == "Pod":
            self._see_pod(obj)
        elif obj["kind"] == "Job":
            status = obj.get("status") or {}
            ended = any(condition_of(obj, kind).get("status") == "True" for kind in ("Complete", "Failed"))
            if not ended and (status.get("active") or 0) < max(
                1,
                min(
                    obj["spec"].get("parallelism") or 1,
                    (obj["spec"].get("completions") or 2**31) - (status.get("succeeded") or 0),
                ),
            ):
                self._jobs[key_of("Pod", obj["metadata"])] = obj
        elif obj["kind"] == "Event" and obj.get("reason") == "FailedCreate":
            self._refusals[(obj.get("involvedObject") or {}).get("uid", "")] = obj.get("message", "")

    def _see_pod(self, pod: Json) -> None:
        metadata = pod["metadata"]
        states = [
            (c.get("name"), (c.get("state") or {}).get("waiting")) for c in container_statuses(pod.get("status") or {})
        ]
        waiting = [(name, state) for name, state in states if state and state.get("reason") != "PodInitializing"]
        if not waiting or not pod["spec"].get("nodeName") or metadata.get("deletionTimestamp"):
            return
        (container, state), key, owner = waiting[0], key_of("Pod", metadata), controller_of(metadata)
        subject = f"{owner['kind'].lower()}/{key.partition('/')[0]}/{owner['name']}" if owner else f"pod/{key}"
        reason = str(state.get("reason"))
        cause = f"container {container} on {pod['spec']['nodeName']} is in {reason}" + (
            f": {state['message'][:300]}" if state.get("message") else ""
        )
        advice = _HELP.get(reason, "no node helps: see kubectl describe pod")
        item = self._containers.setdefault(
            (subject, reason),
            Item(subject, "not_starting", reason, cause, advice, since=time_of(metadata, "creationTimestamp")),
        )
        item.count += 1
        item.pods.append(key)

    def items(self, explained: set[str]) -> list[Item]:
        items = list(self._containers.values())
        for key, job in self._jobs.items():
            subject, since = f"job/{key}", time_of(job["metadata"], "creationTimestamp")
            if job["spec"].get("suspend"):
                if subject not in explained:
                    items.append(
                        Item(
                            subject,
                            "suspended",
                            "suspended",
                            "the Job is suspended",
                            "no node helps: resume it, or give it a Kueue queue",
                            since=since,
                        )
                    )
            elif refusal := self._refusals.get(job["metadata"].get("uid")):
                items.append(
                    Item(
                        subject,
                        "refused",
                        "pods_refused",
                        refusal[:500],
                        "no node helps: fix what the API server refuses",
                        since=since,
                    )
                )
        return items
