"""A bought node that does not help is a failed purchase, whatever the cause."""

import pytest

from pipeline.model.names import ZONE
from pipeline.model.times import DAY, HOUR, MINUTE, SECOND
from tests.builders import GPU, START, TEMPLATE, Lab, claim, cordoned, live, mounting, node, pod, pods, taint, volume

BUSY = [node("n0"), pod("busy", on="n0")]


class Shop:
    """Answers each decision at once, with nodes that `deliver` shapes."""

    def __init__(self, lab, deliver):
        self.lab, self.deliver, self.bought, self.most, self._answered = lab, deliver, [], 0, set()

    def run(self, duration):
        lab, end = self.lab, self.lab.ts + duration
        while lab.ts < end:
            for pool in lab.config["pools"]:
                if (decision := lab.decision(pool))["apply"] and decision["id"] not in self._answered:
                    self._answered.add(decision["id"])
                    self._answer(pool, decision)
            self.most = max(self.most, sum(("Node", name) in lab.objects for name in self.bought))
            lab.wait(20 * SECOND)
        return self

    def _answer(self, pool, decision):
        if decision["remove"]:
            self.lab.result(pool, code="removed", action="scale_down", removed=decision["remove"])
            self.lab.delete("Node", *decision["remove"])
            return
        self.lab.result(pool)
        for _ in range(decision["target"] - decision["current"]):
            self.bought.append(name := f"{pool}-{len(self.bought)}")
            self.deliver(self.lab, lambda **fields: node(name, pool, created=self.lab.ts, **fields))


def dies(lab, made):
    lab.put(made(ready="False"))
    lab.put(made(ready="Unknown"))


def takes_the_pod_and_then(lab, made, spoilt):
    lab.put(made(), pod("web", on=spoilt["metadata"]["name"]))
    lab.wait(MINUTE)
    lab.put(spoilt, pod("web"))


BAD_NODES = {
    "dies": dies,
    "cordoned": lambda lab, made: lab.put(cordoned(made())),
    "too small": lambda lab, made: lab.put(made(cpu="2")),
    "never Ready": lambda lab, made: lab.put(made(ready="False")),
    "drained": lambda lab, made: takes_the_pod_and_then(lab, made, cordoned(made())),
    "found unhealthy": lambda lab, made: takes_the_pod_and_then(lab, made, made(taints=taint("example.com/ill"))),
    "tainted at once": lambda lab, made: (lab.put(made()), lab.put(made(taints=taint("example.com/repair")))),
}


@pytest.mark.parametrize("idle_after", ["10m", "5s"])
@pytest.mark.parametrize("deliver", BAD_NODES.values(), ids=list(BAD_NODES))
def test_one_pod_costs_a_few_nodes_a_day_and_three_at_once(deliver, idle_after):
    lab = Lab(*BUSY, pod("web"), pools={"general": live(max=200)}, policy={"idle_after": idle_after})
    shop = Shop(lab, deliver).run(DAY)
    assert 3 <= len(shop.bought) <= 5
    assert (shop.most <= 3, lab.code("web"), lab.of("decision", code="outage")) == (True, "purchase_failed", [])


def test_a_declared_gpu_that_never_shows_is_not_bought_once_per_backoff():
    template = {"allocatable": TEMPLATE["allocatable"] | {GPU: "4"}}
    lab = Lab(pod("train", requests={GPU: "4"}), pools={"general": live(template=template)})
    assert len(Shop(lab, lambda lab, made: lab.put(made())).run(DAY).bought) == 5


def test_a_burst_of_dead_nodes_is_no_outage_and_the_next_pool_is_tried_with_one():
    lab = Lab(*pods("web", 6), pools={"general": live(priority=5), "fallback": live()})
    shop = Shop(lab, lambda lab, made: dies(lab, made) if "general" in str(made()) else lab.put(made(ready="False")))
    shop.run(2 * MINUTE)
    assert (lab.decision()["code"], lab.targets("fallback")) == ("backoff", [0, 1])
    lab.put(node(shop.bought[-1], "fallback", created=lab.ts), pod("web-0", on=shop.bought[-1]))
    assert lab.decision("fallback")["target"] == 6


