"""Kubernetes quantities, without floats.

An *amount* is what the scheduler counts: millicores of CPU, whole units of anything else.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

NANO = 10**9
# 1 PiB. Thousands of such amounts still add up within the packer's 64-bit integers.
MAX_AMOUNT = 2**50

_QUANTITY = re.compile(
    r"\+?(?=\.?\d)(\d{0,2000})(?:\.(\d{0,2000}))?(?:[eE]([+-]?\d{1,19})|([KMGTPE]i|[numkMGTPE]))?", re.ASCII
)
_ACCELERATOR = re.compile(
    r"gpu|(?<![a-z])[tnxil]pu|fpga|accel|neuron|gaudi|ascend|/mig-|/(mlu|dcu|gcu|qaic)|(nvidia\.com|amd\.com|habana\.ai|xilinx\.com)/"
)
# The makers of accelerators sell network cards too.
_NETWORK_CARD = re.compile(r"rdma|sriov|roce|mlnx|hostdev|infiniband|nic\b")
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_LARGEST_POWER = 4100  # Beyond it, any digits give one nano or more than `MAX_AMOUNT`.
_BINARY = {suffix + "i": 1024**power for power, suffix in enumerate("KMGTPE", 1)}


@lru_cache(maxsize=16384)
def parse_nanos(text: str) -> int:
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text[:60]!r} is not a quantity; write it like 500m, 4 or 16Gi")
    whole, fraction, exponent, suffix = match.groups("")
    digits = int(whole + fraction) * _BINARY.get(suffix, 1)
    power = 9 - len(fraction) + int(exponent or _POWERS_OF_TEN.get(suffix, 0))
    power = max(-_LARGEST_POWER, min(power, _LARGEST_POWER))
    return int(digits * 10**power if power >= 0 else -(-digits // 10**-power))


def parse_resources(resources: Mapping[str, object] | None) -> dict[str, int]:
    return {name: parse_nanos(str(value)) for name, value in (resources or {}).items()}


def to_amounts(nanos: Mapping[str, int]) -> dict[str, int]:
    """Round up to amounts, in name order, leaving out zeros."""
    return {
        name: min(-(-value // (NANO // 1000 if name == "cpu" else NANO)), MAX_AMOUNT)
        for name, value in sorted(nanos.items())
        if value
    }


def format_amount(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        if amount and amount % 2**30 == 0:
            return f"{amount >> 30}Gi"
        if amount >= 2**20:
            return f"{amount >> 20}Mi"
    return str(amount)


def format_worth(cpus: float, monthly: float | None) -> str:
    """What some nodes are worth: money where prices are known."""
    return f"{round(cpus, 1):,g} CPUs" if monthly is None else f"{monthly:,.0f} a month"


def format_resource(resource: str, amount: int) -> str:
    return f"{format_amount(resource, amount)} {'CPU' if resource == 'cpu' else resource}"


def is_extended(resource: str) -> bool:
    """Whether Kubernetes calls this an extended resource."""
    return "/" in resource and "kubernetes.io/" not in resource


@lru_cache(maxsize=1024)
def is_accelerator(resource: str) -> bool:
    """Kubernetes has no mark for these, so the name must tell. Pod ENIs, FUSE and the like are plain resources."""
    name = resource.lower()
    return is_extended(name) and bool(_ACCELERATOR.search(name)) and not _NETWORK_CARD.search(name)


def count_accelerators(amounts: Iterable[tuple[str, int]]) -> int:
    return sum(amount for name, amount in amounts if is_accelerator(name))
