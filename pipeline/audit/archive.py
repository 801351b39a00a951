"""Copies sealed audit files to an S3 object store, and fetches them again."""

import logging
import re
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pipeline.audit import store
from pipeline.model.base import Fault, InputError
from pipeline.model.times import SECOND
from pipeline.telemetry import UNARCHIVED, Trouble

log = logging.getLogger(__name__)

SCHEME = "s3:"
_LOOK_EVERY_SECONDS = 10


def _seal_of(path: Path) -> str | None:
    """The hash of its last entry, if it is sealed."""
    with store.reading(path) as database:
        last = database.execute("SELECT kind, hash FROM entries ORDER BY n DESC").fetchone()
    return last[1].hex() if last and last[0] == "seal" else None


class Archive:
    def __init__(self, url: str) -> None:
        """Credentials, the region and the endpoint come from AWS's usual variables and files."""
        if not (match := re.fullmatch(r"s3://?([a-z0-9][a-z0-9.-]+)(?:/(.*?))?/*", url)):
            raise InputError(f"{url!r} is not an archive; write it like s3://bucket/prefix")
        self._bucket, self._prefix = match[1], f"{match[2]}/" if match[2] else ""
        self.url = f"s3://{self._bucket}/{self._prefix}"
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise InputError("an archive needs boto3: install fleetscale with its aws extra") from None
        with self._errors():
            self._client: Any = boto3.client("s3", config=Config(connect_timeout=5, retries={"max_attempts": 2}))
        self._archived: set[str] = set()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError, OSError, sqlite3.Error, ValueError) as error:
            raise Fault(f"{self.url}: {str(error)[:300]}") from None

    def has(self, path: Path) -> bool:
        return path.name in self._archived

    def _objects(self) -> dict[str, Any]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=f"{self._prefix}audit-"
        )
        found = {own["Key"].removeprefix(self._prefix): own for page in pages for own in page.get("Contents", ())}
        return {name: own for name, own in found.items() if "/" not in name and store.file_number(Path(name))}

    def _upload(self, path: Path, seal: str) -> None:
        place = {"Bucket": self._bucket, "Key": self._prefix + path.name}
        # A copy, since a reader can keep a sealed file's last entries in a log beside it.
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix="upload-") as copy, store.reading(path) as database:
            with closing(sqlite3.connect(copy.name)) as target:
                database.backup(target)
                target.execute("PRAGMA journal_mode = DELETE")
            self._client.put_object(**place, Body=copy.file, Metadata={"seal": seal}, IfNoneMatch="*")
        log.info("archived %s to %s", path.name, self.url)

    def copy_sealed(self, directory: Path) -> None:
        """Never replaces an object."""
        sealed = {path: seal for path in store.list_files(directory) if not self.has(path) and (seal := _seal_of(path))}
        UNARCHIVED.set(len(sealed))
        with self._errors():
            stored = self._objects() if sealed else {}
            for path, seal in sealed.items():
                if path.name not in stored:
                    self._upload(path, seal)
                elif (
                    self._client.head_object(Bucket=self._bucket, Key=stored[path.name]["Key"])["Metadata"].get("seal")
                    != seal
                ):
                    raise Fault(f"{self.url}{path.name} is another directory's file; give each its own prefix")
                self._archived.add(path.name)
                UNARCHIVED.dec()

    def keep_up_with(self, directory: Path, stop: threading.Event) -> None:
        trouble = Trouble(log, "archiving")
        for leftover in directory.glob("upload-*"):
            leftover.unlink(missing_ok=True)
        while not stop.is_set():
            try:
                self.copy_sealed(directory)
                trouble.clear()
            except Fault as error:
                trouble.report(error)
            stop.wait(_LOOK_EVERY_SECONDS)

    def fetch(self, directory: Path, since: int) -> None:
        """A file that was archived before `since` holds nothing of that time."""
        with self._errors():
            stored = self._objects()
            names = sorted(stored, key=lambda name: store.file_number(Path(name)))
            while names[1:] and stored[names[0]]["LastModified"].timestamp() * SECOND < since:
                names.pop(0)
            for name in names:
                self._client.download_file(self._bucket, stored[name]["Key"], str(directory / name))
        if not stored:
            raise InputError(f"{self.url}: holds no audit files; give the address that --archive was given")


@contextmanager
def fetched(place: Path, since: int = 0) -> Iterator[Path]:
    """A local directory or file as it is, or a temporary copy of an archive."""
    if place.parts[:1] != (SCHEME,):
        yield place
        return
    with tempfile.TemporaryDirectory() as folder:
        Archive(str(place)).fetch(Path(folder), since)
        yield Path(folder)
