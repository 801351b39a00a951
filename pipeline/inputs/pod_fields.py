"""Decodes a list of pods without the fields that nothing reads, which are most of a dump and most of its cost.

A field that the slimmer or `explain` comes to read must be added here; a test compares the two ways of reading.
"""

from typing import Any, Literal, Required, TypedDict

import msgspec


class _Metadata(TypedDict, total=False):
    name: Any
    namespace: Any
    uid: Any
    labels: Any
    annotations: Any
    ownerReferences: Any
    creationTimestamp: Any
    deletionTimestamp: Any


class _Container(TypedDict, total=False):
    name: Any
    resources: Any
    ports: Any
    restartPolicy: Any


class _Volume(TypedDict, total=False):
    name: Any
    persistentVolumeClaim: Any
    ephemeral: Any
    hostPath: Any
    emptyDir: Any


class _Spec(TypedDict, total=False):
    containers: list[_Container]
    initContainers: list[_Container]
    volumes: list[_Volume]
    nodeName: Any
    nodeSelector: Any
    affinity: Any
    tolerations: Any
    topologySpreadConstraints: Any
    priority: Any
    preemptionPolicy: Any
    hostNetwork: Any
    overhead: Any
    resources: Any
    resourceClaims: Any
    schedulerName: Any
    schedulingGates: Any
    schedulingGroup: Any
    workloadRef: Any


class _ContainerStatus(TypedDict, total=False):
    name: Any
    state: Any
    resources: Any
    allocatedResources: Any


class _Status(TypedDict, total=False):
    phase: Any
    conditions: Any
    containerStatuses: list[_ContainerStatus]
    initContainerStatuses: list[_ContainerStatus]
    nominatedNodeName: Any
    resize: Any
    resourceClaimStatuses: Any


class _Pod(TypedDict, total=False):
    kind: Required[Literal["Pod"]]
    apiVersion: Any
    metadata: _Metadata
    spec: _Spec
    status: _Status


_decode = msgspec.json.Decoder(list[_Pod]).decode


def decode_pods(text: str) -> list[Any] | None:
    """None unless the text is a list of well-formed pods."""
    try:
        return _decode(text)
    except msgspec.DecodeError, RecursionError:
        return None
