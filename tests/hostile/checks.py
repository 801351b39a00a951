"""What must hold after every step, and at the end. Each check asks the simulated world, never the engine."""

from collections import Counter

from pipeline.engine.decisions import REISSUE_AFTER
from pipeline.model.names import DRAINING, REMOVAL
from pipeline.model.times import MINUTE, SECOND, parse_time
from tests.hostile.apps import NAMESPACE, is_shunned, name_of, place_of
from tests.hostile.cloud import is_ready
from tests.hostile.mischief import PROTECTION

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
# The stated reason may trail the world by a round and an actuation.
LAG = 30 * SECOND
BOOT = 16 * MINUTE  # the default provision_timeout, and a little
FAIL_AFTER_SERVING = ("dies young", "drained young")
NEVER_WORK = ("cordoned", "dead on arrival", "never starts")


class Broken(BaseException):
    """No Exception, or the actuator would swallow one that is raised while it waits."""


class Checks:
    def __init__(self, cloud, apps, mischief):
        self._cloud, self._cluster, self._apps, self._mischief = cloud, cloud.cluster, apps, mischief
        self._diagnoses, self._decisions, self.pools = {}, {}, {}
        self._orders = []  # when, which pool, for which apps, and whether some nodes only lead to a zone
        self._wrong_since = {}
        self.seen = Counter()

    # No node that a pod or a volume needs is removed.

    def _needs(self, node):
        """By the code that would state it."""
        labels, name = node["metadata"]["labels"], name_of(node)
        bound = [pv for pv in self._cluster.all("persistentvolumes") if "claimRef" in pv["spec"]]
        unbound = [c for c in self._cluster.all("persistentvolumeclaims") if "volumeName" not in c["spec"]]
        found = {
            "control_plane": CONTROL_PLANE in labels,
            "local_volume": any(
                place_of(pv) in labels.items() and pv["spec"]["storageClassName"] != "zonal" for pv in bound
            ),
            "claim_provisioning": any(name in claim["metadata"].get("annotations", {}).values() for claim in unbound),
        }
        return {code for code, holds in found.items() if holds}

    def _is_empty(self, node):
        return all(
            not is_ready(node) and "deletionTimestamp" in p["metadata"] for p in self._apps.pods_on(name_of(node))
        )

    def see_deletion(self, machine):
        self.seen["deleted"] += 1
        node = self._cluster.get("nodes", machine.name)
        if node and (self._needs(node) or not self._is_empty(node)):
            raise Broken(f"{machine.name} was removed, though it is needed: {self._needs(node) or 'by a pod'}")

    # No decision repeats faster than it is reissued.

    def see_event(self, event):
        if event["kind"] == "rejected":
            raise Broken(f"the engine rejected a record: {event['reason']}")
        if event["kind"] == "diagnosis":
            self._diagnoses[event["subject"]] = event
            self.seen[f"pod: {event['code']}"] += event["pending"]
        elif event["kind"] == "decision":
            self._see_decision(event)
        elif event["kind"] == "drain":
            self.seen[f"drain: {event['code']}"] += 1

    def _see_decision(self, event):
        same = ("action", "current", "target", "remove", "withdraw", "code", "apply", "upcoming", "kept")
        # A node that came and went in between is a new cause.
        content, now = [self._cloud.registrations, *map(event.get, same)], parse_time(event["ts"])
        last_content, last_time = self._decisions.get(event["pool"], (None, 0))
        self._decisions[event["pool"]] = content, now
        if content == last_content and now - last_time < REISSUE_AFTER:
            raise Broken(f"the decision for {event['pool']} came again at once: {event['reason']}")
        buyers = {g["owner"].rpartition("/")[2] for g in event["groups"] if g["verdict"] == "needs_node"}
        # A group that is held may still use room on nodes that others need.
        told = (own for own in self._diagnoses.values() if own["pending"] and own["code"] == "purchase_failed")
        held = {own["owner"].rpartition("/")[2] for own in told}
        buyers = {app for app in buyers if app not in held or self._has_a_group_for_each_pod(app)} or buyers
        if event["apply"] and buyers:
            self._orders.append(
                (self._cluster.now, event["pool"], buyers, "reaching the right zone" in event["reason"])
            )

    # No group has more than three useless nodes.

    def _order_of(self, machine):
        own = (order for order in reversed(self._orders) if order[1] == machine.pool.name)
        return next((order for order in own if 0 <= machine.launched - order[0] <= LAG), None)

    def _has_a_group_for_each_pod(self, name):
        return self._apps.apps[name].storage in ("zonal", "local")

    def _last_success(self, app):
        """The first node to fail only after it has served looks like one. The next such node must not."""
        first_served = {node: at for at, own, node in reversed(self._apps.bindings) if own == app.name}
        since, is_warned = 0, False
        for machine in (machine for machine in self._cloud.launched if machine.name in first_served):
            if not machine.defect:
                since, is_warned = max(since, machine.launched), False
            elif machine.defect == "cordoned":  # Someone has mended it.
                since = max(since, first_served[machine.name] - 1)
            elif machine.defect in FAIL_AFTER_SERVING and not is_warned:
                since, is_warned = max(since, machine.launched - 1), True
        return since

    def _useless_nodes(self):
        """Since the group's last success.

        What was ordered before any failure could show counts as one node, as does an order that had to reach a zone.
        """
        for app in (app for app in self._apps.apps.values() if not self._has_a_group_for_each_pod(app.name)):
            since = self._last_success(app)
            useless = [
                machine
                for machine in self._cloud.machines.values()
                if machine.registered and machine.launched > since and self._is_useless(machine, app)
                if (order := self._order_of(machine)) and app.name in order[2]
            ]
            blind = [m for m in useless if m.launched < useless[0].registered + self._time_to_show(useless[0])]
            later = [(machine, self._order_of(machine)) for machine in useless[len(blind) :]]
            if len({order[0] if order[3] else machine.name for machine, order in later}) > 2:
                yield app.name, f"{app.name} has the useless nodes {[machine.name for machine in useless]}"

    @staticmethod
    def _time_to_show(machine):
        return BOOT + 2 * MINUTE if machine.defect in ("never starts", "no device") else 4 * MINUTE

    def _is_useless(self, machine, app):
        node, defect = self._cluster.get("nodes", machine.name), machine.defect
        if node is None or (self._apps.pods_on(machine.name) and is_ready(node)) or "local_volume" in self._needs(node):
            return False
        if defect in ("cordoned", "drained young"):
            return bool(node["spec"].get("unschedulable"))
        if defect in ("unlabelled", "half labelled"):
            # One that has served other pods was of use, though they may have left since.
            has_served = any(name == machine.name for _, _, name in self._apps.bindings)
            return not (has_served or app.selector.keys() <= node["metadata"]["labels"].keys())
        is_too_small = defect == "smaller" and app.millicores > 500 * machine.pool.cpu
        return is_too_small or defect in (*NEVER_WORK, "dies young") or (defect == "no device" and app.gpus > 0)

    # Every pod that waits, and every idle node that stays, has a true stated reason.

    def _could_be_known(self, pool, app):
        """Not if the config is silent on a label, and every node that the pool ever gave has lacked it."""
        given = [machine for machine in self._cloud.launched if machine.pool is pool and machine.registered]
        hidden = given and all(machine.defect in ("half labelled", "unlabelled") for machine in given)
        declared = pool.rules.get("template", {}).get("labels", {})
        return not (hidden and app.selector.keys() & pool.labels.keys() - declared.keys())

    def _pools_that_fit(self, pod):
        return [
            pool.name
            for pool in self._cloud.pools.values()
            if self._could_be_known(pool, self._apps.app_of(pod))
            if any(not self._apps.refusal(pod, self._cloud.fresh_node(pool, z), pool.has_disk) for z in pool.zones)
        ]

    def _is_growing(self, pool):
        machines = self._cloud.of(pool)
        return any(self._cluster.now - (machine.registered or machine.launched) < 2 * BOOT for machine in machines)

    def _is_true_of_pod(self, told, pod):
        verdict, code, pool = told["verdict"], told["code"], told["pool"]
        if verdict == "unfixable":
            return not self._pools_that_fit(pod)
        if verdict == "unknown":
            return False
        if pool and pool not in self._cloud.pools:
            return True  # It is advice for a pool that someone made up with a label.
        if verdict in ("needs_node", "waiting_for_node") or code == "second_wave":
            return any(map(self._is_growing, self._cloud.pools)) or pool in self._mischief.troubled
        if code == "max":
            return len(self._cloud.of(pool)) >= self._cloud.pools[pool].config()["max"]
        if code == "checking_purchase" and self._is_growing(pool):
            return True
        if code in ("backoff", "purchase_failed", "checking_purchase"):
            return bool(self._mischief.troubled) or self._was_guessed_wrong(pod)
        if code == "outage":
            return sum(not is_ready(node) for node in self._cluster.all("nodes")) > 3
        return False

    def _was_guessed_wrong(self, pod):
        """A pool that is known only from the config may turn out not to suit a pod."""
        declared = {pool.name for pool in self._cloud.pools.values() if not pool.first_nodes}
        return any(pool in declared and self._apps.app_of(pod).name in apps for _, pool, apps, _ in self._orders)

    def _untrue_verdicts(self):
        for pod in self._apps.pending():
            told = self._diagnoses.get(f"pod/{NAMESPACE}/{name_of(pod)}")
            if not self._apps.is_provisioning(pod) and not (
                told and told["pending"] and self._is_true_of_pod(told, pod)
            ):
                yield (
                    pod["metadata"]["uid"],
                    f"{name_of(pod)} waits, and is told: {told and (told['code'], told['reason'])}",
                )

    def _is_true_of_node(self, code, node, pool):
        labels, now = node["metadata"]["labels"], self._cluster.now
        # As it would be once its taints and its dying pods are gone.
        recovered = node | {"spec": {"taints": []}, "metadata": node["metadata"] | {"name": "recovered"}}
        facts = {
            "protected": PROTECTION in node["metadata"].get("annotations", {}),
            "cordoned": node["spec"].get("unschedulable"),
            "mislabelled": labels.get(self._cloud.provider.pool_keys[0]) != pool["pool"],
            "min": pool["current"] - len(pool["remove"]) <= self._cloud.pools[pool["pool"]].rules.get("min", 0),
            "pinned_pod": any(not self._apps.refusal(pod, recovered) for pod in self._apps.pending()),
            "planned": self._apps.pending(),
            "checking_purchase": self._apps.pending(),
            "outage": sum(not is_ready(own) for own in self._cluster.all("nodes")) > 3,
            "pool_growing": self._is_growing(pool["pool"]) or pool["pool"] in self._mischief.troubled,
            "pool_grew": any(
                m.pool.name == pool["pool"] and now - (m.registered or m.launched) < BOOT for m in self._cloud.launched
            ),
            "removal_refused": pool["pool"] in self._mischief.troubled,
            "awaits_moves": any(map(is_shunned, self._cluster.all("nodes"))) or self._apps.pending(),
            "not_due": True,  # how long this lasts is checked at the end
            "next_round": len(pool["remove"]) == 10,
        }
        return code in self._needs(node) or bool(facts.get(code))

    def _untrue_stays(self):
        stated = {entry["node"]: (entry["code"], pool) for pool in self.pools.values() for entry in pool["kept"]}
        going = {name for pool in self.pools.values() for name in pool["remove"]}
        for node in self._cluster.all("nodes"):
            name, machine = name_of(node), self._cloud.machines.get(name_of(node))
            if (
                not machine
                or name in going
                or not self._is_empty(node)
                or self._cluster.now - machine.registered < BOOT
            ):
                continue
            if name in stated and stated[name][1]["pool"] not in self._cloud.pools:
                continue  # Someone has put it into a pool that is in dry run.
            if (
                name not in stated
                and node["metadata"]["labels"].get(self._cloud.provider.pool_keys[0]) != machine.pool.name
            ):
                continue  # It is in no pool, which `doctor` reports.
            if name not in stated or not self._is_true_of_node(stated[name][0], node, stated[name][1]):
                yield name, f"{name} is empty, and stays because of: {stated.get(name, ['nothing'])[0]}"

    def after_step(self):
        now = self._cluster.now
        wrong = dict([*self._useless_nodes(), *self._untrue_verdicts(), *self._untrue_stays()])
        self._wrong_since = {subject: self._wrong_since.get(subject, now) for subject in wrong}
        for subject, since in self._wrong_since.items():
            if now - since > LAG:
                raise Broken(wrong[subject])

    @property
    def has_doubts(self):
        return bool(self._wrong_since)

    @property
    def waits_for_a_hold(self):
        told = (self._diagnoses.get(f"pod/{NAMESPACE}/{name_of(pod)}", {}) for pod in self._apps.pending())
        return any(own.get("code") == "purchase_failed" for own in told)

    def at_end(self):
        """Every fixable pod has bound, and the pools hold only what the load needs."""
        if stuck := [name_of(pod) for pod in self._apps.pending() if self._pools_that_fit(pod)]:
            told = self._diagnoses[f"pod/{NAMESPACE}/{stuck[0]}"]
            raise Broken(f"{stuck} never bound: {told['code']}: {told['reason']}")
        for name, pool in self._cloud.pools.items():
            # A machine that someone else asked for, and that never joined, shows only at the next scale-up.
            lost = [machine for machine in self._cloud.of(name) if not machine.registered]
            if any(map(self._order_of, lost)):
                raise Broken(f"{name} pays for a machine that is no node: {lost}")
            nodes = [self._cluster.get("nodes", machine.name) for machine in self._cloud.of(name) if machine.registered]
            if any(taint["key"] in (REMOVAL, DRAINING) for node in nodes for taint in node["spec"]["taints"]):
                raise Broken(f"a node of {name} still has our taint")
            spare = [name_of(node) for node in nodes if self._is_empty(node) and not self._needs(node)]
            if spare and len(nodes) > pool.rules.get("min", 0):
                raise Broken(f"{spare} are still there: {self.pools[name]['kept']}")
