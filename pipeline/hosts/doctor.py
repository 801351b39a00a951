"""Checks a set-up without changing it."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import orjson
from kafka import KafkaAdminClient

from pipeline.actuate.actuator import make_provider
from pipeline.actuate.kueue import our_check
from pipeline.actuate.lease import DEFAULT_NAMESPACE, LEASE_NAME
from pipeline.actuate.provider import Refused
from pipeline.actuate.scale import ScaleProvider
from pipeline.engine.snapshot import from_snapshot
from pipeline.explain.queue_setup import mismatches
from pipeline.hosts.keys import Keys
from pipeline.hosts.service import Target, find_targets
from pipeline.inputs.config_file import load_config
from pipeline.model.base import Fault, plural, some
from pipeline.model.config import ClusterConfig, LoggedConfig
from pipeline.model.names import KUEUE_GROUP, OUR_CONTROLLER, REQUEST_GROUP, is_essential
from pipeline.model.slim import Slimmer
from pipeline.model.tables import Tables
from pipeline.sizing.cluster.pools import pool_of
from pipeline.telemetry import now_ms
from pipeline.transport.access import Access
from pipeline.transport.clients import kafka_errors, read_compacted
from pipeline.transport.topics import RIGHTS, TOPICS, partition_count
from pipeline.watch.api import Api
from pipeline.watch.kinds import api_version, watched_paths
from pipeline.watch.live import listed_objects

_MOST_NAMED = 20


class Finding(NamedTuple):
    state: str  # ok, warn or FAIL
    text: str
    fix: str = ""


class Right(NamedTuple):
    verb: str
    group: str
    resource: str
    namespace: str = ""
    name: str = ""

    def is_granted(self, api: Api) -> bool:
        resource, _, subresource = self.resource.partition("/")
        attributes = self._asdict() | {"resource": resource, "subresource": subresource}
        review = api.call(
            "POST",
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            {"spec": {"resourceAttributes": attributes}},
        )
        return bool(review["status"]["allowed"])


def _check_rights(api: Api, who: str, rights: list[Right]) -> Finding:
    missing = [f"{r.verb} {r.resource}{f'.{r.group}' if r.group else ''}" for r in rights if not r.is_granted(api)]
    if missing:
        return Finding(
            "FAIL", f"{who} may not {', '.join(missing)}", "add these to its role; the Helm chart's roles have them all"
        )
    return Finding("ok", f"{who} has the permissions it needs")


def _read_tables(api: Api, paths: dict[str, str], config: LoggedConfig) -> tuple[Tables, dict[str, Fault]]:
    """As the watcher would read them, with the kinds that cannot be listed."""
    tables, slimmer, unlisted = Tables(config.policy.expendable_cutoff), Slimmer(is_live=True), {}
    for kind, path in paths.items():
        try:
            tables.apply(change for obj in listed_objects(api, kind, path) for change in slimmer.put(kind, obj))
        except Fault as error:
            unlisted[kind] = error
    return tables, unlisted


def _check_watching(target: Target, config: ClusterConfig) -> Iterator[Finding]:
    paths, in_doubt = watched_paths(target.api)
    for kind, problem in in_doubt.items():
        yield Finding("warn", f"{target.name}: {problem}", f"decisions that need {kind}s wait until their API answers")
    rights = [
        Right(verb, api_version(path).rpartition("/")[0], path.rpartition("/")[2])
        for path in paths.values()
        for verb in ("list", "watch")
    ]
    yield (finding := _check_rights(target.api, f"{target.name}: the watcher", rights))
    if finding.state != "ok":
        return
    logged = LoggedConfig.model_validate(config.logged())
    tables, unlisted = _read_tables(target.api, paths, logged)
    for kind, error in unlisted.items():
        state = "FAIL" if is_essential(kind) else "warn"
        yield Finding(state, f"{target.name}: cannot list {kind}: {error}", "decisions that need this kind wait for it")
    for subject, cause in sorted(tables.set_aside.items())[:_MOST_NAMED]:
        yield Finding("warn", f"{target.name}: {subject} is set aside: {cause}", "correct or delete it; its node stays")
    if tables.objects["ResourceFlavor"]:
        inventory = from_snapshot(target.name, tables.as_changes(), config.logged(), now_ms()).inventory()
        for mismatch in mismatches(tables, inventory, config.policy):
            yield Finding("warn", f"{target.name}: {mismatch.text}", mismatch.fix)
    pools = {name: pool_of(node.labels, logged) for name, node in tables.nodes.items()}
    if unpooled := sorted(name for name, pool in pools.items() if not pool):
        yield Finding(
            "warn",
            f"{target.name}: {plural(len(unpooled), 'node')} in no pool: {some(unpooled)}",
            "if they belong to pools, set pool_label",
        )
    for name, pool in config.pools.items():
        if (
            name not in pools.values()
            and not pool.template.allocatable
            and pool.strategy == "pack"
            and not pool.external
        ):
            yield Finding(
                "warn",
                f"{target.name}: pool {name} has no node and no template",
                f"check its name, or set pools.{name}.template.allocatable",
            )


def _check_acting(target: Target, config: ClusterConfig, kubeconfig: str | None) -> Iterator[Finding]:
    live = {name: pool.actuator for name, pool in config.pools.items() if pool.actuator}
    rights = (
        [Right(verb, "", "nodes") for verb in ("get", "list", "patch")]
        + [Right("list", "", kind) for kind in ("pods", "persistentvolumeclaims", "persistentvolumes")]
        + [Right("create", "", "events", "default")]
        if live
        else []
    )
    if any(config.pools[name].consolidates(config.policy) for name in live):
        rights += [Right("get", "", "pods"), Right("create", "", "pods/eviction")]
    if config.policy.answers_gangs:
        rights += [Right("get", KUEUE_GROUP, "workloads"), Right("patch", KUEUE_GROUP, "workloads/status")]
    for check in config.policy.admission_checks:
        rights.append(Right("get", KUEUE_GROUP, "admissionchecks", name=check))
        rights.append(Right("patch", KUEUE_GROUP, "admissionchecks/status", name=check))
    if config.policy.provisioning_classes:
        rights += [
            Right("get", REQUEST_GROUP, "provisioningrequests"),
            Right("patch", REQUEST_GROUP, "provisioningrequests/status"),
        ]
    if not rights:
        yield Finding("ok", f"{target.name}: every pool is in dry run")
        return
    yield (finding := _check_rights(target.api, f"{target.name}: the actuator", rights))
    for check in config.policy.admission_checks if finding.state == "ok" else ():
        try:
            our_check(target.api, check)
        except Refused as refusal:
            fix = f"it needs the controllerName {OUR_CONTROLLER}; or take it out of policy.admission_checks"
            yield Finding("FAIL", f"{target.name}: {refusal}", fix)
    logged = LoggedConfig.model_validate(config.logged())
    listed = target.api.items("/api/v1/nodes") if live and finding.state == "ok" else []
    nodes = {node["metadata"]["name"]: node for node in listed}
    for name, actuator in live.items():
        who = f"{target.name}: pool {name}"
        try:
            provider = make_provider(actuator, target.name, name, target.api, kubeconfig)
            state = provider.state(now_ms())
            if isinstance(provider, ScaleProvider):
                yield _check_rights(
                    provider.api, f"{who}: the actuator", [Right(*right) for right in provider.rights()]
                )
            flaws = list(provider.flaws(name, nodes, partial(pool_of, config=logged)))
        except Fault as error:
            yield Finding("FAIL", f"{who}: {error}", f"correct pools.{name}.actuator, or its credentials")
            continue
        yield Finding("ok", f"{who}: its provider answers, with size {state.size}")
        for flaw in flaws:
            yield Finding("FAIL" if flaw.is_certain else "warn", f"{who}: {flaw.text}", flaw.fix)
        for why in state.stuck.values():
            yield Finding("warn", f"{who}: {why}", "lift what blocks it; until then the machine is billed")
        if state.no_removals and config.pools[name].scale_in:
            yield Finding(
                "warn", f"{who} cannot be scaled in now: {state.no_removals}", "if that is lasting, set scale_in: false"
            )


def _check_kafka(access: Access, role: str) -> Iterator[Finding]:
    with kafka_errors(access):
        admin = KafkaAdminClient(**access.client_settings())
        try:
            visible, brokers = set(admin.list_topics()), len(admin.describe_cluster()["brokers"])
            wanted = {
                access.topic(name) for name in (TOPICS if role == "all" else {*RIGHTS[role][0], *RIGHTS[role][1]})
            }
            topics = admin.describe_topics(sorted(wanted & visible)) if wanted & visible else []
        finally:
            admin.close()
    yield Finding("ok", f"Kafka answers, with {plural(brokers, 'broker')}")
    if missing := sorted(wanted - visible):
        yield Finding(
            "FAIL",
            f"these topics are missing, or hidden by ACLs: {', '.join(missing)}",
            "run fleetscale topics; with --print it lists them and the ACLs",
        )
    if thin := [t["name"] for t in topics if len(t["partitions"][0]["replica_nodes"]) < min(3, brokers)]:
        yield Finding(
            "warn",
            f"fewer than {min(3, brokers)} replicas: {', '.join(thin)}",
            "add replicas with kafka-reassign-partitions",
        )


def _check_signing(access: Access, keys: Keys, names: list[str]) -> Iterator[Finding]:
    """Of these clusters, or else of all. A cluster's own credentials cannot read what the hub has pinned."""
    try:
        stored = read_compacted(access, "clusters", range(partition_count(access, "clusters")))
        pinned = {own["cluster"]: own["keys"] for own in map(orjson.loads, stored.values())}
    except Fault:
        pinned = {}
    unsigned = []
    for name in names or sorted(pinned):
        own = keys.public(name)
        if own and pinned.get(name) and not {*own} & {*pinned[name]}:
            fix = "put the pinned key back; if it is lost, run fleetscale retire, and the next one is pinned"
            yield Finding("FAIL", f"{name}: the hub has pinned another signing key", fix)
        elif pinned.get(name) or (own and name not in pinned):
            yield Finding("ok", f"{name}: {'its signing key is pinned' if name in pinned else 'it has a signing key'}")
        else:
            unsigned.append(name)
    if unsigned:
        text = f"unsigned, so any cluster's Kafka credentials can write their logs: {some(unsigned, _MOST_NAMED)}"
        yield Finding("warn", text, "give the watcher and the actuator --signing-key-file; the chart does")


