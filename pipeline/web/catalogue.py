"""What runs in each cluster, kept packed: a thousand clusters' parsed lists would take much memory."""

import orjson

from pipeline.model import wire
from pipeline.model.summary import Contents


def name_stems(name: str) -> list[str]:
    """A pod is named after its owner, with up to two parts more."""
    return list(dict.fromkeys(name.rsplit("-", parts)[0] for parts in range(3)))


class Catalogue:
    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}
        self._names: dict[str, str] = {}  # all of a cluster's, in lower case, each on a line

    def see(self, cluster: str, packed: bytes | None) -> None:
        if not packed:
            self._packed.pop(cluster, None)
            self._names.pop(cluster, None)
            return
        contents: Contents = orjson.loads(wire.unpack(packed))
        names = {name for row in contents["workloads"] for name in (row["subject"], row["team"])}
        names |= {name for row in contents["nodes"] for name in (f"/{row['node']}", row["pool"] or "")}
        self._packed[cluster], self._names[cluster] = packed, "".join(f"{name}\n" for name in names).lower()

    def of(self, cluster: str) -> Contents | None:
        found: Contents | None = orjson.loads(wire.unpack(packed)) if (packed := self._packed.get(cluster)) else None
        return found

    def may_hold(self, cluster: str, words: list[str]) -> bool:
        """Whether each lower-case word is in some name."""
        names = self._names.get(cluster, "")
        return all(word in names for word in words)

    def clusters_with(self, name: str) -> set[str]:
        ends = [f"/{stem}\n" for stem in name_stems(name.lower())]
        return {cluster for cluster, names in self._names.copy().items() if any(end in names for end in ends)}
