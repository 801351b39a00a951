"""Which pools may not be acted on for now."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from pipeline.model.base import Json, some
from pipeline.model.events import Event

EVERY = "*"


class Switch(NamedTuple):
    """A pause or a resume, of the fleet, a cluster or a pool."""

    cluster: str
    pool: str
    paused: bool
    ts: int
    until: int | None
    by: str

    @property
    def key(self) -> str:
        return f"pause {self.cluster} {self.pool}"

    def as_json(self) -> Json:
        return {"schema": 1, "kind": "pause", **self._asdict()}

    @classmethod
    def read(cls, entry: Json) -> Switch:
        until = entry["until"] and int(entry["until"])
        return cls(
            str(entry["cluster"]), str(entry["pool"]), bool(entry["paused"]), int(entry["ts"]), until, str(entry["by"])
        )


class Pauses:
    def __init__(self) -> None:
        self._switches: dict[str, Switch] = {}

    def add(self, switch: Switch) -> None:
        # A new dict, because other threads read this one. Its order is that of arrival, not of people's clocks.
        self._switches = {key: old for key, old in self._switches.items() if key != switch.key} | {switch.key: switch}

    def deciding(self, cluster: str, pool: str, now: int) -> Switch | None:
        """The last switch that covers the pool and has not run out."""
        for switch in reversed(self._switches.values()):
            if switch.cluster in (EVERY, cluster) and switch.pool in (EVERY, pool) and now < (switch.until or now + 1):
                return switch
        return None

    def is_paused(self, cluster: str, pool: str, now: int) -> bool:
        switch = self.deciding(cluster, pool, now)
        return switch is not None and switch.paused


def roster(cluster: str, pools: Iterable[str]) -> Json:
    """The names that a pause can mean."""
    return {"schema": 1, "kind": "roster", "cluster": cluster, "pools": sorted(pools)}


def roster_of(event: Event) -> Json | None:
    if event["kind"] != "config" or event.get("truncated"):
        return None
    return roster(event["cluster"], event["config"].get("pools", ()))


def unknown_name(switch: Switch, pools_by_cluster: Mapping[str, list[str]]) -> str | None:
    """Why a switch would cover nothing."""
    clusters = [name for name in pools_by_cluster if switch.cluster in (EVERY, name)]
    pools = sorted({pool for name in clusters for pool in pools_by_cluster[name]})
    if not clusters:
        kind, name, known = "cluster", switch.cluster, sorted(pools_by_cluster)
    elif switch.pool != EVERY and switch.pool not in pools:
        kind, name, known = "configured pool", switch.pool, pools
    else:
        return None
    near = get_close_matches(name, known, 1)
    return f"there is no {kind} {name}; " + (
        f"did you mean {near[0]}?" if near else f"known are: {some(known, 10) or 'none'}."
    )


def describe_pause(pause: Json) -> str:
    """From the `pause` of a pool in the dashboard's API."""
    until = f"until {pause['until'][:16].replace('T', ' ')} UTC" if pause["until"] else "until someone resumes it"
    return f"paused by {pause['by']} {until}"
