"""Only a cluster's own key changes its state, and each of its records counts once."""

import orjson
import pytest
import zstandard

from pipeline.engine import checkpoint
from pipeline.engine.problems import problems_of
from pipeline.engine.shard import Shard
from pipeline.engine.trust import Hub
from pipeline.hosts.parts import presence_record, retire_record
from pipeline.model import signing, wire
from pipeline.model.slim import Slimmer
from pipeline.model.times import HOUR, MINUTE, SECOND
from tests.builders import Lab, live, node, pod, pods

OWN, NEW, OTHER = "own", "new", "another cluster's"


class SigningLab(Lab):
    def __init__(self, *objects, secrets=(OWN,), **config):
        self.secrets = secrets
        super().__init__(*objects, **config)

    def feed(self, *records):
        return super().feed(*(wire.signed(record, self.secrets, self.name) for record in records))

    def inject(self, *records):
        """Returns the codes that they are reported with."""
        return [event.get("code") for event in Lab.feed(self, *records)]

    @property
    def state(self):
        cluster = self.shard.clusters[self.name]
        return list(cluster.tables.as_changes()), cluster.link.epoch, cluster.link.next_seq, repr(cluster.memory)


@pytest.fixture
def lab():
    return SigningLab(node("a"), pod("web", on="a"), pools={"general": live()})


def next_record(lab):
    changes = [change for own in pods("forged", 30) for change in Slimmer().put("Pod", own)]
    link = lab.shard.clusters[lab.name].link
    return wire.encode(
        wire.record("changes", lab.name, link.epoch, link.next_seq, lab.ts + 1, uid=lab.uid, changes=changes)
    )


FORGERIES = {
    "unsigned": (lambda data: data, "unsigned"),
    "another secret": (lambda data: wire.signed(data, [OTHER], "lab"), "wrong_key"),
    "the same secret, for another cluster": (lambda data: wire.signed(data, [OWN], "other"), "wrong_key"),
    "another record's seal": (lambda data: data + signing.make_seal(b"{}", [OWN], "lab"), "unsigned"),
    "a seal that is cut short": (
        lambda data: data + signing.make_seal(wire.unpack(data), [OWN], "lab")[20:],
        "unsigned",
    ),
}


@pytest.mark.parametrize(("forge", "code"), FORGERIES.values(), ids=list(FORGERIES))
def test_a_forged_record_changes_nothing_and_is_reported_once(lab, forge, code):
    before, forged = lab.state, forge(next_record(lab))
    assert lab.inject(forged, forged) == [code]
    assert lab.state == before
    assert "records_refused" in {problem.code for problem in problems_of(lab.shard.clusters["lab"])}
    lab.put(pod("real", cpu="3"), pod("too", cpu="3"))
    assert len({event["id"] for event in lab.events}) == len(lab.events)
    assert lab.decision()["action"] == "scale_up"


@pytest.mark.parametrize("listings_since", [1, 200])
def test_a_copy_of_an_earlier_listing_does_not_take_over(lab, listings_since):
    old = list(lab.records)
    lab.put(node("b"))
    for _ in range(listings_since):
        lab.wait(SECOND)
        lab.relist()
    lab.restart()
    before = lab.state
    assert lab.inject(*old) == ["replayed"]
    assert lab.state == before


def test_a_copy_of_an_earlier_result_counts_for_nothing(lab):
    lab.put(*pods("more", 8))
    lab.result("general", "failed", "provider_error")
    (copy,) = [data for data in lab.records if wire.decode(data)["type"] == "actuation"]
    lab.wait(HOUR)
    lab.shard.clusters["lab"].memory.results.clear()  # as after many other results
    before = lab.state
    assert (lab.inject(copy), lab.state) == (["replayed"], before)


def test_a_clock_that_jumps_either_way_locks_nobody_out(lab):
    for jump in (HOUR, -HOUR, -30 * SECOND):
        lab.ts += jump
        lab.wait(10 * SECOND)
        lab.relist()
    assert lab.of("rejected") == []


def test_a_running_cluster_goes_on_unsigned_and_is_pinned_when_its_watcher_first_signs():
    lab = SigningLab(node("a"), secrets=())
    trust = lab.shard.clusters["lab"].link.trust
    assert lab.inject(wire.signed(presence_record("lab", lab.uid), [OWN], "lab")) == []
    stranger = SigningLab(shard=lab.shard, uid="another", secrets=(OTHER,))
    assert (trust.keys, stranger.of("rejected")[0]["code"]) == ([], "cluster_mismatch")
    lab.secrets = (OWN,)
    lab.relist()
    assert trust.keys == signing.public_keys([OWN], "lab")
    assert lab.inject(next_record(lab)) == ["unsigned"]


