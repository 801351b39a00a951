"""Each thing that we lean on and that Faust does not promise. If one fails after an upgrade, read where it is used."""

import asyncio
import inspect
import threading

import orjson
import pytest
from faust.types import TP
from mode import CrashingSupervisor

from agents.app import build_app
from agents.delivery import Delivery
from pipeline.gauges import show_as_metrics
from pipeline.telemetry import Health
from pipeline.transport.access import Access
from pipeline.transport.clients import Writer
from pipeline.transport.control import Control
from tests.builders import Lab, node
from tests.conftest import Bus
from tests.stack.processes import wait_for


@pytest.fixture(scope="module")
def running(kafka, tmp_path_factory):
    """The real app, on a loop of its own, after it has recovered one row and folded one listing."""
    bus, made, loop = Bus(kafka, 1), [], asyncio.new_event_loop()
    access = Access(kafka.servers, bus.prefix)
    control, writer = Control(access, "agents"), Writer(access)
    writer.send("clusters", 0, "earlier", orjson.dumps({"cluster": "earlier", "ts": "9999-01-01T00:00:00Z"}))
    for record in (records := Lab(node("a")).records):
        writer.send("changes", 0, "lab", record)
    writer.finish()

    async def start():
        app, _ = build_app(access, control, Health(), str(tmp_path_factory.mktemp("faust")), 10, 60)
        made.append(app)
        app.finalize()
        await app.start()

    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(start(), loop)
    wait_for(lambda: bus.events("decisions"), "the fold")
    yield made[0], bus, len(records), lambda work: asyncio.run_coroutine_threadsafe(work(), loop).result(30)
    show_as_metrics(tuple)
    asyncio.run_coroutine_threadsafe(made[0].stop(), loop).result(60)
    loop.call_soon_threadsafe(loop.stop)


def test_a_tables_data_holds_its_recovered_changelog_as_bytes(running):
    assert orjson.loads(running[0].tables["clusters"].data[b"earlier"])["cluster"] == "earlier"


def test_a_table_cannot_be_assigned_to_outside_an_event_and_its_data_can_without_a_changelog_record(running):
    app, bus, _, call = running

    async def assign():
        app.tables["checkpoints"][b"key"] = b"value"

    with pytest.raises((TypeError, RuntimeError)):
        call(assign)
    app.tables["checkpoints"].data[b"quiet"] = b"value"
    assert bus.records("checkpoints") == []


def test_the_assignor_the_flags_and_the_highwater_tell_how_things_stand(running):
    app, bus, records, _ = running
    assert TP(bus.prefix + "changes", 0) in app.assignor.assigned_actives()
    assert (app.rebalancing, app.tables.actives_ready, app.crash_reason) == (False, True, None)
    assert app.consumer.highwater(TP(bus.prefix + "changes", 0)) == records


def test_the_client_behind_the_producer_takes_batches_in_order_and_gives_back_their_offsets(running):
    app, bus, _, call = running
    values = [b"small", bytes(600_000), bytes(200_000), bytes(200_000), None]
    delivery = Delivery(app, Access(bus.kafka.servers, bus.prefix))
    written = call(lambda: delivery.send([("contents", 0, b"mine", value) for value in values]))
    stored = [own for own in bus.records("contents") if own.key == b"mine"]
    assert ([own.value for own in stored], written[0].offset) == (values, stored[0].offset)


def test_an_agent_that_raises_takes_the_worker_down(running):
    assert {type(agent.supervisor) for agent in running[0].agents.values()} == {CrashingSupervisor}


def test_recovery_calls_the_tables_back_before_it_resumes_the_flow_that_we_stop(running):
    source = inspect.getsource(running[0].tables.recovery.on_recovery_completed)
    steps = "table.on_recovery_completed", "resume_partitions", "flow_control.resume()", "consumer.resume_flow()"
    assert sorted(steps, key=source.index) == list(steps)
    assert callable(running[0].consumer.stop_flow)
