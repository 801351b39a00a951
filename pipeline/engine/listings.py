"""Which watcher the engine follows: listings that are still arriving, rivals, and requests to list again."""

from pipeline.engine.memory import Link, Listing
from pipeline.engine.output import Output
from pipeline.model.base import Json
from pipeline.model.config import LoggedConfig
from pipeline.model.slim import digest
from pipeline.model.tables import Tables
from pipeline.model.times import HOUR, SECOND

TAKEOVER_AFTER = 10 * SECOND
COMPLAIN_EVERY = 30 * SECOND
_MOST_LISTINGS = 2
_MOST_REMEMBERED_EPOCHS = 16

Staged = dict[str, Tables]  # by epoch: what its listing has brought so far


def remember(entries: dict[str, int], key: str, ts: int) -> None:
    entries[key] = ts
    if len(entries) > _MOST_REMEMBERED_EPOCHS:
        del entries[min(entries, key=lambda name: (entries[name], name))]


def complain(link: Link, out: Output, code: str, reason: str, once: bool = False) -> None:
    key = f"{out.epoch} {code}"
    last = link.complaints.get(key)
    # Listing again soon would only meet the same error.
    every = min(HOUR // 2, COMPLAIN_EVERY << min(max(0, link.trips - 1), 10))
    if last is None or not (once or 0 <= out.ts - last < every):
        remember(link.complaints, key, out.ts)
        if code == "relist":
            out.ask_for_listing(reason)
        else:
            out.reject(code, reason)


def report_gap(link: Link, out: Output, expected: int) -> None:
    reason = f"records {expected} to {out.seq - 1} of epoch {out.epoch} are missing"
    out.reject("gap", reason)
    complain(link, out, "relist", reason)


def report_stranger(link: Link, record: Json, out: Output) -> None:
    code, source = (
        ("recording_refused", "a recording") if record.get("recording") else ("cluster_mismatch", "another cluster")
    )
    reason = f"{out.cluster} is the cluster with kube-system UID {link.uid}; {source} uses its name"
    complain(link, out, code, reason, once=True)


def note_config(link: Link, epoch: str, config: Json) -> None:
    read = LoggedConfig.model_validate(config)
    link.configs[epoch] = digest(read.model_dump(exclude={"pools": {"__all__": {"paused"}}}))
    link.live_pools[epoch] = sorted(name for name, rules in read.pools.items() if rules.live)
    if len(link.configs) > _MOST_REMEMBERED_EPOCHS:
        oldest = next(other for other in link.configs if other != link.epoch)
        del link.configs[oldest], link.live_pools[oldest]


def compare_config(link: Link, record: Json, now: int, out: Output) -> None:
    if "config" in record:
        note_config(link, out.epoch, record["config"])
    own, theirs = link.configs.get(link.epoch), link.configs.get(out.epoch)
    if own and theirs and own != theirs and link.whole and not link.recording:
        link.rival_heard = now
        reason = f"the watcher of epoch {out.epoch} has another config than the one in use, and is not followed"
        complain(link, out, "second_watcher", reason, once=True)


def hear_rival(link: Link, config: LoggedConfig, out: Output) -> None:
    if out.epoch not in link.rivals:
        remember(link.rivals, out.epoch, out.ts)
    if not link.whole:
        complain(link, out, "relist", "the engine holds no whole view of the cluster")
    elif abs(out.ts - link.rivals.get(out.epoch, out.ts)) > TAKEOVER_AFTER:
        complain(link, out, "relist", "the watcher that the engine followed is silent or cut off")
    elif {*link.live_pools.get(out.epoch, ())} > {name for name, own in config.pools.items() if own.live}:
        complain(link, out, "relist", "the watcher that the engine followed has fewer live pools")


def begin(link: Link, staged: Staged, record: Json) -> None:
    if len(staged) >= _MOST_LISTINGS:
        drop(link, staged, min(staged, key=lambda epoch: (link.listings[epoch].ts, epoch)))
    config = LoggedConfig.model_validate(record["config"])
    note_config(link, record["epoch"], record["config"])
    staged[record["epoch"]] = Tables(config.policy.expendable_cutoff)
    link.listings[record["epoch"]] = Listing(record["seq"] + 1, record["ts"], record["config"])


def drop(link: Link, staged: Staged, epoch: str) -> None:
    staged.pop(epoch, None)
    link.listings.pop(epoch, None)


def add(link: Link, staged: Staged, record: Json, out: Output) -> bool:
    """Returns whether this record makes its listing whole."""
    epoch, listing = record["epoch"], link.listings[record["epoch"]]
    if record["seq"] > listing.next_seq:
        drop(link, staged, epoch)
        report_gap(link, out, listing.next_seq)
    elif record["seq"] == listing.next_seq:
        listing.next_seq, listing.ts = listing.next_seq + 1, record["ts"]
        staged[epoch].apply(record.get("changes", ()))
        return bool(record["type"] == "end")
    return False
