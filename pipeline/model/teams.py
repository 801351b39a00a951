"""Which team a pod counts towards."""

from collections.abc import Mapping

from pipeline.model.tables import Tables


def team_of(namespace: str, pod_labels: dict[str, str], keys: list[str], tables: Tables) -> dict[str, str]:
    """The values of these labels: the pod's own, or else its namespace's."""
    inherited = tables.objects["Namespace"].get(namespace, {}).get("labels", {}) if keys else {}
    return {key: value for key in keys if (value := pod_labels.get(key) or inherited.get(key))}


def team_name(namespace: str, labels: Mapping[str, str]) -> str:
    """Without team labels, a namespace is a team."""
    return ", ".join(value for _, value in sorted(labels.items())) or namespace
