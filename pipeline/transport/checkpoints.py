"""How a checkpoint is cut into records of the `checkpoints` topic, and found again."""

import re
from collections.abc import Mapping
from hashlib import blake2b

from pipeline.engine import checkpoint
from pipeline.engine.shard import Shard
from pipeline.transport.access import Access
from pipeline.transport.clients import read_compacted

CHUNK_BYTES = 500_000
_KEY = re.compile(rb"\d{1,6}/\d{1,18}/\w{8}/\d{1,5}/\d{1,5}")


def chunks(partition: int, offset: int, data: bytes) -> dict[bytes, bytes]:
    """The key holds the offset and a digest, so a stalled former owner cannot spoil a newer checkpoint."""
    starts = range(0, len(data), CHUNK_BYTES)
    generation = f"{partition}/{offset}/{blake2b(data, digest_size=4).hexdigest()}/{len(starts)}"
    return {f"{generation}/{index}".encode(): data[start : start + CHUNK_BYTES] for index, start in enumerate(starts)}


def belongs_to(partition: int, key: bytes) -> bool:
    return key.startswith(b"%d/" % partition)


def newest_complete(partition: int, stored: Mapping[bytes, bytes]) -> tuple[int, bytes] | None:
    """The offset and bytes of the newest checkpoint of which every chunk is there."""
    generations = {key.rpartition(b"/")[0] for key in stored if _KEY.fullmatch(key) and belongs_to(partition, key)}
    for offset, generation in sorted(((int(g.split(b"/")[1]), g) for g in generations), reverse=True):
        keys = [b"%s/%d" % (generation, index) for index in range(int(generation.rpartition(b"/")[2]))]
        if all(stored.get(key) for key in keys):
            return offset, b"".join(stored[key] for key in keys)
    return None


def read_topic(access: Access, partition: int) -> dict[bytes, bytes]:
    return read_compacted(access, "checkpoints", [partition])


def empty() -> tuple[int, bytes]:
    return 0, checkpoint.dump(Shard())


def newest(access: Access, partition: int) -> tuple[int, bytes]:
    """Until the agents have saved one, that of an empty log."""
    return newest_complete(partition, read_topic(access, partition)) or empty()