def _guarded(findings: Iterator[Finding], fix: str, who: str = "") -> Iterator[Finding]:
    try:
        yield from findings
    except Fault as error:
        yield Finding("FAIL", f"{who}{error}", fix)


def _check_cluster(
    target: Target, config: ClusterConfig, role: str, kubeconfig: str | None, lease_namespace: str | None
) -> Iterator[Finding]:
    yield Finding("ok", f"{target.name}: reachable, with kube-system UID {target.api.cluster_uid()}")
    if role != "actuate":
        yield from _check_watching(target, config)
    if role != "watch":
        yield from _check_acting(target, config, kubeconfig)
        rights = [
            Right(verb, "coordination.k8s.io", "leases", lease_namespace or "", LEASE_NAME) for verb in ("get", "patch")
        ]
        if lease_namespace and config.needs_actuator and not all(right.is_granted(target.api) for right in rights):
            text = f"{target.name}: the actuator may not use its Lease in {lease_namespace}, so it can have no standby"
            yield Finding("warn", text, f"let it create leases there, and get and patch {LEASE_NAME}")


def _check_clusters(
    role: str,
    config_path: str | None,
    kubeconfig: str | None,
    contexts: tuple[str, ...],
    cluster: str | None,
    lease_namespace: str | None,
    names: list[str],
) -> Iterator[Finding]:
    """Adds to `names`. `lease_namespace` is None without Kafka, where no Lease is used."""
    config = load_config(config_path)
    yield Finding("ok", f"{config_path} is valid" if config_path else "no config given, so the defaults apply")
    targets = find_targets(config, kubeconfig, contexts, cluster)
    names += [target.name for target in targets]
    config.check_one_writer(names)
    for target in targets:
        yield from _guarded(
            _check_cluster(target, config.cluster(target.name), role, kubeconfig, lease_namespace),
            "check that kubectl get namespace kube-system works with this context",
            f"{target.name}: ",
        )


def examine(
    access: Access | None,
    role: str,
    config_path: str | None,
    kubeconfig: str | None,
    contexts: tuple[str, ...],
    cluster: str | None,
    signing_key_file: str | None,
    lease_namespace: str | None,
) -> Iterator[Finding]:
    names: list[str] = []
    keys, lease_namespace = Keys(signing_key_file), (lease_namespace or DEFAULT_NAMESPACE) if access else None
    yield from _guarded(
        _check_clusters(role, config_path, kubeconfig, contexts, cluster, lease_namespace, names),
        "correct the file at that place",
    )
    if access:
        yield from _guarded(
            chain(_check_kafka(access, role), _check_signing(access, keys, names)),
            "correct --kafka and the --kafka-* flags",
        )
