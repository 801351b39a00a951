"""The peers, each as its own documentation shows. usage: peers.py PEER SERVERS TOPIC COUNT

Each prints its CPU seconds for COUNT changes, and how many pods it then holds on nodes.
"""

import os
import sys
import tempfile
import time

import orjson
import zstandard


class Meter:
    def __init__(self, count):
        self.left, self.started, self.bound = count, None, 0

    def see(self, before, change):
        self.started = self.started or time.process_time()
        self.bound += bool(change.get("node")) - bool(before and before.get("node"))
        self.left -= 1
        if not self.left:
            print("RESULT", time.process_time() - self.started, self.bound, flush=True)
            os._exit(0)


def faust_table(servers, topic, meter):
    import faust

    app = faust.App(
        topic,
        broker=f"kafka://{servers}",
        store="memory://",
        web_enabled=False,
        topic_partitions=1,
        datadir=tempfile.mkdtemp(),
    )
    table = app.Table("pods")

    @app.agent(app.topic(topic))
    async def keep(stream):
        async for change in stream:
            before, table[change["key"]] = table.get(change["key"]), change
            meter.see(before, change)

    faust.Worker(app, loglevel="error", redirect_stdouts=False).execute_from_commandline()


def quix(servers, topic, meter, batched=False):
    from quixstreams import Application

    app = Application(
        servers, consumer_group=topic, auto_offset_reset="earliest", state_dir=tempfile.mkdtemp(), loglevel="ERROR"
    )
    pods = {}

    def with_state(change, state):
        before = state.get("pod")
        state.set("pod", change)
        meter.see(before, change)

    def in_a_dict(data):
        for change in orjson.loads(zstandard.decompress(data))["changes"]:
            before, pods[change["key"]] = pods.get(change["key"]), change
            meter.see(before, change)

    frame = app.dataframe(app.topic(topic, value_deserializer="bytes" if batched else "json"))
    frame.update(in_a_dict) if batched else frame.update(with_state, stateful=True)
    app.run()


def client_watch(servers, topic, meter):
    from kafka import KafkaProducer
    from kubernetes import client, config, watch

    config.load_kube_config()
    producer, pods = KafkaProducer(bootstrap_servers=servers, linger_ms=20, batch_size=2**18), {}
    for event in watch.Watch().stream(
        client.CoreV1Api().list_pod_for_all_namespaces, resource_version="1", timeout_seconds=600
    ):
        pod = event["object"]
        producer.send(topic, orjson.dumps(event["raw_object"]), pod.metadata.name.encode())
        change = {} if event["type"] == "DELETED" else {"node": pod.spec.node_name}
        before, pods[pod.metadata.name] = pods.get(pod.metadata.name), change
        meter.see(before, change)


if __name__ == "__main__":
    peers = {
        "faust": faust_table,
        "quix": quix,
        "quix-batched": lambda *a: quix(*a, batched=True),
        "client": client_watch,
    }
    peers[sys.argv[1]](sys.argv[2], sys.argv[3], Meter(int(sys.argv[4])))
