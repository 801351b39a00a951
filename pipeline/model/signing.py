"""Ed25519 signatures on records. docs/trust.md describes the format.

A signed record ends in a *seal*: a zstd skippable frame, which readers that know nothing of it pass over.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

MOST_KEYS = 4
SHORTEST_SECRET = 32  # characters

_SKIPPABLE_FRAME = 0x184D2A5F
_TAG = b"fss1"  # the seal's format and its version
_KEY_BYTES, _SIGNATURE_BYTES = 32, 64
_ENTRY_BYTES = _KEY_BYTES + _SIGNATURE_BYTES
_FRAME_HEADER_BYTES = 8
MOST_SEAL_BYTES = _FRAME_HEADER_BYTES + MOST_KEYS * _ENTRY_BYTES + 1 + len(_TAG)


@lru_cache(maxsize=4096)
def _key(secret: str, cluster: str) -> SigningKey:
    """Each cluster has its own, even where one process signs for several."""
    return SigningKey(sha256(f"fleetscale key\0{cluster}\0{secret}".encode()).digest())


def public_keys(secrets: Sequence[str], cluster: str) -> list[str]:
    return sorted(bytes(_key(secret, cluster).verify_key).hex() for secret in secrets)


def _message(keys: list[bytes], content: bytes) -> bytes:
    """The keys are signed too. Otherwise anyone could add theirs to a copy, and have it pinned."""
    return b"".join([bytes([len(keys)]), *keys, content])


def make_seal(content: bytes, secrets: Sequence[str], cluster: str) -> bytes:
    """With a signature for each secret; empty if there is none."""
    if not secrets:
        return b""
    keys = [_key(secret, cluster) for secret in secrets]
    message = _message([bytes(key.verify_key) for key in keys], content)
    body = b"".join(bytes(key.verify_key) + key.sign(message).signature for key in keys) + bytes([len(keys)]) + _TAG
    return struct.pack("<II", _SKIPPABLE_FRAME, len(body)) + body


def seal_on(data: bytes) -> bytes:
    """Empty if it has none."""
    if len(data) <= _ENTRY_BYTES or not data.endswith(_TAG):
        return b""
    count = data[-len(_TAG) - 1]
    length = count * _ENTRY_BYTES + 1 + len(_TAG)
    seal = data[-length - _FRAME_HEADER_BYTES :]
    return seal if count <= MOST_KEYS and seal.startswith(struct.pack("<II", _SKIPPABLE_FRAME, length)) else b""


def signers(content: bytes, seal: bytes) -> list[str]:
    """The public keys that signed it. None if any signature is wrong."""
    entries = [
        seal[at : at + _ENTRY_BYTES] for at in range(_FRAME_HEADER_BYTES, len(seal) - _ENTRY_BYTES, _ENTRY_BYTES)
    ]
    if not entries:
        return []
    keys = [entry[:_KEY_BYTES] for entry in entries]
    message = _message(keys, content)
    try:
        for entry in entries:
            VerifyKey(entry[:_KEY_BYTES]).verify(message, entry[_KEY_BYTES:])
    except CryptoError:
        return []
    return sorted({key.hex() for key in keys})
