"""Where a one-off command gets its clusters: files, live clusters or a running pipeline."""

import gc
import time
from collections.abc import Callable, Iterator

from pipeline.cli.terminal import warn
from pipeline.engine.cluster import Cluster
from pipeline.explain.startup import StartupTrouble
from pipeline.inputs.clusters import load_clusters, snapshot_cluster
from pipeline.inputs.config_file import Config, checked_cluster_name
from pipeline.inputs.objects import Entry, read_entries
from pipeline.model.base import MALFORMED, Fault, InputError


def _noting(entries: Iterator[Entry], startup: StartupTrouble | None) -> Iterator[Entry]:
    for entry in entries:
        if startup and entry.event is None:
            try:
                startup.see(entry.obj)
            except MALFORMED as error:
                raise entry.error(error) from None
        yield entry


def each_cluster(
    files: tuple[str, ...],
    config: Config,
    kubeconfig: str | None,
    contexts: tuple[str, ...],
    name: str | None,
    now: int | None,
    use: Callable[[Cluster, StartupTrouble], None],
    for_explain: bool = False,
) -> None:
    gc.disable()  # The process ends soon, and collecting would double the time of a large input.
    if files:
        startup = StartupTrouble()
        entries = _noting(
            read_entries(files, checked_cluster_name(name or "default")), startup if for_explain else None
        )
        clusters = load_clusters(entries, name or "default", config, now)
        if name and not any(cluster.name == name for cluster in clusters):
            raise InputError(
                f"the recording has no cluster {name}; it has {', '.join(cluster.name for cluster in clusters)}"
            )
        for cluster in clusters:
            if name in (None, cluster.name):
                use(cluster, startup)
        return
    from pipeline.hosts.service import find_targets
    from pipeline.watch.live import list_cluster

    targets, failed = find_targets(config, kubeconfig, contexts, name), 0
    for target in targets:
        startup = StartupTrouble()
        try:
            entries = _noting(
                list_cluster(target.api, target.name, warn, for_explain), startup if for_explain else None
            )
            use(snapshot_cluster(target.name, entries, config, now or int(time.time()) * 1000), startup)
        except Fault as error:
            if len(targets) == 1:
                raise
            warn(f"{target.name}: {error}")
            failed += 1
    if failed:
        raise Fault(f"{failed} of {len(targets)} clusters could not be read")
