"""A cluster's signing secrets, from a file that may be changed while the role runs."""

import logging
from pathlib import Path

from pipeline.model import signing, wire
from pipeline.model.base import InputError
from pipeline.telemetry import Trouble

log = logging.getLogger(__name__)


def read_secrets(file: str) -> tuple[str, ...]:
    """One on each line. An error never quotes a line."""
    try:
        lines = Path(file).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read the signing key from {file}: {getattr(error, 'strerror', 'it is not UTF-8')}"
        ) from None
    secrets = {line.strip(): number for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    for secret, number in secrets.items():
        if len(secret) < signing.SHORTEST_SECRET or not all("!" <= character <= "~" for character in secret):
            raise InputError(
                f"{file}:{number}: a signing key is at least {signing.SHORTEST_SECRET} ASCII characters without "
                "spaces; make one with openssl rand -hex 32"
            )
    if not 0 < len(secrets) <= signing.MOST_KEYS:
        raise InputError(f"{file}: holds {len(secrets)} signing keys; give 1 to {signing.MOST_KEYS}, one on each line")
    return tuple(secrets)


class Keys:
    def __init__(self, file: str | None) -> None:
        self._file = file
        self._secrets = self._seen = read_secrets(file) if file else ()
        self._trouble = Trouble(log, "the old signing keys stay")

    def reload(self) -> None:
        """A change counts once it has stood for a second: half of a key would be pinned like any other."""
        try:
            found = read_secrets(self._file) if self._file else ()
        except InputError as error:
            self._trouble.report(error)
            return
        self._trouble.clear()
        if found == self._seen != self._secrets:
            self._secrets = found
            log.info("loaded the changed signing keys")
        self._seen = found

    def signed(self, cluster: str, record: bytes) -> bytes:
        return wire.signed(record, self._secrets, cluster)

    def seal(self, cluster: str, content: bytes) -> bytes:
        return signing.make_seal(content, self._secrets, cluster)

    def is_ours(self, cluster: str, content: bytes, seal: bytes) -> bool:
        """Without a key, anything may be."""
        return not self._secrets or not {*self.public(cluster)}.isdisjoint(signing.signers(content, seal))

    def public(self, cluster: str) -> list[str]:
        return signing.public_keys(self._secrets, cluster)
