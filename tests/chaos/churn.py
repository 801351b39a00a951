"""Steady churn without faults, to see whether any role's memory grows."""

import re
import time
from pathlib import Path
from statistics import median

from tests.chaos.fleet import Fleet


def resident_mib(process):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.child.pid}/status").read_text())[1]) / 1024


def run_churn(kafka, folder, seed, minutes):
    with Fleet(kafka, folder, 20, seed, changes_per_second=0.5) as fleet:
        samples = {name: [] for name in fleet.roles}
        for _ in range(minutes * 12):
            time.sleep(5)
            for name, role in fleet.roles.items():
                samples[name].append(resident_mib(role))
        assert not fleet.exits, fleet.exits
        changes = sum(cluster.store.version for cluster in fleet.clusters.values())
    size = minutes * 3
    quarters = {
        name: [round(median(own[n * size : (n + 1) * size]), 1) for n in range(4)] for name, own in samples.items()
    }
    print(f"{changes} API writes; median MiB in each quarter: {quarters}")
    assert all(own[3] <= 1.05 * own[1] for own in quarters.values()), "a role's memory grew by over 5% after warming up"
