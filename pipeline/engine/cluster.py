"""The fold over one cluster's log: `(state, record) -> events`, in three stages."""

from dataclasses import dataclass, field
from zlib import crc32

from pipeline.engine import containment, ledger, listings, metering, node_events, node_ledger
from pipeline.engine.decisions import emit_decisions, reopen_unanswered
from pipeline.engine.diagnoses import close_all, diagnose_pods, diagnose_workloads
from pipeline.engine.drains import emit_drains, see_drain_result
from pipeline.engine.gangs import answer_gangs
from pipeline.engine.memory import Link, Memory
from pipeline.engine.output import Output
from pipeline.model.base import Json, clip
from pipeline.model.config import LoggedConfig
from pipeline.model.events import Actuation, ConfigChange
from pipeline.model.names import is_essential
from pipeline.model.slim import digest
from pipeline.model.tables import Tables
from pipeline.model.times import HOUR, MINUTE, SECOND
from pipeline.sizing import Plan, size_cluster
from pipeline.sizing.cluster.history import NEVER, Clock
from pipeline.sizing.cluster.inventory import Inventory
from pipeline.sizing.consolidate.scene import Scene
from pipeline.sizing.consolidate.stage import Orders, consolidate

# Heartbeats come each second. A longer step is a silence or a clock that jumped, and counts as no time.
LONGEST_STEP = 5 * SECOND
ROUND_EVERY = SECOND
CALM_ROUND_EVERY = 5 * SECOND
CHEAP_ROUND = 25  # milliseconds
MOST_DIAGNOSES = 5000
_WORK_OF_AN_EVENT = 60
_CHURN = ("Pod", "Shape", "ReplicaSet")
_MOST_SET_ASIDE_EVENTS = 50  # for one record
_SET_ASIDE_FOR = HOUR
_FIRST_RETRY = 10 * SECOND
_LONGEST_RETRY = 10 * MINUTE


@dataclass
class Step:
    """One record on its way through the stages."""

    out: Output
    cluster: Cluster | None = None
    is_repeat: bool = False
    is_retirement: bool = False
    is_signed: bool = False
    is_refused: bool = False
    result: Actuation | None = None
    round_due: bool = False
    workloads: set[str] = field(default_factory=set)
    plan: Plan | None = None
    clock: Clock | None = None


