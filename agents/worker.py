"""Runs the Faust app until it is told to stop or fails."""

import asyncio
import contextlib
import tempfile
import threading

from agents.app import build_app
from pipeline.model.base import Fault
from pipeline.telemetry import Health
from pipeline.transport.access import Access
from pipeline.transport.control import Control

_SAVE_SECONDS = 4
_LEAVE_SECONDS = 3


async def _serve(
    access: Access,
    control: Control,
    health: Health,
    stop: threading.Event,
    datadir: str,
    session_seconds: float,
    checkpoint_seconds: float,
) -> None:
    app, partitions = build_app(access, control, health, datadir, session_seconds, checkpoint_seconds)
    app.finalize()
    starting = asyncio.ensure_future(app.start())
    while not stop.is_set() and not app.should_stop and not (starting.done() and starting.exception()):
        await asyncio.sleep(0.1)
    failure = app.crash_reason or (starting.exception() if starting.done() else None)
    with contextlib.suppress(TimeoutError):
        if not failure:
            await asyncio.wait_for(partitions.tend(everything=True), _SAVE_SECONDS)
    await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_LEAVE_SECONDS)
    if not stop.is_set():
        stop.set()
        raise failure if isinstance(failure, Fault) else Fault(f"the Faust worker stopped: {failure!r}")


def _note_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """When a worker stops while Kafka is down, Faust's consumer thread ends with the fetch that it has cancelled."""
    if not issubclass(failure.exc_type, asyncio.CancelledError):
        threading.__excepthook__(failure)


def run_agents(
    access: Access, health: Health, stop: threading.Event, session_seconds: float, checkpoint_seconds: float
) -> None:
    control = Control(access, "agents")
    threading.excepthook = _note_thread_failure
    with tempfile.TemporaryDirectory() as datadir:
        # Not `asyncio.run`, which waits for Faust's tasks without a limit.
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_serve(access, control, health, stop, datadir, session_seconds, checkpoint_seconds))
