"""How large an audit directory and its files may grow, and what may be deleted."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.audit import store
from pipeline.audit.chain import Chain
from pipeline.model.times import DAY, HOUR
from pipeline.telemetry import AUDIT_USED, Trouble, now_ms

log = logging.getLogger(__name__)

_ROLL_AFTER = 6 * HOUR
_ROLL_QUIET_AFTER = 7 * DAY
_LARGE_CHECKPOINTS = 16 * 2**20
_WARN_AT = 0.8
_RESUME_AT = 0.95  # lower than where input stops, so that the two do not alternate
_MOST_RESERVED = 256 * 2**20  # of the disk, for decisions
_ADVICE = "archive the oldest files, raise --max-size, or pass --delete-oldest or --delete-after"


@dataclass(frozen=True)
class Limits:
    file_bytes: int = 64 * 2**20  # not counting the checkpoints that a file opens with
    total_bytes: int = 20 * 2**30
    delete_oldest: bool = False
    delete_after: int | None = None
    may_delete: Callable[[Path], bool] = lambda path: True  # not while a file waits to be archived

    def is_roll_due(self, chain: Chain) -> bool:
        """A quiet file stays open for longer, since its successor's checkpoints would outweigh it."""
        is_quiet = chain.other_bytes < chain.checkpoint_bytes
        longest = _ROLL_QUIET_AFTER if is_quiet else _ROLL_AFTER
        if self.delete_after is not None:
            longest = min(longest, self.delete_after // 4)
        # A large fleet's files grow further, or they would hold little but checkpoints.
        needed = (
            min(4 * chain.checkpoint_bytes, self.total_bytes // 8) if chain.checkpoint_bytes > _LARGE_CHECKPOINTS else 0
        )
        most = max(self.file_bytes, needed)
        return chain.other_bytes > most or now_ms() - chain.opened_at > longest


class Space:
    def __init__(self, directory: Path, limits: Limits) -> None:
        self._directory, self._limits = directory, limits
        self._trouble, self._unreadable = Trouble(log, str(directory)), Trouble(log, str(directory))
        self.shortage: str | None = None  # why there is room only for decisions

    def _bytes_used(self) -> int:
        used = 0
        for path in self._directory.glob("audit-*"):
            with suppress(FileNotFoundError):  # Someone is archiving it.
                used += path.stat().st_size
        return used

    def _share_used(self) -> tuple[float, str]:
        """Of the tighter limit, with its name."""
        used, disk = self._bytes_used(), shutil.disk_usage(self._directory)
        room_on_disk = used + disk.free - min(_MOST_RESERVED, disk.total // 20)
        if room_on_disk < self._limits.total_bytes:
            return used / max(1, room_on_disk), "the room on its disk"
        return used / self._limits.total_bytes, "--max-size"

    def _delete_what_may_go(self, chain: Chain) -> None:
        for path in store.list_files(self._directory)[:-1] if self._limits.delete_after is not None else ():
            try:
                if now_ms() - store.last_written(path) < (
                    self._limits.delete_after or 0
                ) or not self._limits.may_delete(path):
                    break
            except store.Damaged as error:
                self._unreadable.report(f"{error}; its age is unknown, so it is kept")
                continue
            chain.delete(path, "--delete-after")
        for path in store.list_files(self._directory)[:-2] if self._limits.delete_oldest else ():
            if self._bytes_used() <= self._limits.total_bytes or not self._limits.may_delete(path):
                break
            chain.delete(path, "--delete-oldest")

    def tidy(self, chain: Chain) -> None:
        self._delete_what_may_go(chain)
        share, limit = self._share_used()
        can_delete = self._limits.delete_oldest and all(
            map(self._limits.may_delete, store.list_files(self._directory)[:-2][:1])
        )
        is_kept_by_deleting = can_delete and limit == "--max-size"
        AUDIT_USED.set(0 if is_kept_by_deleting else share)
        is_full = not is_kept_by_deleting and share > (_RESUME_AT if self.shortage else 1)
        self.shortage = f"the directory has reached {limit}" if is_full else None
        if is_full:
            self._trouble.report(f"has reached {limit}, so input and diagnoses are not stored; {_ADVICE}")
        elif share > _WARN_AT and not is_kept_by_deleting:
            self._trouble.report(f"is over {_WARN_AT:.0%} of {limit}, where input stops being stored; {_ADVICE}")
        else:
            self._trouble.clear()
