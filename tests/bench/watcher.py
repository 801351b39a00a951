"""The watcher's CPU for each pod event, from socket to producer."""

import threading
import time

import orjson

from pipeline.sim.server import serve_stores
from pipeline.sim.store import Store
from tests.bench.large import fold
from tests.bench.report import figure
from tests.bench.roles import new_topic, role, run_peer
from tests.builders import fixture_lines
from tests.conftest import Bus, write_json
from tests.stack.processes import wait_for

OUR_COPIES, PEER_COPIES = 150, 15


class Replaying(Store):
    """Serves the recording's pod events again and again, each time for other pods of other owners."""

    def __init__(self, copies):
        super().__init__()
        self.go, self.lines, events = threading.Event(), [], fixture_lines("pod-events")
        for copy in range(copies):
            for event in events:
                metadata = event["object"]["metadata"]
                renamed = metadata | {
                    "name": f"{metadata['name']}-{copy}",
                    "namespace": f"{metadata['namespace']}-{copy}",
                }
                self.lines.append(orjson.dumps(event | {"object": event["object"] | {"metadata": renamed}}) + b"\n")

    def lines_after(self, plural, version, wait_seconds):
        if plural == "pods" and wait_seconds and self.lines and self.go.wait(wait_seconds):
            lines, self.lines = self.lines, []
            return lines, version
        time.sleep(wait_seconds)
        return [], version


def run(kafka, folder, seed):
    store, bus = Replaying(PEER_COPIES), Bus(kafka, 1)
    store.go.set()
    kubeconfig = write_json(folder / "replaying", serve_stores({"east": store}))
    theirs, bound = run_peer(
        kafka, "client", new_topic(kafka, f"client-{seed}"), len(store.lines), {"KUBECONFIG": str(kubeconfig)}
    )

    store = Replaying(OUR_COPIES)
    events = len(store.lines)
    with role(folder, bus, "watch", "--kubeconfig", write_json(kubeconfig, serve_stores({"east": store}))) as watcher:
        watcher.wait_for_records(5)
        before = after = watcher.metric("process_cpu_seconds_total")
        store.go.set()

        def is_idle():
            nonlocal after
            time.sleep(0.5)
            last, after = after, watcher.metric("process_cpu_seconds_total")
            return after - last < 0.03

        wait_for(is_idle)
    tables = fold("east", [record.value for record in bus.records("changes")])[0].clusters["east"].tables
    assert sum(bool(row[2]) for row in tables.pods.values()) * PEER_COPIES == bound * OUR_COPIES
    ours = (after - before) * 1e6 / events
    figure(
        "watcher",
        f"{ours:.0f} µs per pod event; the client with a send per event takes {theirs:.0f}, {theirs / ours:.1f}x",
        theirs / ours >= 6,
    )
