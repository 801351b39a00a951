"""The Faust app: `tables` reads the log, and `sizing` and `classify` follow it in lock step."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import faust
from aiokafka.abc import AbstractTokenProvider
from faust.auth import OAuthCredentials
from mode import CrashingSupervisor

from agents.partitions import Partitions
from agents.stages import Stage
from pipeline.telemetry import Health
from pipeline.transport.access import Access
from pipeline.transport.control import Control
from pipeline.transport.topics import GROUP

log = logging.getLogger(__name__)


def _credentials(access: Access) -> Any:
    context = access.ssl_context()
    if access.mechanism == "OAUTHBEARER":

        async def token(_: object) -> str:
            return access.token()

        return OAuthCredentials(
            oauth_cb=type("Token", (AbstractTokenProvider,), {"token": token})(), ssl_context=context
        )
    if access.sasl:
        username, password = access.login()
        return faust.SASLCredentials(username=username, password=password, mechanism=access.sasl, ssl_context=context)
    return context and faust.SSLCredentials(context)


def _table(app: Any, access: Access, name: str, buffer_size: int) -> Any:
    """Its changelog is the topic of the same name."""
    changelog = app.topic(
        access.topic(name), acks=False, allow_empty=True, maxsize=4 * buffer_size, key_type=bytes, value_type=bytes
    )
    return app.Table(
        name,
        key_type=bytes,
        value_type=bytes,
        changelog_topic=changelog,
        recovery_buffer_size=buffer_size,
        standby_buffer_size=buffer_size,
    )


def build_app(
    access: Access, control: Control, health: Health, datadir: str, session_seconds: float, checkpoint_seconds: float
) -> tuple[Any, Partitions]:
    app = faust.App(
        access.topic(GROUP),
        broker=[f"kafka://{address}" for address in access.addresses],
        broker_credentials=_credentials(access),
        datadir=datadir,
        store="memory://",
        web_enabled=False,
        key_serializer="raw",
        value_serializer="raw",
        # Faust would create topics with one replica.
        topic_allow_declare=False,
        topic_disable_leader=True,
        consumer_auto_offset_reset="earliest",
        broker_session_timeout=session_seconds,
        broker_heartbeat_interval=session_seconds / 10,
        broker_request_timeout=max(30.0, session_seconds + 10),
        broker_rebalance_timeout=max(20.0, session_seconds),
        producer_request_timeout=30.0,
        producer_max_batch_size=2**18,
        stream_buffer_maxsize=256,
        stream_wait_empty=False,
        stream_recovery_delay=0,
        # Any other supervisor would acknowledge the record that made an agent raise, and go on.
        agent_supervisor=CrashingSupervisor,
    )
    changes = app.topic(access.topic("changes"))
    table = _table(app, access, "checkpoints", buffer_size=16)
    _table(app, access, "clusters", buffer_size=1000)

    def stage(name: str) -> Stage:
        own = Stage()
        app.agent(app.channel(), name=name)(own.agent)
        return own

    partitions = Partitions(app, access, control, stage("sizing"), stage("classify"), checkpoint_seconds)

    async def tables(stream: Any) -> None:
        events: AsyncIterator[Any] = stream.noack().events()
        async for event in events:
            await partitions.handle(event.message)
            event.ack()

    async def on_recover() -> None:
        # Faust resumes its inputs and then empties their queues; stopping the flow first keeps those records.
        app.consumer.stop_flow()
        partitions.keep_only_assigned()

    async def on_revoked(*_: object, **__: object) -> None:
        log.info("the group is rebalancing")

    async def housekeeping() -> None:
        while True:
            await asyncio.sleep(1)
            health.beat()
            await partitions.tend()

    app.agent(changes, name="tables")(tables)
    table.on_recover(on_recover)
    app.on_partitions_revoked.connect(on_revoked, weak=False)
    app.task(housekeeping)
    health.obstacle = partitions.obstacle
    return app, partitions
