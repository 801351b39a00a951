import sqlite3
from contextlib import closing, contextmanager

import orjson
import pytest
import zstandard

from pipeline.audit import chain, store
from pipeline.audit.local_journal import LocalJournal
from pipeline.audit.replay import Replay
from pipeline.audit.space import Limits
from pipeline.audit.verify import verify
from pipeline.model.base import InputError
from pipeline.model.events import event_bytes
from pipeline.model.times import MINUTE
from tests.builders import TEMPLATE, Lab, node, pod, pods
from tests.conftest import fleetscale, json_lines, write_json


@contextmanager
def editing(path):
    with closing(sqlite3.connect(path)) as database, database:
        yield database


def rehash(folder):
    """What a forger would do after an edit."""
    previous = store.NO_HASH
    for path in store.list_files(folder):
        entries = list(store.read_entries(path))
        with editing(path) as database:
            for entry in entries:
                if entry.kind == "header":
                    entry = entry._replace(body=orjson.dumps(orjson.loads(entry.body) | {"previous": previous.hex()}))
                previous = entry.chained_to(previous)
                database.execute("UPDATE entries SET body = ?, hash = ? WHERE n = ?", (entry.body, previous, entry.n))


def verified(*arguments, **options):
    return json_lines(fleetscale("replay", *arguments, "--verify", "-o", "json", **options).stdout)[0]


def test_the_whole_and_each_file_alone_verify_under_any_hash_seed_and_zone(data):
    whole = verified(data, env={"PYTHONHASHSEED": "99", "TZ": "Pacific/Chatham"})
    assert whole["files"] >= 3
    assert (whole["not_stored"], whole["not_recomputed"], whole["matched"] > 80) == (0, 0, True)
    assert sum(verify(Replay(path)).matched for path in store.list_files(data)) == whole["matched"]
    assert 0 < verified(data, "--cluster", "prod-east", "--since", "2027-01-02T14:00:00Z")["matched"] < whole["matched"]


def test_a_changed_byte_is_located(data):
    path = store.list_files(data)[1]
    path.write_bytes(path.read_bytes().replace(b'"dry_run"', b'"dry_rum"', 1))
    assert f"{path.name}, entry " in fleetscale("replay", data, "--verify", status=1).stderr


def test_a_removed_record_is_located(data):
    with editing(store.list_files(data)[0]) as database:
        database.execute("DELETE FROM entries WHERE n = 9")
    assert "entries 9 to 9 are missing" in fleetscale("replay", data, "--verify", status=1).stderr


def test_a_removed_middle_file_is_located_and_an_archived_first_one_is_no_fault(data):
    first, second, *_ = store.list_files(data)
    second.unlink()
    assert f"{second.name} is missing" in fleetscale("replay", data, "--verify", status=1).stderr
    first.unlink()
    assert "archived" in verified(data)["notes"][0]


FORGERIES = {
    "changed": (
        """UPDATE entries SET body = CAST(replace(CAST(body AS TEXT), '"target":7', '"target":8') AS BLOB)
        WHERE kind = 'event'""",
        "differs at target: recorded 8, recomputed 7",
    ),
    "hidden": (
        """UPDATE entries SET kind = 'pruned' WHERE n = (SELECT min(n) FROM entries WHERE instr(body, '"scale_up"'))""",
        "which was not recorded",
    ),
}


@pytest.mark.parametrize(("edit", "message"), FORGERIES.values(), ids=list(FORGERIES))
def test_a_rewritten_chain_is_exposed_by_the_recomputation_and_by_a_head_kept_elsewhere(data, edit, message):
    head = verified(data)["head"]
    with editing(store.list_files(data)[0]) as database:
        database.execute(edit)
    rehash(data)
    assert message in fleetscale("replay", data, "--verify", status=1).stderr
    assert "is not in this chain" in fleetscale("replay", data, "--head", head, status=1).stderr


def write_journal(folder, limits=Limits(), lab=None):  # noqa: B008
    lab = lab or Lab(*pods("web", 40), pools={"general": {"template": TEMPLATE}})
    lab.wait(30 * MINUTE)
    journal = LocalJournal(folder, limits)
    try:
        for record in lab.records:
            for event in journal.add_input("lab", record).out.events:
                assert (journal.add_event(event, event_bytes(event)), journal.add_event(event, event_bytes(event))) == (
                    True,
                    False,
                )
            journal.commit()
    finally:
        journal.close(clean=False)


def test_another_engine_versions_log_is_no_tampering(tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "ENGINE_VERSION", 99)
    write_journal(tmp_path)
    result = verified(tmp_path)
    assert (result["matched"], result["not_recomputed"] > 0, "engine version 99" in result["notes"][0]) == (
        0,
        True,
        True,
    )


def test_the_oldest_files_are_deleted_on_the_record_if_that_is_asked(tmp_path):
    write_journal(tmp_path / "prune", Limits(2048, 100_000, delete_oldest=True))
    files = store.list_files(tmp_path / "prune")
    assert (
        orjson.loads(list(Replay(tmp_path / "prune").entries("pruned"))[-1][1].body)["file"]
        == store.file_number(files[0]) - 1
    )
    assert verify(Replay(tmp_path / "prune")).files == len(files)


