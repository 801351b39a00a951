"""The config's keys, and the part of it that goes into a cluster's log."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictBool,
    StrictInt,
    model_validator,
)

from pipeline.model.base import Json
from pipeline.model.names import ATOMIC_SCALE_UP, CHECK_CAPACITY, REQUEST_GROUP
from pipeline.model.quantity import parse_nanos
from pipeline.model.times import MINUTE, SECOND, parse_duration

MAX_NODES = 1_000_000


def _checked_quantity(text: str) -> str:
    parse_nanos(text)
    return text


def _checked_label(key: str) -> str:
    if not re.fullmatch(r"([a-z0-9.-]+/)?[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", key):
        raise ValueError(f"{key[:80]!r} cannot be a label's key; give the key alone, as in pool or example.com/pool")
    return key


def _checked_url(url: str) -> str:
    if not re.match(
        r"https://[^/]|http://(localhost|127\.0\.0\.1|\[::1\]|[\w.-]+\.svc(\.cluster\.local)?)(:\d+)?(/|$)", url
    ):
        raise ValueError("use an https:// address; http:// is only for loopback and *.svc")
    return url


def _checked_share(value: object) -> int | str:
    if not (match := re.fullmatch(r"(\d{1,6})|(\d{1,4}(?:\.\d{1,3})?) ?%", str(value).strip(), re.ASCII)):
        raise ValueError(f"{str(value)[:40]!r} is neither a number of nodes nor a share; write it like 2 or 10%")
    return int(match[1]) if match[1] else f"{match[2]}%"


def _checked_class(name: str) -> str:
    """The short name will do."""
    if (full := f"{name.removesuffix(f'.{REQUEST_GROUP}')}.{REQUEST_GROUP}") not in (ATOMIC_SCALE_UP, CHECK_CAPACITY):
        raise ValueError(f"fleetscale answers the classes {ATOMIC_SCALE_UP} and {CHECK_CAPACITY}, not {name[:80]!r}")
    return full


def percent_of(share: str, whole: int) -> float:
    return float(share.removesuffix("%")) * whole / 100


def _left_out_if(default: object) -> Any:
    """So that a config which does not use the key has the digest that it had before the key existed."""
    return Field(exclude_if=lambda value: value == default)


Share = Annotated[int | str, BeforeValidator(_checked_share)]  # a number of nodes, or a percentage such as 10%
Duration = Annotated[
    int,
    BeforeValidator(lambda v: parse_duration(str(v))),
    PlainSerializer(lambda ms: f"{ms / SECOND:.3f}".rstrip("0").rstrip(".") + "s"),
]
Quantity = Annotated[str, AfterValidator(_checked_quantity)]
Count = Annotated[int, Field(ge=0, le=MAX_NODES)]
Name = Annotated[str, Field(min_length=1)]
RequestClass = Annotated[str, AfterValidator(_checked_class)]
Url = Annotated[str, AfterValidator(_checked_url)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class Policy(Section):
    expendable_cutoff: Annotated[int, Field(ge=-(2**31), le=2**31)] = -10
    max_nodes_per_scale_up: Annotated[Count, Field(ge=1)] = 1000
    max_nodes_total: Count | None = None
    settle: Duration = 5 * SECOND
    provision_timeout: Annotated[Duration, Field(gt=0)] = 15 * MINUTE
    idle_after: Duration = 10 * MINUTE
    second_wave: Duration = 2 * MINUTE
    startup_taints: list[Name] = []
    admission_checks: list[Name] = []
    provisioning_classes: Annotated[list[RequestClass], _left_out_if([])] = []
    team_labels: Annotated[
        list[Annotated[str, AfterValidator(_checked_label)]], Field(max_length=10), _left_out_if([])
    ] = []
    outage_percent: Annotated[int, Field(ge=0, le=100)] = 45
    outage_nodes: Count = 3
    consolidate: Annotated[bool, _left_out_if(False)] = False
    max_draining: Annotated[Share, _left_out_if("10%")] = "10%"

    @property
    def answers_gangs(self) -> bool:
        return bool(self.admission_checks or self.provisioning_classes)

    def most_draining(self, nodes: int) -> int:
        share = self.max_draining
        return max(1, share if isinstance(share, int) else int(percent_of(share, nodes)))


class TaintConfig(Section):
    key: Name
    value: str = ""
    effect: Literal["NoSchedule", "NoExecute", "PreferNoSchedule"]


class VersionAttribute(Section):
    version: Annotated[str, Field(pattern=r"^\d+\.\d+\.\d+([-+][\w.+-]+)?$")]


class DeviceConfig(Section):
    """Equal DRA devices of one node."""

    driver: Name
    count: Annotated[int, Field(ge=1, le=1024)] = 1
    attributes: dict[str, StrictBool | Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | str | VersionAttribute] = {}
    capacity: dict[str, Quantity] = {}


class Template(Section):
    allocatable: dict[str, Quantity] = {}
    labels: dict[str, str] = {}
    taints: list[TaintConfig] = []
    devices: Annotated[list[DeviceConfig], Field(max_length=128), _left_out_if([])] = []
    attach_limits: Annotated[dict[str, Count], _left_out_if({})] = {}

    @model_validator(mode="after")
    def _is_plausible(self) -> Self:
        if "gpu" in self.allocatable:
            raise ValueError("allocatable names devices in full, as in nvidia.com/gpu")
        if 0 < parse_nanos(self.allocatable.get("memory", "0")) < parse_nanos("4Ki"):
            raise ValueError(f"memory: {self.allocatable['memory']} is in bytes; add a unit, as in 16Gi")
        return self


class ScaleActuator(Section):
    type: Literal["scale"]
    api_version: Name
    kind: Name
    name: Name
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None


class AsgActuator(Section):
    type: Literal["aws-asg"]
    name: str | None = None
    eks_cluster: str | None = None
    nodegroup: str | None = None
    region: str | None = None
    role_arn: str | None = None
    endpoint_url: Url | None = None

    @model_validator(mode="after")
    def _names_one_group(self) -> Self:
        if (bool(self.name), bool(self.eks_cluster), bool(self.nodegroup)) not in (
            (True, False, False),
            (False, True, True),
        ):
            raise ValueError("give either name, or both eks_cluster and nodegroup")
        return self


class WebhookActuator(Section):
    type: Literal["webhook"]
    url: Url
    secret_env: str | None = None
    secret_file: str | None = None
    ca_file: str | None = None
    timeout: Annotated[Duration, Field(gt=0)] = 10 * SECOND

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if bool(self.secret_env) == bool(self.secret_file):
            raise ValueError("give one of secret_env and secret_file: requests are signed with it")
        return self


Actuator = ScaleActuator | AsgActuator | WebhookActuator


class PoolRules(Section):
    min: Count = 0
    max: Count | None = None
    priority: Annotated[int, Field(ge=-(2**31), le=2**31)] = 0
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    scale_in: bool = True
    consolidate: Annotated[bool | None, _left_out_if(None)] = None
    spare: Annotated[Share, _left_out_if(0)] = 0
    local_volumes: Literal["keep", "discard"] = "keep"
    external: bool | None = None
    zones: list[Name] = []
    template: Template = Field(default_factory=Template)
    strategy: Literal["pack", "count"] = "pack"
    pods_per_node: Annotated[Count, Field(ge=1)] = 8

    @property
    def limit(self) -> int | None:
        return max(10, self.min) if self.max is None and self.strategy == "count" else self.max

    def consolidates(self, policy: Policy) -> bool:
        return self.scale_in and (policy.consolidate if self.consolidate is None else self.consolidate)


class PoolConfig(PoolRules):
    actuator: Annotated[Actuator, Field(discriminator="type")] | None = None


class LoggedPool(PoolRules):
    live: bool = False
    paused: bool = False


class LoggedConfig(Section):
    """All that the engine knows of the config: no addresses and no secrets."""

    pool_label: str | None = None
    policy: Policy = Field(default_factory=Policy)
    pools: dict[str, LoggedPool] = {}


class ClusterConfig(Section):
    context: str | None = None
    pool_label: Annotated[str, AfterValidator(_checked_label)] | None = None
    policy: Policy = Field(default_factory=Policy)
    pools: dict[str, PoolConfig] = {}

    @property
    def needs_actuator(self) -> bool:
        return self.policy.answers_gangs or any(pool.actuator for pool in self.pools.values())

    def logged(self) -> Json:
        pools = {
            name: pool.model_dump(exclude={"actuator"}) | {"live": pool.actuator is not None, "paused": False}
            for name, pool in self.pools.items()
        }
        return {"pool_label": self.pool_label, "policy": self.policy.model_dump(), "pools": pools}
