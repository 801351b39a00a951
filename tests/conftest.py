import os
import subprocess
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import orjson
import pytest
from hypothesis import settings
from kafka import KafkaProducer

from tests.builders import fixture_text
from tests.stack.install import Unavailable
from tests.stack.kafka import Kafka
from tests.stack.kubernetes import Kubernetes
from tests.stack.processes import FLEETSCALE, Process
from tests.world import World

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=int(os.environ.get("EXAMPLES", 60))
)
settings.load_profile("seeded")

FIXTURES = Path(__file__).with_name("fixtures")

# No test may find the developer's own cluster, pipeline or AWS account.
for name in [
    name for name in os.environ if name.startswith(("AWS_", "KUBERNETES_", "FLEETSCALE_")) and "STACK" not in name
]:
    del os.environ[name]
os.environ |= {
    "KUBECONFIG": str(FIXTURES / "absent"),
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@contextmanager
def needing_stack():
    try:
        yield
    except Unavailable as error:
        (pytest.fail if os.environ.get("FLEETSCALE_STACK_REQUIRED") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with needing_stack(), Kafka(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with needing_stack(), Kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.define_machines()
        yield cluster


@pytest.fixture
def k8s(control_plane):
    control_plane.clear()
    return control_plane


def fleetscale(*arguments, stdin=None, env=None, status=0):
    data = stdin.encode() if isinstance(stdin, str) else stdin
    done = subprocess.run(
        [FLEETSCALE, *map(str, arguments)],
        input=data or b"",
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=300,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert status in (None, done.returncode), done.stderr + done.stdout[-2000:]
    assert "Traceback" not in done.stderr
    return done


def json_lines(text):
    return [orjson.loads(line) for line in text.split("\n") if line.startswith("{")]


def write_json(path, document):
    path.write_bytes(orjson.dumps(document))
    return path


@pytest.fixture
def spawn(tmp_path):
    """Starts a fleetscale command, and kills it after the test."""
    started = []
    with ExitStack() as stack:

        def start(*arguments, env=None, **options):
            started.append(
                Process(
                    [FLEETSCALE, *arguments],
                    tmp_path / f"{arguments[0]}-{len(started)}.log",
                    env,
                    cwd=tmp_path,
                    **options,
                )
            )
            stack.callback(started[-1].kill)
            return started[-1]

        yield start
    for process in started:
        print(f"--- {process.log.name}\n{process.output()[-4000:]}")
        assert "Traceback" not in process.output()


class Bus:
    """One test's own topics."""

    def __init__(self, kafka, partitions=2):
        self.kafka, self.prefix = kafka, f"t{uuid.uuid4().hex[:8]}."
        self.flags = ("--kafka", kafka.servers, "--topic-prefix", self.prefix)
        fleetscale("topics", *self.flags, "--partitions", partitions)

    def events(self, topic):
        return self.kafka.events(self.prefix + topic)

    def records(self, topic):
        return self.kafka.records(self.prefix + topic)

    def drop_checkpoints(self):
        with closing(KafkaProducer(bootstrap_servers=self.kafka.servers)) as producer:
            for record in self.records("checkpoints"):
                producer.send(record.topic, None, record.key, partition=record.partition)

    def forget_progress(self):
        """Rewinds the stopped agents to the start of the log."""
        self.drop_checkpoints()
        with self.kafka.admin() as admin:
            admin.delete_groups([self.prefix + "agents"])


@pytest.fixture
def bus(kafka):
    return Bus(kafka)


@pytest.fixture
def world(k8s):
    with World(k8s) as running:
        yield running


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """The recording and its config, as flags for `run` and `watch`."""
    folder = tmp_path_factory.mktemp("story")
    (folder / "story.jsonl").write_text(fixture_text("story"))
    return "--from", folder / "story.jsonl", "--config", write_json(folder / "config.yaml", {"pool_label": "pool"})


def events_of(process, kind, **fields):
    """What `run -o json` has printed so far."""
    events = json_lines(process.output().rpartition("\n")[0])
    return [event for event in events if event["kind"] == kind and fields.items() <= event.items()]


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    data = tmp_path_factory.mktemp("demo") / "data"
    return SimpleNamespace(data=data, text=fleetscale("demo", "--data", data).stdout)
