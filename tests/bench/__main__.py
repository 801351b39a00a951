"""usage: python -m tests.bench SEED [PART...]"""

import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from pipeline.engine import tune_collector
from tests.bench import agents, dashboard, dump, fleet, growth, packing, reaction, report, rounds, savings, watcher
from tests.stack.kafka import Kafka

tune_collector()
seed = int(sys.argv[1])
with ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    kafka = cache(lambda: stack.enter_context(Kafka(folder)))
    parts = {
        "start": lambda: growth.start_up(folder),
        "dump": lambda: dump.run(folder, seed),
        "packing": lambda: packing.run(seed),
        "rounds": rounds.run,
        "savings": lambda: savings.run(seed),
        "growth": lambda: growth.run(folder, seed),
        "watcher": lambda: watcher.run(kafka(), folder, seed),
        "agents": lambda: agents.throughput(kafka(), folder, seed),
        "takeover": lambda: agents.takeover_and_burst(kafka(), folder, seed),
        "reaction": lambda: reaction.run(kafka(), folder, seed),
        "dashboard": lambda: dashboard.run(kafka(), folder, seed),
        "fleet": lambda: fleet.run(kafka(), folder, seed),
    }
    for name in sys.argv[2:] or parts:
        parts[name]()
sys.exit(f"Missed: {', '.join(report.missed)}" if report.missed else 0)
