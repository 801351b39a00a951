"""The fleetscale command with two faults on call: SIGUSR1 dies in the next checkpoint, SIGUSR2 moves the clock."""

import os
import signal
import sys
import time
from itertools import cycle

from pipeline.cli.main import main

HOUR_NS = 3600 * 10**9


def die_in_next_checkpoint(*_):
    from agents.delivery import Delivery

    send = Delivery.send

    async def half(self, records):
        if len(records) > 1 and records[0][0] == "checkpoints":
            await send(self, records[: len(records) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        return await send(self, records)

    Delivery.send = half


def move_clock(*_, real=time.time_ns, offsets=cycle([HOUR_NS, 0, -HOUR_NS, 0])):  # noqa: B008
    offset = next(offsets)
    time.time_ns = lambda: real() + offset


signal.signal(signal.SIGUSR1, die_in_next_checkpoint)
signal.signal(signal.SIGUSR2, move_clock)
if sys.argv[1] == "agents":
    from pipeline.transport import checkpoints

    checkpoints.CHUNK_BYTES = 1000  # so that a small state has chunks to die between
main()