def test_the_hold_lifts_when_a_pod_of_the_group_binds_there():
    lab = Lab(*BUSY, pod("web-0", cpu="3100m"), pools={"general": live()})
    lab.result("general")
    lab.put(node("n1", created=lab.ts), pod("web-0", cpu="3100m", message="1 pod group is not ready"))
    lab.wait(45 * SECOND)
    assert lab.decision()["code"] == "backoff"
    lab.put(pod("web-0", cpu="3100m", on="n1"))
    lab.wait(5 * SECOND)
    lab.put(*pods("api", 2, cpu="3100m"))
    assert lab.decision()["target"] == 4


def test_a_pool_that_gave_a_small_node_is_tried_again_and_recovers():
    lab = Lab(*BUSY, pod("web"), pools={"general": live()})
    shop = Shop(lab, BAD_NODES["too small"]).run(5 * MINUTE)
    shop.deliver = lambda lab, made: lab.put(made(), pod("web", on=shop.bought[-1]))
    shop.run(HOUR)
    assert (len(shop.bought), lab.decision()["target"]) == (2, 2)


def test_a_trial_is_one_node_however_far_the_pods_zone_is():
    crowded = [own for n in range(5) for own in (node(f"b{n}", zone="b"), pod(f"busy{n}", on=f"b{n}"))]
    lab = Lab(*crowded, pools={"general": live(max=50, zones=["a", "b"])})
    lab.put(node("small", zone="b", cpu="2", created=lab.ts))
    lab.put(pod("db", nodeSelector={ZONE: "b"}))
    assert (lab.decision()["target"], lab.code("db")) == (7, "trial_node")


def test_nodes_that_are_deleted_again_and_again_back_the_pool_off():
    lab = Lab(pod("web"), pools={"general": live()})
    shop = Shop(lab, lambda lab, made: (lab.put(made(ready="False")), lab.delete("Node", made()["metadata"]["name"])))
    assert (len(shop.run(4 * MINUTE).bought), lab.decision()["code"]) == (2, "backoff")


def unlabelled(name, **fields):
    made = node(name, **fields)
    del made["metadata"]["labels"]["pool"]
    return made


@pytest.mark.parametrize("changed", [unlabelled("n1"), node("n1", "quarantine")], ids=["removed", "changed"])
def test_a_node_whose_pool_label_is_edited_still_counts(changed):
    lab = Lab(*BUSY, node("n1"), pod("other", on="n1"), pools={"general": live()})
    lab.put(changed, pod("web"))
    assert lab.decision()["provider_size"] == 3
    lab.result("general")
    lab.wait(20 * SECOND)
    assert len(lab.of("decision", apply=True)) == 1


def test_a_node_that_was_unlabelled_from_the_start_is_found_by_the_providers_size():
    lab = Lab(*BUSY, unlabelled("n1"), pod("other", on="n1"), pod("web"), pools={"general": live()})
    lab.result("general", before=2, after=2)
    assert (lab.decision()["provider_size"], lab.decision()["apply"]) == (3, True)


def test_a_node_that_comes_without_its_label_meets_the_ask_and_stays():
    lab = Lab(*BUSY, pod("web"), pools={"general": live()})
    lab.result("general")
    lab.put(unlabelled("n1", created=lab.ts))
    lab.delete("Pod", "web")
    lab.wait(HOUR)
    assert (lab.of("decision", code="withdraw"), lab.kept()) == ([], {"n1": "mislabelled"})


def test_a_pod_that_binds_on_a_node_which_may_yet_die_like_the_last_does_not_lift_the_hold():
    lab = Lab(pod("web-0"), pools={"general": live()})
    lab.result("general")
    lab.put(node("n1", created=lab.ts), pod("web-0", on="n1"))
    lab.wait(2 * MINUTE)
    lab.put(node("n1", ready="Unknown"), *pods("api", 4))
    lab.wait(5 * MINUTE + 5 * SECOND)
    lab.result("general")
    lab.put(node("n2", created=lab.ts), pod("api-0", on="n2"))
    lab.wait(3 * MINUTE)
    assert lab.decision()["target"] == 2
    lab.wait(MINUTE + 10 * SECOND)
    assert lab.decision()["target"] == 5


