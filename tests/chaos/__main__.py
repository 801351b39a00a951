"""usage: python -m tests.chaos faults SEED COUNT | churn SEED MINUTES"""

import shutil
import sys
import tempfile
from pathlib import Path
from pprint import pprint

from tests.chaos.churn import run_churn
from tests.chaos.faults import FAULTS
from tests.chaos.run import run_chaos
from tests.stack.kafka import Kafka

mode, seed, amount = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
folder = Path(tempfile.mkdtemp(prefix="fleetscale-chaos-"))
print(f"Logs are in {folder}, which is kept if the run fails.", flush=True)
with Kafka(folder, brokers=3 if mode == "faults" else 1) as kafka:
    if mode == "faults":
        pprint(run_chaos(kafka, folder, seed, 20, list(FAULTS), amount - len(FAULTS), gap_seconds=3))
    else:
        run_churn(kafka, folder, seed, amount)
shutil.rmtree(folder)
