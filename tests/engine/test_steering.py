"""A moved pod is steered away from a node that the scheduler likes, if a later pod needs that node's room."""

import pytest

from pipeline.model.times import MINUTE, SECOND
from tests.builders import Lab, live, node, pod
from tests.engine.test_consolidation import POLICY, SAFE, apply_marks, evicted, let_it_work, marks, replica


def encoder(name, on):
    return replica(name, on, "2", annotations=SAFE, requests={"memory": "1Gi"})


def two_shapes(on_b, pool_of_c="general"):
    """`a` runs a pod that needs CPU and one that needs memory. The second fits only `c`, and not beside the first."""
    cache = replica("cache-1", "a", "1", annotations=SAFE, requests={"memory": "7Gi"})
    on_c = pod("bare-c", "1500m", "c", requests={"memory": "8Gi"})
    objects = [node("a"), node("b"), node("c", pool_of_c), encoder("encoder-1", "a"), cache, *on_b, on_c]
    return Lab(*objects, policy=POLICY, pools={"general": live(), "other": live(consolidate=False)})


def bare(cpu):
    return pod("bare-b", cpu, "b", requests={"memory": "10Gi"})


DRAWN_TO_C = {
    "c is emptier": [bare("1900m")],
    "b is emptier, but by so little that the scheduler may not see it": [bare("1480m")],
}


@pytest.mark.parametrize("on_b", DRAWN_TO_C.values(), ids=list(DRAWN_TO_C))
def test_a_node_is_marked_while_it_could_draw_the_wrong_pod(on_b):
    lab = let_it_work(two_shapes(on_b))
    assert (marks(lab), evicted(lab)) == (["a", "c"], ["shop/encoder-1"])


def test_the_next_pod_waits_until_the_mark_is_off_its_node():
    lab = let_it_work(two_shapes([bare("1900m")]))
    lab.restart()
    lab.put(encoder("encoder-2", "b"))
    lab.delete("Pod", "encoder-1")
    lab.wait(20 * SECOND)
    assert ("a" in marks(lab), "c" in marks(lab), evicted(lab)) == (True, False, ["shop/encoder-1"])
    apply_marks(lab)
    lab.wait(5 * SECOND)
    assert evicted(lab) == ["shop/encoder-1", "shop/cache-1"]


def test_no_node_that_stays_is_marked_if_the_scheduler_will_choose_well():
    lab = let_it_work(two_shapes([bare("500m")]))
    assert (marks(lab), evicted(lab)[0]) == (["a"], "shop/encoder-1")


def test_no_plan_counts_on_marking_a_node_whose_pool_does_not_consolidate():
    assert not let_it_work(two_shapes([bare("1900m")], pool_of_c="other"), 10 * MINUTE).of("drain")