def _changed_paths(old: object, new: object, path: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            p
            for key in sorted({*old, *new})
            for p in _changed_paths(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
        ]
    return [] if old == new else [path if isinstance(old, dict) or isinstance(new, dict) else f"{path}: {old} -> {new}"]


class Cluster:
    def __init__(self, name: str) -> None:
        self.name = name
        self.link, self.memory = Link(), Memory()
        self.config = LoggedConfig()
        self.tables = Tables(self.config.policy.expendable_cutoff)
        self.staged: dict[str, Tables] = {}
        self._inventory: Inventory | None = None

    @property
    def can_decide(self) -> bool:
        return self.link.whole and not any(map(is_essential, self.link.down))

    def apply(self, record: Json, step: Step) -> None:
        """The first stage: bring the tables up to date."""
        link, kind, epoch = self.link, record["type"], record["epoch"]
        if kind == "actuation":
            step.result = record["result"]
            self._see_result(record["result"], record["uid"])
        elif kind == "presence":
            if record["uid"] == link.uid:
                self.memory.actuator_seen = self.memory.now
        elif kind == "retire":
            close_all(self.memory, step.out)
            self._meter(step.out, is_last=True)
        elif kind == "trouble":
            link.trouble = clip(record.get("reason", ""))
        elif link.uid and record.get("uid") != link.uid:
            listings.report_stranger(link, record, step.out)
        elif epoch == link.epoch:
            self._follow(record, step)
        elif kind == "begin" and epoch not in self.staged:
            listings.begin(link, self.staged, record)
        elif epoch not in self.staged:
            listings.compare_config(link, record, self.memory.now, step.out)
            listings.hear_rival(link, self.config, step.out)
        elif listings.add(link, self.staged, record, step.out):
            if self._would_stop_acting(record):
                listings.drop(link, self.staged, epoch)  # It is asked to list again if the present watcher goes silent.
            else:
                self._take_over(record, step)

    def _would_stop_acting(self, record: Json) -> bool:
        """Whether a listing comes from a second watcher that would put a live pool into dry run."""
        if not self.can_decide or self.link.recording or abs(record["ts"] - self.link.ts) > LONGEST_STEP:
            return False
        pools = self.link.listings[record["epoch"]].config.get("pools", {})
        return any(rules.live and not pools.get(name, {}).get("live") for name, rules in self.config.pools.items())

    def _take_over(self, record: Json, step: Step) -> None:
        link, epoch = self.link, record["epoch"]
        if link.recording or record.get("recording"):
            # Nothing carries over into a recording, or out of one.
            self.memory, link.config = Memory(), {}
        is_first = self.memory.meter.start is None
        metering.pass_time(self.memory, record["ts"], is_seen=True, is_recording=False)
        old, self.tables, config = self.tables, self.staged[epoch], link.listings[epoch].config
        self.tables.newly_set_aside = [
            subject for subject in sorted(self.tables.set_aside) if subject not in old.set_aside
        ]
        listings.drop(link, self.staged, epoch)
        link.uid, link.recording, link.version = (
            record.get("uid"),
            bool(record.get("recording")),
            record.get("version", ""),
        )
        link.epoch, link.next_seq, link.ts = epoch, record["seq"] + 1, record["ts"]
        link.whole, link.down, link.rivals = True, [] if link.recording else ["watches are starting"], {}
        self._see_config(config, record.get("by"), step.out)
        self.tables.changed_nodes = {n: old.nodes.get(n) for n in (*self.tables.nodes, *self.memory.history.nodes)}
        self.tables.changed_workloads |= self.memory.workloads.keys()
        # The listing may come from a release that has mended what failed. The actuators of 0.1.0 report no presence.
        self.memory.history.excluded, self.memory.retry_at = {}, 0
        if self.memory.actuator_seen is None and link.version not in ("", "0.1.0"):
            self.memory.actuator_seen = self.memory.now
        self.memory.changed = self.memory.urgent = True
        self._inventory = None
        self._take_news(step, watched=False, is_first=is_first)

    def _follow(self, record: Json, step: Step) -> None:
        link, memory = self.link, self.memory
        if record["seq"] < link.next_seq:
            step.is_repeat = True
            return
        if not link.whole:
            listings.hear_rival(link, self.config, step.out)
            return
        if record["seq"] > link.next_seq:
            link.whole = False
            listings.report_gap(link, step.out, link.next_seq)
            return
        down, elapsed = record.get("down", []), record["ts"] - link.ts
        could_decide = self.can_decide
        link.next_seq, link.ts, link.down = link.next_seq + 1, record["ts"], down
        metering.pass_time(memory, link.ts, self.can_decide, link.recording)
        self._meter(step.out, is_last="last" in record)
        if self.can_decide:
            link.rivals, link.fresh_at, link.trouble = {}, link.ts, ""
            if could_decide and elapsed > 0 and (elapsed <= LONGEST_STEP or link.recording):
                memory.now += elapsed
                link.trips = link.trips if memory.now < link.tripped_at + HOUR else 0
            if down != memory.history.unwatched:
                memory.history.unwatched, memory.changed, memory.urgent = down, True, True
                memory.history.consolidation.forget_findings()
                self._inventory = None
        if "config" in record:
            listings.note_config(link, link.epoch, record["config"])
            self._see_config(record["config"], record.get("by"), step.out)
        if record.get("changes") or "config" in record:
            self.tables.apply(record.get("changes", ()))
            if memory.was_calm and self._is_calm() and all(own["kind"] in _CHURN for own in record.get("changes", ())):
                rest = min(CALM_ROUND_EVERY, self.config.policy.idle_after // 4)  # A short one asks for quick savings.
                memory.wake = min(memory.wake, memory.last_round + rest)
            else:
                memory.changed = True
            self._take_news(step, watched=not link.recording)
        may_size = self.can_decide and memory.now >= memory.retry_at and not record.get("more")
        step.round_due = may_size and (self._is_round_due() or "last" in record)

    def _is_calm(self) -> bool:
        """No pod waits, and no node is empty or being emptied. Pods that come and go then decide nothing urgent."""
        return not (self.tables.waiting or self.tables.unoccupied or self.memory.history.consolidation.run)

    def _meter(self, out: Output, is_last: bool) -> None:
        meter = self.memory.meter
        if is_last or metering.is_sample_due(meter, self.tables):
            metering.sample(meter, self.tables, self.memory.history, self.config)
        if is_last or metering.is_interval_over(meter):
            metering.close_interval(meter, out)

    def _take_news(self, step: Step, watched: bool, is_first: bool = False) -> None:
        """`is_first`: the cluster's first listing, whose nodes are no news."""
        tables, memory = self.tables, self.memory
        if tables.changed_nodes or tables.templates_changed:
            self._inventory = None
            clock = Clock(memory.now, self.link.ts)
            before = node_events.before_change(tables.changed_nodes, memory.history)
            node_ledger.see_nodes(memory.history, tables, self.config, tables.changed_nodes, clock, watched)
            if tables.changed_nodes:
                metering.count_nodes(memory.meter, memory.history)
            if not is_first:
                node_events.emit_node_events(before, tables, memory.history, self.config, memory.now, step.out)
        if node_ledger.see_occupied(memory.history, tables.occupied_nodes):
            self._inventory = None
        memory.urgent |= tables.newly_refused or (tables.gangs_changed and self.config.policy.answers_gangs)
        memory.urgent |= memory.history.consolidation.run is not None
        memory.history.consolidation.is_stale = True
        step.workloads = tables.changed_workloads
        for subject in tables.newly_set_aside[:_MOST_SET_ASIDE_EVENTS]:
            if cause := tables.set_aside.get(subject):
                step.out.reject("object_set_aside", f"{subject}: {cause}", subject)
        tables.forget_news()

    def _see_config(self, config: Json, by: str | None, out: Output) -> None:
        if config == self.link.config:
            return
        changed = _changed_paths(self.link.config, config) if self.link.config else []
        if self.link.config:
            metering.sample(self.memory.meter, self.tables, self.memory.history, self.config)  # at the old prices
        self.configure(config)
        event: ConfigChange = {
            **out.envelope(),
            "kind": "config",
            "revision": digest(config),
            "changed": changed,
            "by": by,
            "config": config,
        }
        out.emit(event)

    def configure(self, config: Json) -> None:
        pool_label = self.config.pool_label
        self.config, self.link.config = LoggedConfig.model_validate(config), config
        if self.tables.expendable_cutoff != self.config.policy.expendable_cutoff:
            old, self.tables = self.tables, Tables(self.config.policy.expendable_cutoff)
            self.tables.apply(old.as_changes())
            self.tables.newly_set_aside = old.newly_set_aside
        self.memory.history.consolidation.forget_findings()
        ledger.see_config(self.memory.history, self.config)
        node_ledger.see_membership(self.memory.history, self.tables, self.config, pool_label != self.config.pool_label)
        metering.count_nodes(self.memory.meter, self.memory.history)
        self.memory.changed = self.memory.urgent = True
        self._inventory = None

    def _see_result(self, result: Actuation, uid: str) -> None:
        memory = self.memory
        if uid == self.link.uid and memory.actuator_seen is not None:
            memory.actuator_seen = memory.now
        if uid == self.link.uid and result["action"] == "evict":
            see_drain_result(memory.history.consolidation, result, memory.now)
            memory.changed = True
        if uid != self.link.uid or result["pool"] is None or result["id"] in memory.results:
            return
        memory.results = [*memory.results[-63:], result["id"]]
        issued = memory.issued.get(result["pool"])
        latest = issued is not None and issued.id == result["decision"]
        if issued and latest and result["code"] not in ledger.PASSING:
            issued.awaits_result = False
        ledger.see_result(memory.history, self.tables, self.config, result, latest, memory.now)
        memory.changed = memory.urgent = True
        self._inventory = None

    def _is_round_due(self) -> bool:
        """A costly round earns a rest of twice its length, or of five times if no pod was refused since."""
        memory = self.memory
        rested, cost = memory.now - memory.last_round, memory.last_work // 1000
        if memory.urgent:
            return cost < CHEAP_ROUND or rested >= 2 * cost
        return rested >= max(ROUND_EVERY, 5 * cost) and (memory.changed or memory.now >= memory.wake)

    def inventory(self) -> Inventory:
        if self._inventory is None or self.memory.now >= self._inventory.expires:
            return Inventory(self.tables, self.config, self.memory.history, self.memory.now)
        return self._inventory

    def plan(self) -> Plan:
        """What a round would find now. It changes nothing."""
        memory = self.memory
        return size_cluster(
            self.tables, self.inventory(), self.config.policy, memory.history, Clock(memory.now, self.link.ts)
        )

    def size(self, step: Step) -> None:
        """The second stage: a round of sizing, and its decisions."""
        memory, history, policy = self.memory, self.memory.history, self.config.policy
        clock = step.clock = Clock(memory.now, self.link.ts)
        if history.excluded and clock.passed(memory.excluded_at, _SET_ASIDE_FOR):
            history.excluded, self._inventory = {}, None  # What it failed with may have changed.
        containment.forget_the_gone(history, self.tables)
        if node_ledger.adopt_unlabelled(history, self.tables, self.config, clock):
            self._inventory = None
        inventory = self.inventory()
        learnt = inventory is not self._inventory and ledger.see_inventory(history, inventory, memory.now)
        ledger.expire_asks(history, self.config, clock)
        reopened = reopen_unanswered(memory, clock)
        plan = step.plan = size_cluster(self.tables, inventory, policy, history, clock)
        forgot = ledger.see_plan(history, plan, self.config, memory.now)
        self._inventory = None if learnt or forgot else inventory
        emit_decisions(memory, self.link, plan, reopened, clock, step.out)
        answer_gangs(memory, self.link, plan, self.config, clock, step.out)
        # After a purchase, the next round finds the pods waiting for it, and starts its timeout.
        bought = not self.link.recording and any(p.new and p.pool.live for p in plan.pools.values())
        memory.changed, memory.urgent = (
            plan.unfinished or bought or bool(plan.purchases.failed_now or plan.purchases.lifted_now),
            False,
        )
        memory.last_round, memory.last_work = (
            memory.now,
            plan.work + 2 * len(self.tables.waiting) + 10 * len(plan.groups),
        )
        memory.wake = min(clock.wake, inventory.expires)
        keeps_room = any(rules.spare for rules in self.config.pools.values())
        memory.was_calm = self._is_calm() and not (plan.groups or plan.gangs or keeps_room)

    def scene(self, plan: Plan, clock: Clock | None = None) -> Scene:
        history = self.memory.history
        may_act = not (self.link.recording or history.is_snapshot)
        return Scene(plan, self.config.policy, history, clock or Clock(self.memory.now, self.link.ts), may_act)

    def _consolidate(self, plan: Plan, clock: Clock, out: Output) -> None:
        scene = self.scene(plan, clock)
        for name in self.tables.unoccupied.intersection(scene.state.run.go) if scene.state.run else ():
            self.memory.history.nodes[name].was_drained = True
        is_first = scene.state.searched_at is None
        try:
            orders = consolidate(scene)
        except MemoryError:
            raise
        except Exception as error:
            # Saving can wait; sizing must go on. With no run, the nodes are unmarked.
            out.reject("engine_error", f"consolidation rests for an hour: {containment.describe(error)}")
            state = scene.state
            state.forget_findings()
            state.run, state.winding_down = None, {}
            state.searched_at, orders = clock.now + HOUR, Orders([])
        if is_first and scene.state.searched_at is not None and not (scene.acting or self.link.recording):
            # A whole fleet can start at once, and its searches would then fall together for ever.
            scene.state.searched_at += crc32(self.name.encode()) % (1 + min(5 * MINUTE, 100 * len(self.tables.pods)))
        if not self.link.recording:
            emit_drains(scene, orders, self.link, out)
        self.memory.changed |= orders.has_more
        if scene.state.run:
            self.memory.last_work += scene.budget.spent

    def classify(self, step: Step) -> None:
        """The third stage: consolidation and diagnoses, for which no decision should wait."""
        teams = self.config.policy.team_labels
        if step.plan and step.clock:
            self._consolidate(step.plan, step.clock, step.out)
            most = NEVER if self.link.recording else MOST_DIAGNOSES
            self.memory.changed |= not diagnose_pods(
                self.memory, self.tables, teams, step.plan, step.clock, most, step.out
            )
            self.memory.wake = min(self.memory.wake, step.clock.wake)
            self.memory.last_work += _WORK_OF_AN_EVENT * len(step.out.events)
            self.memory.failure, self.memory.failures = "", 0
        diagnose_workloads(self.memory, self.tables, teams, step.workloads, step.out)

    def _rehearse(self) -> None:
        """A round and all of its wording, with no effect."""
        self._inventory = None
        plan = self.plan()
        for pool in plan.pools.values():
            pool.entry()
            pool.group_entries()
        for verdicts in plan.groups.values():
            for verdict, _ in verdicts:
                verdict.reason  # noqa: B018

    def contain(self, out: Output, error: Exception) -> None:
        """A round raised. The tables are whole, so only its cause is set aside, or else rounds rest for a while."""
        memory, cause = self.memory, containment.describe(error)
        memory.changed = True
        if culprit := containment.find_culprit(memory.history, self.tables, self._rehearse):
            memory.history.excluded[culprit] = f"the engine fails on it: {cause}"
            pods = (pod for pod in self.tables.waiting.values() if f"shape/{pod.shape.id}" == culprit)
            subject = min((f"pod/{pod.key}" for pod in pods), default=culprit)
            out.reject("engine_error", f"{subject} is set aside: {cause}", subject)
            memory.retry_at, memory.excluded_at = memory.now + SECOND, memory.now
        else:
            if cause != memory.failure:
                out.reject("engine_error", cause)
            memory.retry_at = memory.now + min(_LONGEST_RETRY, _FIRST_RETRY << min(memory.failures, 10))
            memory.failure, memory.failures = cause, memory.failures + 1
        self._inventory = None

    def trip(self, out: Output, error: Exception) -> None:
        """A record could not be applied, so the tables may be half changed. Drop them, and hold until a new listing."""
        out.reject("engine_error", containment.describe(error))
        listings.drop(self.link, self.staged, out.epoch)
        if out.epoch == self.link.epoch:
            self.link.whole, self._inventory = False, None
            self.tables = Tables(self.config.policy.expendable_cutoff)
        self.link.trips, self.link.tripped_at = self.link.trips + 1, self.memory.now
        listings.remember(self.link.complaints, f"{out.epoch} relist", out.ts)