def test_a_directory_has_one_writer(tmp_path):
    first = LocalJournal(tmp_path, Limits())
    with pytest.raises(InputError, match="another fleetscale is writing here"):
        LocalJournal(tmp_path, Limits())
    first.close(clean=True)


def test_a_what_if_with_a_lower_max_shows_just_what_it_caps(data, story, tmp_path):
    assert json_lines(fleetscale("replay", data, *story[2:], "-o", "json").stdout) == []
    lower = write_json(tmp_path / "lower.yaml", {"pool_label": "pool", "pools": {"general": {"max": 8}}})
    done = fleetscale("replay", data, "--config", lower, "-o", "json")
    assert [(row["pool"], row["recorded"]["target"], row["other"]["target"]) for row in json_lines(done.stdout)] == [
        ("general", 9, 8)
    ] * 2
    assert "does not react" in done.stderr


def test_a_what_if_sums_up_node_hours_and_money(tmp_path):
    pools = {"general": {"template": TEMPLATE, "price": 2}}
    write_journal(tmp_path / "data", lab=Lab(*pods("web", 5, cpu="3"), pools=pools))
    capped = write_json(
        tmp_path / "capped.yaml", {"pool_label": "pool", "pools": {"general": pools["general"] | {"max": 3}}}
    )
    flags = "replay", tmp_path / "data", "--config", capped
    (row,) = json_lines(fleetscale(*flags, "--totals", "-o", "json").stdout)[-1]["totals"]
    assert (row["recorded"], row["other"]) == ({"node_hours": 2.5, "cost": 5}, {"node_hours": 1.5, "cost": 3})
    assert fleetscale(*flags).stdout.splitlines()[-2].split() == ["in", "all", "2.5", "1.5", "5.0", "3.0"]


def test_our_peak_leaves_out_the_nodes_that_another_autoscaler_bought_beyond_it(tmp_path):
    lab = Lab(*pods("web", 3, cpu="3"), pools={"general": {"template": TEMPLATE}})
    lab.wait(MINUTE)
    lab.put(*(node(f"n{n}") for n in range(5)), *(pod(f"web-{n}", cpu="3", on=f"n{n}") for n in range(3)))
    write_journal(tmp_path, lab=lab)
    (pool,) = json_lines(fleetscale("compare", tmp_path, "-o", "json").stdout)[0]["pools"]
    assert (pool["peak_target"], pool["peak_nodes"], pool["came_unasked"]) == (3, 5, 2)


def test_compare_agrees_with_what_happened(data):
    (result,) = json_lines(fleetscale("compare", data, "-o", "json").stdout)
    fields = ("start", "peak_target", "peak_nodes", "asked", "came", "never_came", "end")
    assert {pool["pool"]: [pool[field] for field in fields] for pool in result["pools"]} == {
        "general": [3, 9, 9, 6, 6, 0, 6],
        "gpu": [1, 2, 2, 1, 1, 0, 1],
        "highmem": [1, 2, 2, 1, 1, 0, 2],
    }
    assert all(20 < pool["median_lead_seconds"] < 60 for pool in result["pools"])
    assert result["unfixable_but_bound"] == []


def test_compare_prices_idle_nodes_and_lists_unfixable_pods_that_bound(tmp_path):
    lab = Lab(node("idle"), pod("huge", cpu="9"), pools={"general": {"price": 2}})
    lab.put(node("big", pool="", cpu="16"), pod("huge", cpu="9", on="big"))
    write_journal(tmp_path, lab=lab)
    (result,) = json_lines(fleetscale("compare", tmp_path, "-o", "json").stdout)
    assert (result["pools"][0]["idle_cost"], [entry["pod"] for entry in result["unfixable_but_bound"]]) == (
        1.0,
        ["shop/huge"],
    )


def test_a_past_decision_and_a_past_moment_are_rebuilt(data):
    decision = next(d for d in json_lines(fleetscale("replay", data, "-o", "json").stdout) if d["target"] == 7)
    text = fleetscale("explain", "--data", data, "--decision", decision["id"]).stdout
    assert all(part in text for part in ("7 of deployment/shop/web", "general-a1", "cpu=3720m", "max=none", "Not gpu"))
    (moment,) = json_lines(
        fleetscale("explain", "--data", data, "--at", "2027-01-02T13:59:00.809Z", "-o", "json").stdout
    )
    assert len(moment["items"]) == 8


def test_no_secret_is_stored(data):
    stored = [entry.body for path in store.list_files(data) for entry in store.read_entries(path)]
    plain = [
        zstandard.ZstdDecompressor().decompressobj().decompress(b) if b.startswith(zstandard.FRAME_HEADER) else b
        for b in stored
    ]
    assert any(b"train-2" in body for body in plain)
    assert not any(b"placeholder-must-not-leave" in body for body in plain)
