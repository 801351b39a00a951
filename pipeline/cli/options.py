"""Flags that several commands share. Each has a FLEETSCALE_* variable."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pipeline.model.quantity import NANO, parse_nanos
from pipeline.model.times import parse_duration, parse_time

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

DEFAULT_LISTEN = "127.0.0.1:8470"
DEFAULT_DATA = Path("fleetscale-data")


def flag(*names: str, **settings: Any) -> Decorator:
    long_name = next(name for name in names if name.startswith("--")).partition("/")[0]
    return click.option(*names, envvar="FLEETSCALE" + long_name[1:].upper().replace("-", "_"), **settings)


def together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?([\w.:-]*?)\]?:)?(\d{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{text!r} is not an address; write it like {DEFAULT_LISTEN}")
    return match[1] or "127.0.0.1", int(match[2])


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not a namespace's name")
    return text


def _size(text: str) -> int:
    if (size := parse_nanos(text) // NANO) < 4096:
        raise ValueError(f"{text} is in bytes; add a unit, as in 64Mi")
    return size


TIME, DURATION, SIZE, ADDRESS = (
    Parsed("time", parse_time),
    Parsed("duration", parse_duration),
    Parsed("size", _size),
    Parsed("host:port", _address),
)
PATH = click.Path(path_type=Path)

config = flag("--config", "config_path", metavar="FILE", type=click.Path(readable=False), help="The config file.")
kubeconfig = flag(
    "--kubeconfig", metavar="FILE", type=click.Path(readable=False), help="The kubeconfig; by default kubectl's."
)
contexts = flag(
    "--context", "contexts", multiple=True, metavar="NAME", help="A kubeconfig context; repeat it for several clusters."
)
cluster = flag("--cluster", metavar="NAME", help="The cluster's name.")
namespace = flag("-n", "--namespace", metavar="NAME", help="Only this namespace.")
output = flag(
    "-o", "--output", type=click.Choice(["table", "json", "yaml"]), default="table", help="The output format."
)
token_file = flag("--token-file", metavar="FILE", help="The dashboard's token; or set FLEETSCALE_TOKEN.")
listen = flag("--listen", type=ADDRESS, help=f"The dashboard's address.  [default: {DEFAULT_LISTEN}]")
recording = flag(
    "--from",
    "recording",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Read a recording instead of a cluster, and exit at its end.",
)
signing_key = flag(
    "--signing-key-file",
    metavar="FILE",
    help="The secret that the cluster's records are signed with; see docs/trust.md.",
)
lease_namespace = flag(
    "--lease-namespace",
    type=Parsed("namespace", _namespace),
    help="Where actuators keep their Lease.  [default: kube-system]",
)
clusters = together(config, kubeconfig, contexts, cluster)
service = together(
    flag("--metrics", type=ADDRESS, help="Serve /metrics, /healthz and /readyz here."),
    flag("--log-format", type=click.Choice(["text", "json"]), default="text", help="The format of logs on stderr."),
    flag("-v", "--verbose", is_flag=True, help="Log more."),
)
journal = together(
    flag(
        "--max-size",
        type=SIZE,
        default="20Gi",
        show_default=True,
        help="Past this size, store only decisions and their results.",
    ),
    flag(
        "--delete-oldest",
        is_flag=True,
        help="At --max-size, delete the oldest files and record that.",
    ),
    flag("--delete-after", type=DURATION, help="Delete files that are older than this, such as 90d, and record that."),
    flag("--archive", metavar="URL", help="Copy sealed files to s3://BUCKET/PREFIX. None is deleted before that."),
    flag("--file-size", type=SIZE, default="64Mi", show_default=True, help="Start a new file after this much."),
)
window = together(
    flag("--cluster", metavar="NAME", help="Only this cluster."),
    flag("--since", type=TIME, help="Only from this time."),
    flag("--until", type=TIME, help="Only up to this time."),
)

_ACCESS_FIELDS = ("tls", "ca_file", "cert_file", "key_file", "sasl", "username", "password_file", "token_file")


def kafka(required: bool = True) -> Decorator:
    """Gives the command one `access` argument in place of these flags."""
    flags = together(
        flag("--kafka", metavar="HOST:PORT", required=required, help="Kafka's bootstrap servers, separated by commas."),
        flag("--topic-prefix", default="fleetscale.", show_default=True, help="The prefix of topic and group names."),
        flag("--kafka-tls/--no-kafka-tls", default=None, help="On by default when a certificate or SASL is given."),
        flag("--kafka-ca-file", metavar="FILE", help="The CA that signed the brokers' certificates."),
        flag("--kafka-cert-file", metavar="FILE", help="A client certificate, for mutual TLS."),
        flag("--kafka-key-file", metavar="FILE", help="Its key."),
        flag(
            "--kafka-sasl",
            type=click.Choice(
                ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"], case_sensitive=False
            ),
            metavar="MECHANISM",
            help="PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or AWS_MSK_IAM.",
        ),
        flag("--kafka-username", metavar="NAME", help="The SASL user."),
        flag("--kafka-password-file", metavar="FILE", help="The SASL password; or set FLEETSCALE_KAFKA_PASSWORD."),
        flag("--kafka-token-file", metavar="FILE", help="The OAUTHBEARER token, read anew for each connection."),
    )

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_access(kafka: str | None, topic_prefix: str, **arguments: Any) -> Any:
            from pipeline.transport.access import Access

            if not re.fullmatch(r"[\w.-]{0,200}", topic_prefix, re.ASCII):
                raise click.BadParameter(
                    "use only letters, digits, dots, dashes and underscores", param_hint="--topic-prefix"
                )
            if kafka and not all(re.fullmatch(r"[\w.:\[\]-]+:\d{1,5}", server.strip()) for server in kafka.split(",")):
                raise click.BadParameter(
                    f"write it like broker-1:9092,broker-2:9092, not {kafka!r}", param_hint="--kafka"
                )
            settings = {field: arguments.pop(f"kafka_{field}") for field in _ACCESS_FIELDS}
            return command(access=Access(kafka, topic_prefix, **settings) if kafka else None, **arguments)

        return flags(with_access)

    return decorate


def dashboard_token(file: str | None) -> str | None:
    from pipeline.transport.access import read_secret

    return read_secret("the dashboard's token", file) if file else os.environ.get("FLEETSCALE_TOKEN") or None
