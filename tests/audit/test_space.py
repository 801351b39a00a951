"""An audit directory that is idle, full, old or on a failing disk."""

import errno
import random
import resource
import shutil
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import orjson
import pytest

from pipeline.audit import chain, journal, space, store
from pipeline.audit.local_journal import LocalJournal
from pipeline.audit.past import clusters_at
from pipeline.audit.replay import Replay
from pipeline.audit.space import Limits
from pipeline.audit.verify import verify
from pipeline.engine import checkpoint
from pipeline.hosts.parts import presence_record
from pipeline.model.events import event_bytes
from pipeline.model.times import DAY, HOUR, MINUTE, SECOND
from pipeline.model.wire import PRESENCE_EVERY
from tests.builders import TEMPLATE, Lab, node, pod, pods
from tests.engine.test_trust import SigningLab


class Recorder:
    """Stores what its labs send, as `fleetscale run` does, on the first lab's clock."""

    def __init__(self, folder, monkeypatch, *labs):
        self.folder, self.labs, self.journal = folder, labs, None
        for module in (chain, journal, space):
            monkeypatch.setattr(module, "now_ms", lambda: labs[0].ts)
        monkeypatch.setattr(journal, "TIDY_EVERY_SECONDS", -1)

    def open(self, limits=Limits()):  # noqa: B008
        self.journal = LocalJournal(self.folder, limits)
        self.journal.outlives_its_disk = True
        return self

    def store(self):
        events = []
        for lab in self.labs:
            for record in lab.records:
                step = self.journal.add_input(lab.name, record)
                events += [event for event in step.out.events if self.journal.add_event(event, event_bytes(event))]
            lab.records.clear()
        self.journal.commit()
        return events

    def stored(self, kind):
        return [orjson.loads(entry.body) for _, entry in Replay(self.folder).entries(kind)]

    def size(self):
        return sum(path.stat().st_size for path in self.folder.iterdir())


def busy_lab(**config):
    return Lab(node("a"), pod("steady", on="a"), pools={"general": {"template": TEMPLATE}}, **config)


def targets(events):
    return [event["target"] for event in events if event["kind"] == "decision"]


