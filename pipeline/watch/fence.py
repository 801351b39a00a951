"""Stops the threads of an actuator that has lost its lease, before their next write."""

from collections.abc import Callable
from contextvars import ContextVar


class Deposed(BaseException):
    """Not an `Exception`: the thread ends at once, as in a crash, and its successor takes up what it left."""


_may_act: ContextVar[Callable[[], bool]] = ContextVar("may_act", default=lambda: True)


def guard_this_thread(may_act: Callable[[], bool]) -> None:
    _may_act.set(may_act)


def check() -> None:
    if not _may_act.get()():
        raise Deposed
