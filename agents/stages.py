"""An agent that runs one stage of the fold whenever `tables` hands it a record."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

Work = Callable[[], Awaitable[None]]


class Stage:
    def __init__(self) -> None:
        # Not the agent's channel: Faust empties those in a rebalance, which would leave `tables` waiting for ever.
        self._queue: asyncio.Queue[tuple[Work, asyncio.Future[None]]] = asyncio.Queue()

    async def run(self, work: Work) -> None:
        """Returns once the agent has done the work and its output is delivered."""
        done = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((work, done))
        await done

    async def agent(self, _stream: Any) -> None:
        while True:
            work, done = await self._queue.get()
            try:
                await work()
            except Exception as error:
                if not done.cancelled():
                    done.set_exception(error)
            else:
                if not done.cancelled():
                    done.set_result(None)