def test_a_key_is_rotated_without_a_gap_and_the_old_one_is_then_refused(lab):
    def actuator_with(*secrets):
        lab.wait(SECOND)
        return lab.inject(wire.signed(presence_record("lab", lab.uid), secrets, "lab"))

    lab.secrets = NEW, OWN
    assert actuator_with(OWN) == actuator_with(NEW, OWN) == actuator_with(NEW) == []
    lab.secrets = (NEW,)
    assert (actuator_with(NEW, OWN), actuator_with(OWN)) == ([], ["wrong_key"])
    assert len(lab.of("rejected")) == 1


def reset(lab, **fields):
    return wire.encode(wire.record("reset", "partition-0", "lost", 0, lab.ts, reason="lost", **fields))


@pytest.mark.parametrize("make", [lambda lab: retire_record("lab"), reset], ids=["retire", "reset"])
def test_dropping_a_pin_needs_the_hubs_permit_which_serves_once(make):
    permits = set()
    hub = Hub(has_permit=permits.__contains__)
    lab = SigningLab(node("a"), shard=Shard(hub=hub))
    record = make(lab)
    assert lab.inject(record) == ["unsigned"]
    permits.add(wire.permit_for(wire.unpack(record)))
    lab.inject(record)
    assert lab.shard.clusters == {}
    lab.relist()
    lab.shard = checkpoint.load(checkpoint.dump(lab.shard), Shard(hub=hub))
    assert (lab.inject(record), list(lab.shard.clusters)) == (["unsigned"], ["lab"])


def test_pins_outlast_lost_state_and_what_came_just_before_is_still_a_copy():
    lab = SigningLab(node("a"), shard=Shard(hub=Hub(has_permit=lambda permit: True)))
    old, pins = list(lab.records), {"lab": {"keys": signing.public_keys([OWN], "lab"), "heard": lab.ts}}
    lab.ts += 3 * MINUTE  # by the hub's clock
    assert lab.inject(reset(lab, pins=pins)) == ["state_lost"]
    lab.ts -= 3 * MINUTE - SECOND
    assert (lab.inject(*old), SigningLab(shard=lab.shard, secrets=()).of("config")) == (["replayed"], [])
    lab.relist()
    assert lab.shard.clusters["lab"].can_decide


def test_a_reset_without_a_permit_drops_only_unpinned_clusters_whoever_else_is_loaded(lab):
    Lab(node("a"), name="unsigned", shard=lab.shard)
    alone = checkpoint.load(checkpoint.dump(lab.shard), only=["unsigned"])
    for shard in (lab.shard, alone):
        shard.fold("partition-0", reset(lab))
    assert (list(lab.shard.clusters), alone.clusters) == (["lab"], {})


def test_a_record_counts_only_on_its_own_partition_and_under_its_own_key():
    lab = Lab(node("a"), shard=Shard(hub=Hub(3, is_home=lambda name: False)))
    assert (lab.shard.clusters, {event["code"] for event in lab.events}) == ({}, {"bad_record"})
    lab = SigningLab(node("a"), shard=Shard(hub=Hub(3, has_permit=lambda permit: True)))
    before = checkpoint.dump(lab.shard)
    for key, record in (("partition-0", reset(lab)), ("other", next_record(lab))):
        assert [event["code"] for event in lab.shard.fold(key, record).out.events] == ["bad_record"]
        lab.shard.next_offset -= 1
    assert checkpoint.dump(lab.shard) == before


def test_a_signature_that_is_added_to_a_seal_spoils_it():
    own, theirs = (signing.make_seal(b"content", [secret], "lab") for secret in (OWN, OTHER))
    both = signing.make_seal(b"content", [OWN, OTHER], "lab")
    spliced = both[:8] + own[8:-5] + theirs[8:-5] + both[-5:]
    assert [len(signing.signers(b"content", signing.seal_on(seal))) for seal in (both, spliced)] == [2, 0]


@pytest.mark.parametrize("skew", [5 * SECOND, 10 * MINUTE, -MINUTE])
def test_a_burst_of_results_by_another_clock_does_not_disturb_the_watcher(lab, skew):
    for number in range(300):
        record = wire.record("presence", "lab", f"result{number}", 0, lab.ts + skew + number % 7, uid=lab.uid)
        lab.feed(wire.encode(record))
    lab.wait(SECOND)
    lab.relist()
    assert lab.of("rejected") == []


def test_a_clock_that_was_ahead_at_the_pin_is_forgiven_once_it_is_set_back(lab):
    lab.ts -= HOUR
    lab.wait(SECOND)
    lab.relist()
    assert lab.of("rejected") == []


def test_a_reader_that_knows_no_seals_reads_a_signed_record(lab):
    plain = zstandard.decompress(lab.records[0])
    assert zstandard.ZstdDecompressor().stream_reader(lab.records[0], read_across_frames=True).read() == plain
    assert orjson.loads(plain)["type"] == "begin"