def test_no_node_is_tried_for_a_pod_whose_volume_is_on_the_newest_node():
    key = "example.com/serial"
    nodes = [node("n1", labels={key: "7f"}), node("n2", labels={key: "9c"}, created=START - HOUR), pod("busy", on="n2")]
    pinned = [volume("pv", key, "9c"), claim("data", "pv"), pod("db", volumes=mounting("data"))]
    lab = Lab(*nodes, *pinned, pools={"general": live()})
    assert (lab.targets(), lab.verdict("db")) == ([2], "unfixable")


def test_a_retry_that_is_drained_counts_as_useless_although_its_pod_has_gone():
    def drained_and_not_needed(lab, made):
        lab.put(made())
        lab.put(pod("web", on=shop.bought[-1]))
        lab.delete("Pod", "web")
        lab.put(cordoned(made()))

    lab = Lab(*BUSY, pod("web"), pools={"general": live()})
    shop = Shop(lab, BAD_NODES["drained"]).run(MINUTE)
    shop.deliver = drained_and_not_needed
    shop.run(20 * MINUTE)
    (failure,) = lab.shard.clusters["lab"].memory.history.pools["general"].failures.values()
    assert failure.nodes == shop.bought == ["general-0", "general-1"]


@pytest.mark.parametrize("step", [0, 1], ids=["the same pod", "another each time"])
def test_a_pod_that_is_replaced_every_minute_does_not_earn_a_node_each_time(step):
    lab = Lab(pools={"general": live(max=40)})
    shop = Shop(lab, lambda lab, made: lab.put(made(cpu="2")))
    for number in range(120):
        lab.put(pod(f"job-{number}", cpu=f"{3000 + step * number}m"))
        shop.run(MINUTE)
        lab.delete("Pod", f"job-{number}")
        lab.wait(5 * SECOND)
    assert (shop.most <= 3, 2 <= len(shop.bought) <= 5) == (True, True), shop.bought


def test_no_more_is_bought_while_the_scheduler_fills_the_nodes_that_have_just_come():
    lab = Lab(*pods("web", 4, cpu="2"), pools={"general": live()})
    lab.result("general")
    lab.wait(MINUTE)
    nodes = [node(name, created=lab.ts) for name in "ab"]
    lab.put(*nodes, pod("other", cpu="1", on="a"), pod("web-0", cpu="2", on="a"))
    assert (lab.code("web-3"), lab.targets()) == ("nodes_filling", [2])
    lab.wait(11_000)
    assert lab.targets() == [2, 3]


@pytest.mark.parametrize(("apart", "code"), [(MINUTE, "outage"), (40 * MINUTE, "new_node")])
def test_only_nodes_that_die_together_are_an_outage(apart, code):
    lab = Lab(*(node(f"n{index}") for index in range(4)), pools={"general": live(scale_in=False)})
    for index in range(4):
        lab.put(node(f"n{index}", ready="Unknown"))
        lab.wait(apart)
    lab.put(pod("web-0"))
    assert lab.code("web-0") == code


def test_an_unlabelled_node_whose_pod_had_gone_counts_among_the_useless_ones():
    picky = {"nodeSelector": {"pool": "general"}}
    lab = Lab(*BUSY, pod("web-0", **picky), pools={"general": live()})
    lab.result("general")
    lab.delete("Pod", "web-0")
    lab.put(node("stray", pool="", created=lab.ts))
    lab.wait(HOUR)
    lab.put(*pods("web", 2, **picky))
    lab.result("general")
    lab.put(*(node(name, pool="", created=lab.ts) for name in ("second", "third")))
    lab.wait(20 * MINUTE)
    lab.put(node("stray", pool="quarantine", created=lab.ts))
    lab.wait(HOUR)
    assert max(lab.targets()) == len(lab.plan().pools["general"].pool.hosts)
    assert lab.code("web-0") == "purchase_failed"


def test_pods_that_a_wave_of_nodes_leaves_over_get_theirs_together():
    lab = Lab(*pods("web", 3), pools={"general": live()})
    lab.result("general")
    lab.put(pod("small-0", cpu="900m", created=lab.ts))
    lab.wait(MINUTE)
    lab.put(node("n1", created=lab.ts), pod("other", cpu="4", on="n1"))
    assert lab.targets() == [3]
    lab.wait(25 * SECOND)
    assert lab.targets() == [3, 4]
