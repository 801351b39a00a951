import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.diagnose.message_rules import CLASSES
from pipeline.diagnose.messages import classify_message
from tests.builders import fixture_lines

CASES = {
    "counted, with the preemption tail": (
        (
            "0/5 nodes are available: 2 Insufficient example.com/fpga, 3 node(s) were "
            "unschedulable. preemption: 0/5 nodes are available: 5 x."
        ),
        5,
        [("InsufficientResource", 2, "example.com/fpga"), ("NodeUnschedulable", 3, None)],
    ),
    "counts last": (
        "No nodes are available that match all of the following predicates:: MatchNodeSelector (4), Too many pods (1).",
        None,
        [("NodeAffinitySelector", 4, None), ("InsufficientResource", 1, "pods")],
    ),
    "attempts are no nodes": (
        "Unschedulable request 'abc': node(s) didn't have free ports (9x); over quota (2x)",
        None,
        [("NoPorts", None, None), ("QueueQuota", None, None)],
    ),
    "translated resource": (
        "no nodes with enough resources were found: 6 node(s) didn't have enough resources: GPU memory.",
        None,
        [("InsufficientResource", 6, "gpu-memory")],
    ),
    "a name is never a phrase": (
        'persistentvolumeclaim "anti-affinity Insufficient cpu" not found',
        None,
        [("VolumeBinding", None, None)],
    ),
    "no nodes": ("0/0 nodes are available", 0, [("NoNodes", None, None)]),
    "unknown": ("the moon is in the wrong phase", None, [("Other", None, None)]),
    "blank": ("  ", None, []),
}


@pytest.mark.parametrize(("message", "total", "reasons"), CASES.values(), ids=list(CASES))
def test_message(message, total, reasons):
    found = classify_message(message)
    assert (found.total_nodes, [(r["class"], r["node_count"], r["resource"]) for r in found.reasons]) == (
        total,
        reasons,
    )
    assert all(reason["raw"] in message for reason in found.reasons)


def test_a_system_taint_tells_the_nodes_condition():
    text = (
        "0/2 nodes are available: 1 node(s) had untolerated taint {a: b:c}, 1 node(s) had "
        "untolerated taint {node.kubernetes.io/not-ready: }."
    )
    assert [(r["class"], r["taint_key"], r["taint_value"]) for r in classify_message(text).reasons] == [
        ("UntoleratedTaint", "a", "b:c"),
        ("NodeUnschedulable", "node.kubernetes.io/not-ready", None),
    ]


def test_real_schedulers_messages_are_known():
    found = [classify_message(case["message"]) for case in fixture_lines("scheduler") if case["message"]]
    assert all(message.reasons for message in found)
    assert {r["raw"] for message in found for r in message.reasons if r["class"] == "Other"} == {
        'nodeinfo not found for node name "gone"'
    }


PIECES = [
    "0/3 nodes are available: ",
    "Unschedulable request '",
    "':",
    "Insufficient ",
    "had taint ",
    "Max ",
    *'"{}(),.; 17\n',
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join))
def test_any_text_gets_known_classes(message):
    assert set(classify_message(message).classes) <= {*CLASSES, "Other"}


@pytest.mark.parametrize("piece", [*PIECES, "No nodes are available that match", ", 1", ". ", "1/"])
def test_a_megabyte_of_one_piece_is_answered(piece):
    assert classify_message(
        "1 a" + piece * (2**20 // len(piece) // (20 if "," in piece or ";" in piece else 1))
    ).total_nodes in (None, 3)
