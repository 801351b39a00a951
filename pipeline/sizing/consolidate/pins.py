"""Which running pods must stay where they are, and why. The actuator asks `lasting_pin` again, of the live pod."""

from pipeline.model.base import Json
from pipeline.model.names import DRAINING, KUEUE_POD_SET
from pipeline.model.objects import Shape
from pipeline.model.selectors import Taint, read_selector, selects
from pipeline.model.storage import place_labels
from pipeline.model.tables import OWNER, Tables
from pipeline.sizing.shrink.anchors import Stay

# These also hold for a moment after each move, until the new pod is Ready. A drain waits for them to pass.
PASSING = ("budget", "only_replica", "replicas_unready")
FINITE = "finite_work"

_OUR_TAINT = Taint(DRAINING, "", "PreferNoSchedule")


def _who(shape: Shape) -> str:
    return shape.owner_name or f"a pod in {shape.namespace}"


def is_replaced(shape: Shape) -> bool:
    return bool(shape.owner) and not shape.moving.get("uncontrolled")


def lasting_pin(shape: Shape) -> Stay | None:
    """What follows from the pod alone."""
    moving = shape.moving
    if shape.protected:
        return Stay("protected", f"an annotation protects {_who(shape)}")
    if shape.broken or "unreadable" in moving.get("preferences", ()):
        return Stay("set_aside", f"{_who(shape)} cannot be read")
    if "scheduler" in moving:
        return Stay("other_scheduler", f"{_who(shape)} has the scheduler {moving['scheduler']}")
    if shape.rules.node.tolerations and any(own.tolerates(_OUR_TAINT) for own in shape.rules.node.tolerations):
        return Stay("tolerates_all", f"{_who(shape)} tolerates every taint, and so would come back")
    if "safe_to_evict" in moving:
        return None
    if not is_replaced(shape):
        return Stay("no_controller", f"{_who(shape)} has no controller to replace it")
    if (
        shape.workload
        or shape.gang
        or KUEUE_POD_SET in shape.labels
        or (shape.owner and shape.owner["kind"].endswith("Job"))
    ):
        return Stay(FINITE, f"{_who(shape)} is a job that has not ended")
    if "scratch" in moving:
        return Stay("local_storage", f"{_who(shape)} has a {moving['scratch']} volume")
    return None


class Pins:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._known = tables, dict[Shape, Stay | None]()
        self._by_namespace: dict[str, list[Json]] = {}
        for key, budget in tables.objects["PodDisruptionBudget"].items():
            self._by_namespace.setdefault(key.partition("/")[0], []).append(budget)
        self._budgets: dict[str, dict[Shape, list[Json]]] = {}
        refused = (shape for shape, _, message, _ in tables.cohorts if message is not None)
        self._refused = {shape.owner["uid"] for shape in refused if shape.owner}
        self._unreadable = {
            key.partition("/")[0]: key for kind, key in tables.stand_ins if kind == "PodDisruptionBudget"
        }

    def budgets_of(self, shape: Shape) -> list[Json]:
        if shape.namespace not in self._budgets:
            found = self._budgets[shape.namespace] = {}
            for budget in sorted(self._by_namespace.get(shape.namespace, ()), key=lambda budget: budget["key"]):
                selector = None if budget["selector"] is None else read_selector(budget["selector"])
                for own in self._tables.shape_index.candidates(selector):
                    if own.namespace == shape.namespace and selects(selector, own.labels):
                        found.setdefault(own, []).append(budget)
        return self._budgets[shape.namespace].get(shape, [])

    def replicas(self, shape: Shape) -> tuple[int, int]:
        """Its controller's live pods, and how many of them are not Ready."""
        shapes = self._tables.shape_index.having(OWNER, shape.owner["uid"]) if shape.owner else None
        live = unready = 0
        for own in shapes or (shape,):
            live, unready = live + own.pods - own.ended, unready + own.unready
        return live, unready

    def allowance(self, shape: Shape) -> tuple[str, int]:
        """How many more of such pods may be down at once, and the name of what they share that limit under."""
        if budgets := self.budgets_of(shape):
            return budgets[0]["key"], budgets[0]["allowed"]
        live, unready = self.replicas(shape)
        return shape.owner["uid"] if shape.owner else shape.id, max(1, live // 4) - unready

    def of(self, shape: Shape) -> Stay | None:
        if shape not in self._known:
            self._known[shape] = lasting_pin(shape) or self._by_volumes(shape) or self._by_others(shape)
        return self._known[shape]

    def _by_volumes(self, shape: Shape) -> Stay | None:
        storage = self._tables.storage
        for key in (f"{shape.namespace}/{name}" for name in shape.claims):
            claim = storage.claims.get(key)
            if claim is None or (volume := storage.volumes.get(claim["volume"])) is None:
                return Stay("unknown_volume", f"{_who(shape)} has the claim {key}, whose volume is not known")
            if volume.get("local") or self._is_on_one_node(volume):
                return Stay("local_volume", f"{_who(shape)} has the local volume {volume['key']}")
            if "ReadWriteOncePod" in claim.get("modes", ()) and (shape.owner or {}).get("kind") != "StatefulSet":
                return Stay("local_volume", f"a new pod of {_who(shape)} would wait for the old one's claim {key}")
        return None

    def _is_on_one_node(self, volume: Json) -> bool:
        """Where a driver names the node in another way, the pod is simply found to fit nowhere else."""
        return any(value in self._tables.nodes for _, value in place_labels(volume))

    def _by_others(self, shape: Shape) -> Stay | None:
        namespaces = self._tables.objects["Namespace"]
        followers = (
            own for term, shapes in self._tables.attracting.items() if term.matches(shape, namespaces) for own in shapes
        )
        if others := [_who(own) for own in followers if own.nodes and own.owner_name != shape.owner_name]:
            return Stay("has_followers", f"{min(others)} must run beside {_who(shape)}")
        if shape.owner and shape.owner["uid"] in self._refused:
            return Stay("replicas_pending", f"{_who(shape)} has a pod that the scheduler refuses")
        if shape.namespace in self._unreadable:
            return Stay("set_aside", f"budget {self._unreadable[shape.namespace]} cannot be read")
        if budgets := self.budgets_of(shape):
            if len(budgets) > 1:
                names = f"{budgets[0]['key']} and {budgets[1]['key']}"
                return Stay("two_budgets", f"the budgets {names} cover the same pods, which then cannot be evicted")
            return None if budgets[0]["allowed"] else Stay("budget", f"budget {budgets[0]['key']} allows no disruption")
        if "safe_to_evict" in shape.moving:
            return None
        if shape.namespace == "kube-system":
            return Stay("kube_system", f"{_who(shape)} is in kube-system, and has no budget")
        live, unready = self.replicas(shape)
        if live - unready <= 1:
            return Stay("only_replica", f"{_who(shape)} has no other Ready replica, and no budget")
        if unready >= max(1, live // 4):
            return Stay(
                "replicas_unready", f"{_who(shape)} has {unready} of {live} pods that are not Ready, and no budget"
            )
        return None
