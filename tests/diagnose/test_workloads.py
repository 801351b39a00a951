import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.diagnose.workloads import summarise_workload
from tests.builders import fixture_lines, workload
from tests.fuzzing import json_values, places_in

LABELLED = fixture_lines("workloads")
WRAP = "couldn't assign flavors to pod set main: "
WAITS = "insufficient unused quota for nvidia.com/gpu in flavor a100, 4 more needed"
NEVER = (
    "insufficient quota for cpu in flavor small, previously considered podsets requests (1) + "
    "current podset request (3500m) > maximum capacity (2)"
)


def test_summaries_equal_the_reference():
    for case in LABELLED:
        summary = summarise_workload(case["object"], case["tier"] == "diagnostic")
        assert (summary and {key: summary[key] for key in case["expected"]}) == case["expected"]


def test_every_waiting_workload_of_a_real_kueue_has_a_known_cause():
    real = [
        summarise_workload(case["object"])
        for case in LABELLED
        if "resourceVersion" in case["object"].get("metadata", {})
    ]
    causes = [summary["cause"]["code"] for summary in real if summary["phase"] in ("pending", "quota_reserved")]
    assert len(causes) > 100
    assert "unknown" not in causes


CAUSES = {
    WRAP + WAITS: {
        "code": "waiting_for_quota",
        "resource": "nvidia.com/gpu",
        "flavor": "a100",
        "amount": "4",
        "queue": "main",
    },
    WRAP + NEVER: {"code": "exceeds_quota", "resource": "cpu", "flavor": "small", "amount": "2500m"},
    f"{WRAP}{NEVER}, {WAITS}": {"code": "waiting_for_quota"},
    f"{WRAP}{WAITS}; {WRAP}{NEVER}": {"code": "exceeds_quota"},
    WRAP + "insufficient quota for memory in flavor x, request > maximum capacity (3Gi > 1Gi)": {
        "code": "exceeds_quota",
        "amount": "2Gi",
    },
    WRAP + "untolerated taint {spot true NoSchedule <nil>} in flavor spot": {
        "code": "no_matching_flavor",
        "flavor": "spot",
    },
    WRAP + 'topology "racks" allows to fit only 2 out of 4 pod(s)': {"code": "topology"},
    "LocalQueue nope doesn't exist": {"code": "queue_missing", "queue": "nope"},
    "ClusterQueue cq is inactive": {"code": "queue_stopped", "queue": "cq"},
    'Evicted due to AdmissionCheck in Retry state: "budget" (later)': {"code": "admission_check", "check": "budget"},
    "Preempted to accommodate a workload (UID: 1)": {"code": "preempted"},
    "Admission is gated by: example.com/review": {"code": "gated"},
    "something new": {"code": "unknown", "reason": "something new"},
}


@pytest.mark.parametrize(("message", "expected"), CAUSES.items())
def test_cause(message, expected):
    waiting = workload("train", 1) | {
        "status": {
            "conditions": [{"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": message}]
        }
    }
    assert expected.items() <= summarise_workload(waiting)["cause"].items()


def test_a_rejected_check_is_found_in_the_eviction():
    rejected = next(case["object"] for case in LABELLED if "DeactivatedDueToAdmissionCheck" in str(case["object"]))
    cause = summarise_workload(rejected)["cause"]
    assert (cause["code"], cause["check"]) == ("admission_check", "capacity")


@given(st.sampled_from(LABELLED), st.lists(st.tuples(st.integers(0, 999), json_values), min_size=1, max_size=8))
def test_no_malformed_workload_raises(case, edits):
    obj = copy.deepcopy(case["object"])
    for position, value in edits:
        places = list(places_in(obj))
        holder, key = places[position % len(places)]
        holder[key] = value
    summary = summarise_workload(obj)
    assert summary is None or summary["decision"] in ("held", "satisfied", "unsatisfied", "unknown")
