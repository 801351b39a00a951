"""What runs in each cluster, kept as it came: parsing a thousand clusters' lists would take ten times the memory."""

import orjson

from pipeline.model import wire
from pipeline.model.summary import Contents


def name_stems(name: str) -> list[str]:
    """A pod is named after its owner, with up to two parts more."""
    return list(dict.fromkeys(name.rsplit("-", parts)[0] for parts in range(3)))


class Catalogue:
    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}

    def see(self, cluster: str, packed: bytes | None) -> None:
        if packed:
            self._contents[cluster] = wire.unpack(packed)
        else:
            self._contents.pop(cluster, None)

    def of(self, cluster: str) -> Contents | None:
        found: Contents | None = orjson.loads(plain) if (plain := self._contents.get(cluster)) else None
        return found

    def may_hold(self, cluster: str, words: list[str]) -> bool:
        """Whether each lower-case word is somewhere in its lists. It is quick, and errs towards yes."""
        plain = self._contents.get(cluster, b"").lower()
        return all(not word.isascii() or orjson.dumps(word)[1:-1] in plain for word in words)

    def clusters_with(self, name: str) -> set[str]:
        ends = [b"%s%s" % (start, orjson.dumps(stem)[1:]) for stem in name_stems(name) for start in (b"/", b'"')]
        return {cluster for cluster, plain in self._contents.copy().items() if any(end in plain for end in ends)}
