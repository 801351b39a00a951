"""A cluster in which pods only come and go needs few rounds, and reacts as fast as any."""

from pipeline.model.times import SECOND
from tests.builders import Lab, live, node, pod


class Counting(Lab):
    rounds = 0

    def feed(self, *records):
        for data in records:
            self.events += (step := self.shard.fold(self.name, data)).out.events
            self.rounds += step.plan is not None


def calm_lab():
    lab = Counting(
        node("a"), node("b"), pod("one", cpu="3", on="a"), pod("two", cpu="3", on="b"), pools={"general": live()}
    )
    lab.wait(60 * SECOND)
    lab.rounds = 0
    return lab


def test_pods_that_come_and_go_earn_a_round_every_five_seconds():
    lab = calm_lab()
    for number in range(30):
        lab.put(pod(f"small-{number}", cpu="1m", on="a"))
    assert 6 <= lab.rounds <= 8


def test_a_refused_pod_and_an_emptied_node_are_seen_at_once():
    lab = calm_lab()
    lab.put(pod("small", cpu="1m", on="a"))
    lab.put(pod("large", cpu="3"))
    assert lab.decision()["action"] == "scale_up"
    lab = calm_lab()
    lab.put(pod("small", cpu="1m", on="a"))
    lab.delete("Pod", "two")
    assert (lab.rounds, lab.plan().pools["general"].idle) == (2, ["b"])
