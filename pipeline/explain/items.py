"""One line of an explanation."""

from dataclasses import dataclass, field


@dataclass
class Item:
    subject: str  # as in deployment/shop/web
    verdict: str
    code: str
    cause: str
    help: str
    count: int = 0  # pods
    since: int = 0
    pool: str | None = None
    pods: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    also_known_as: list[str] = field(default_factory=list)

    def is_about(self, kind: str | None, name: str | None, namespace: str | None) -> bool:
        subjects = (self.subject, *self.also_known_as, *(f"pod/{pod}" for pod in self.pods))
        return any(
            kind in (None, own_kind) and namespace in (None, own_namespace) and name in (None, own_name)
            for own_kind, own_namespace, own_name in (subject.split("/", 2) for subject in subjects)
        )
