"""The page of a cluster with 5,000 nodes and 5,000 pending groups, under `audit`, while its log goes on."""

import time
from contextlib import ExitStack

import urllib3

from pipeline.telemetry import now_ms
from tests.bench.agents import send
from tests.bench.large import Log
from tests.bench.report import best_of, figure
from tests.bench.roles import role
from tests.chaos.churn import resident_mib
from tests.conftest import Bus
from tests.kueue.site import repeating
from tests.stack.processes import free_port, wait_for

SIZE = 5000


def run(kafka, folder, seed):
    bus, log, port = Bus(kafka, 1), Log(seed, SIZE), free_port()

    def page(query=""):
        return urllib3.request("GET", f"http://127.0.0.1:{port}/cluster?name=large{query}").data

    def go_on():
        send(bus, log, log.records(log.churn(10), now_ms() - log.ts))

    with ExitStack() as stack:
        worker = stack.enter_context(role(folder, bus, "agents", "--checkpoint-every", "10s"))
        sink = stack.enter_context(role(folder, bus, "audit", "--data", folder / "dashboard", "--listen", port))
        records = log.listing()
        records += log.records(log.slim(log.pod(f"odd-{n}", 0, cpu=f"{20_000 + n}m") for n in range(SIZE)))
        worker.wait_for_records(send(bus, log, records))
        stack.enter_context(repeating(go_on, 1))
        wait_for(lambda: bus.records("checkpoints"), "a checkpoint", 120)
        first = best_of(1, page)[0]
        whole = best_of(1, lambda: wait_for(lambda: b"odd-" in page(), "the whole page", 120))[0]
        timings = []
        for query in ("", "&waiting=90&nodes=90", "&filter=odd-49") * 20:
            timings.append(best_of(1, lambda own=query: page(own))[0])
            time.sleep(0.5)
        timings.sort()
        text = f"median {timings[30] * 1000:.0f} ms, worst of 60 {timings[-1] * 1000:.0f} ms; "
        text += f"a first visit takes {first * 1000:.0f} ms, and its lists follow after {whole:.1f} s; "
        text += f"the sink then has {resident_mib(sink):.0f} MiB"
        figure("a cluster's page with 5,000 nodes and 5,000 pending groups", text, max(first, timings[30]) <= 0.2)
