"""The watcher as a process on Kafka."""

from collections.abc import Iterator
from itertools import chain

from pipeline.hosts.keys import Keys
from pipeline.hosts.parts import Watchers, check_credentials
from pipeline.hosts.service import LiveConfig, Service, Target
from pipeline.inputs.config_file import Config
from pipeline.transport.access import Access
from pipeline.transport.clients import Writer
from pipeline.transport.control import Control


def publish_recording(access: Access, records: Iterator[tuple[str, bytes]]) -> None:
    first = next(records, None)  # The file is checked before Kafka is touched.
    control, writer = Control(access, "watch"), Writer(access)
    for name, data in chain([first] if first else [], records):
        writer.send("changes", control.partition(name), name, data)
    writer.finish()


def run_watchers(
    service: Service, access: Access, targets: list[Target], config_path: str | None, config: Config, keys: Keys
) -> None:
    check_credentials(targets)
    control, writer = Control(access, "watch"), Writer(access)
    live = LiveConfig(config_path, config, [target.name for target in targets], control.pauses)
    watchers = Watchers(
        service,
        targets,
        live,
        lambda name, data: writer.send("changes", control.partition(name), name, keys.signed(name, data)),
    )
    control.on_relist = watchers.relist
    service.spawn(lambda: control.follow(service.stop))
    service.health.obstacle = lambda: writer.obstacle or watchers.obstacle()
    service.wait(live.reload, keys.reload)
    watchers.stop()
    service.join()
    writer.close()
