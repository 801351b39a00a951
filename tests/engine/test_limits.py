"""The worst input within and beyond the limits, under a cap on memory and processor time."""

import resource
import subprocess
import sys

import orjson
import pytest
import zstandard

from pipeline.model import wire

FOLD = """
import sys
from pipeline.engine.shard import Shard
print(Shard().fold("lab", sys.stdin.buffer.read()).out.events[0]["code"])
"""
ROOM = wire.MAX_DECODED_BYTES - 1000


def changes(text):
    return orjson.dumps(wire.record("changes", "lab", "e", 1, 1, changes=orjson.Fragment(text)))


def gigabytes_of_zeros():
    compressor = zstandard.ZstdCompressor(1).compressobj()
    return b"".join([*(compressor.compress(bytes(2**24)) for _ in range(128)), compressor.flush()])


RECORDS = {
    "2 GiB that states no size": gigabytes_of_zeros,
    "a million empty lists": lambda: zstandard.compress(changes(b"[" + b"[]," * (ROOM // 3) + b"[]]")),
    "two million wrong values": lambda: zstandard.compress(
        changes(b'[{"kind":"Pod","key":"p","gates":[' + b"1," * (ROOM // 2) + b"1]}]")
    ),
    "two million levels": lambda: zstandard.compress(changes(b"[" * (ROOM // 2) + b"]" * (ROOM // 2))),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


@pytest.mark.parametrize("make", RECORDS.values(), ids=list(RECORDS))
def test_it_is_rejected_within_a_gibibyte(make):
    done = subprocess.run(
        [sys.executable, "-c", FOLD],
        input=make(),
        capture_output=True,
        preexec_fn=cap,
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    assert done.stdout == b"bad_record\n", done.stderr