def test_an_idle_cluster_takes_under_a_megabyte_a_day(tmp_path, monkeypatch):
    names = [f"n{index}" for index in range(200)]
    lab, jitter = Lab(*map(node, names), *(pod(f"on-{name}", on=name) for name in names)), random.Random(1)
    recorder = Recorder(tmp_path, monkeypatch, lab).open()
    for _ in range(DAY // PRESENCE_EVERY):
        for _ in range(PRESENCE_EVERY // SECOND):
            lab.ts += SECOND + jitter.randrange(20)
            lab.records += lab.stream.batches(lab.ts, [])
        lab.records.append(presence_record(lab.name, lab.uid))
        recorder.store()
    recorder.journal.close(clean=True)
    assert recorder.size() < 1_000_000


@pytest.mark.parametrize("clean", [True, False])
def test_packed_heartbeats_replay_to_the_same_state_also_while_a_run_is_open(tmp_path, monkeypatch, clean):
    labs = [busy_lab(), busy_lab(name="other")]
    recorder = Recorder(tmp_path, monkeypatch, *labs).open()
    for number in range(6):
        for lab in labs:
            lab.wait(7 * MINUTE)
        labs[number % 2].put(node(f"idle-{number}"))
        labs[0].wait(MINUTE)
        recorder.store()
    state = checkpoint.dump(recorder.journal.shard)
    replay = Replay(tmp_path)
    assert len(list(clusters_at(replay, 2**60))) == 2
    assert checkpoint.dump(replay.shards[0]) == state
    recorder.journal.close(clean)
    assert checkpoint.dump(recorder.open().journal.shard) == state
    result = verify(Replay(tmp_path))
    assert (result.matched > 4, result.not_stored, result.not_recomputed, result.entries < 100) == (True, 0, 0, True)


@pytest.mark.parametrize("restart", [None, "clean", "crash"])
def test_a_full_directory_goes_on_deciding_stores_decisions_and_deletes_nothing(tmp_path, monkeypatch, restart):
    lab, limits = busy_lab(), Limits(8192, 400_000)
    recorder = Recorder(tmp_path, monkeypatch, lab).open(limits)
    recorder.store()
    (ballast := tmp_path / "audit-notes").write_bytes(bytes(400_000))
    recorder.store()
    lab.put(*pods("first", 8))
    assert targets(recorder.store())
    if restart:
        recorder.journal.close(restart == "clean")
        recorder.open(limits)
        lab.relist()
    inputs = len(list(Replay(tmp_path).entries("input")))
    lab.put(*pods("second", 40))
    recorder.store()
    assert targets(recorder.stored("event"))[-1] == lab.targets()[-1] > 2
    assert len(list(Replay(tmp_path).entries("input"))) == inputs
    assert "has reached --max-size" in recorder.stored("gap")[0]["reason"]
    assert (recorder.stored("pruned"), store.list_files(tmp_path)[0].name) == ([], "audit-000001.sqlite")
    ballast.unlink()
    recorder.store()
    lab.put(*pods("third", 40))
    latest = targets(recorder.store())
    assert targets(Replay(tmp_path).events("decision"))[-1:] == latest
    assert verify(Replay(tmp_path)).not_recomputed > 0


@contextmanager
def failing_disk():
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_decisions_go_on_while_the_disk_fails_and_are_stored_afterwards(tmp_path, monkeypatch):
    lab = busy_lab()
    recorder = Recorder(tmp_path, monkeypatch, lab).open()
    lab.wait(MINUTE)
    recorder.store()
    with failing_disk():
        for name in ("first", "second"):
            lab.put(*pods(name, 20))
            assert targets(recorder.store()) == lab.targets()[-1:]
    lab.put(*pods("third", 20))
    recorder.store()
    lab.put(*pods("fourth", 20))
    recorder.store()
    assert targets(recorder.stored("event")) == targets(lab.events)
    assert "could not be written" in recorder.stored("gap")[0]["reason"]
    assert verify(Replay(tmp_path)).matched > 20


def test_files_are_deleted_by_age_only_when_asked_and_on_the_record(tmp_path, monkeypatch):
    lab = busy_lab()
    recorder = Recorder(tmp_path, monkeypatch, lab).open()

    def pass_days(count):
        for number in range(4 * count):
            lab.ts += 6 * HOUR + 1
            lab.put(*pods(f"job-{lab.ts}-{number}", 1))
            recorder.store()

    pass_days(3)
    assert store.list_files(tmp_path)[0].name == "audit-000001.sqlite"
    recorder.journal.close(clean=True)
    recorder.open(Limits(delete_after=DAY))
    pass_days(1)
    ages = [lab.ts - store.last_written(path) for path in store.list_files(tmp_path)]
    assert DAY - 6 * HOUR - MINUTE < max(ages) <= DAY
    assert recorder.stored("pruned")[-1]["cause"] == "--delete-after"
    assert verify(Replay(tmp_path)).matched > 0


def test_a_disk_that_fails_in_the_middle_of_a_roll_leaves_no_file_without_checkpoints(tmp_path, monkeypatch):
    lab = busy_lab()
    recorder = Recorder(tmp_path, monkeypatch, lab).open(Limits(file_bytes=1))

    def no_room(shard):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "dump", no_room)
        for name in ("first", "second"):
            lab.put(pod(name))
            recorder.store()
    recorder.journal.close(clean=False)
    assert "lab" in recorder.open().journal.shard.clusters


def test_neither_a_neighbour_that_fills_the_disk_nor_a_damaged_file_costs_history(tmp_path, monkeypatch):
    lab = busy_lab()
    recorder = Recorder(tmp_path, monkeypatch, lab).open(Limits(file_bytes=1, delete_oldest=True, delete_after=DAY))
    for number in range(5):
        lab.put(pod(f"job-{number}"))
        recorder.store()
    files = store.list_files(tmp_path)
    files[0].write_bytes(b"")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**20))
    lab.put(*pods("web", 9))
    assert targets(recorder.store())
    assert store.list_files(tmp_path)[: len(files)] == files


def test_signed_heartbeats_are_packed_with_their_signatures(tmp_path, monkeypatch):
    lab = SigningLab(node("a"), pod("steady", on="a"))
    recorder = Recorder(tmp_path, monkeypatch, lab).open()
    for _ in range(HOUR // SECOND):
        lab.wait(SECOND)
    records = len(lab.records)
    recorder.store()
    recorder.journal.close(clean=True)
    result = verify(Replay(tmp_path))
    assert (result.signed, result.refused) == (records, 0)
    assert 24 * recorder.size() < 15_000_000
