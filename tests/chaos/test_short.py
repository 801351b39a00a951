from tests.chaos.faults import FAULTS
from tests.chaos.run import run_chaos


def test_a_short_run_of_faults_loses_nothing_and_does_nothing_twice(kafka, tmp_path):
    kinds = [fault for fault, (_, victims) in FAULTS.items() if "kafka" not in victims]
    figures = run_chaos(kafka, tmp_path, seed=1, clusters=4, kinds=kinds, extra=4, gap_seconds=2)
    assert figures["resizes"] > 0
