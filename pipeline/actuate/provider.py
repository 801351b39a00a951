"""The interface behind which every kind of node pool stands."""

from typing import NamedTuple, Protocol

from pipeline.model.base import Fault, Json


class Refused(Fault):
    """The provider was certainly not changed. Any other fault may or may not have changed it."""


class PoolState(NamedTuple):
    size: int
    least: int = 0  # the provider's own bounds
    most: int | None = None
    no_removals: str | None = None  # why named nodes cannot be removed now
    failure: str | None = None  # why the nodes last asked for will not come
    lost: int | None = None  # how many of them, if the provider can tell


class Provider(Protocol):
    def state(self, since: int) -> PoolState:
        """`since`: failures from before this time are old news."""

    def grow(self, size: int, key: str) -> int:
        """Raises the size to at least this, never lowers it, and returns it."""

    def remove(self, node: Json, key: str, least: int) -> int:
        """Removes this node and lowers the size by one, once however often `key` is repeated. Returns the size."""

    def took_effect(self, node: Json, key: str) -> bool:
        """Whether this removal is known to have lowered the size."""

    def cancel_removal(self, node: Json, key: str) -> None:
        """Undoes what a removal that has not deleted the node left behind."""

    def withdraw(self, size: int, nodes: list[Json], key: str) -> int:
        """Lowers the size towards this by dropping only machines that are none of `nodes`. Returns the size."""


def provider_id(node: Json) -> str:
    return str((node.get("spec") or {}).get("providerID") or "")
