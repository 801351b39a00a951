"""Reads the config file and works out each cluster's config."""

from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pipeline.inputs.documents import display_name, open_text
from pipeline.model.base import InputError, Json
from pipeline.model.config import ClusterConfig, PoolConfig, ScaleActuator, WebhookActuator
from pipeline.model.wire import CLUSTER_NAME

MAX_CONFIG_CHARS = 16 * 2**20
_ACTUATOR_TYPES = ("scale", "aws-asg", "webhook")


def _merge(base: Any, override: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(override, dict):
        return override
    # Two kinds of actuator share no keys.
    if "type" in base and override.get("type", base["type"]) != base["type"]:
        return override
    return base | {
        key: _merge(base.get(key), value) for key, value in override.items() if value is not None or key != "pools"
    }


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]


def _keys_at(place: tuple[Any, ...]) -> list[str]:
    models: list[type[BaseModel]] = [ClusterConfig]
    for part in place:
        found = [
            m for model in models if part in model.model_fields for m in _models_in(model.model_fields[part].annotation)
        ]
        models = found or models
    return [key for model in models for key in model.model_fields] + ([] if place else ["clusters"])


def _describe(error: Any, prefix: str) -> str:
    place = error["loc"]
    path = prefix + ".".join(
        str(part) for at, part in enumerate(place) if not (part in _ACTUATOR_TYPES and place[at - 1] == "actuator")
    )
    if error["type"] == "extra_forbidden":
        keys = _keys_at(place[:-1])
        near = get_close_matches(str(place[-1]).lower(), keys, 1)
        return f"{path}: unknown key; " + (
            f"did you mean {near[0]}?" if near else f"use one of {', '.join(dict.fromkeys(keys))}"
        )
    if error["type"] == "missing":
        return f"{path}: is required"
    message = "should be a mapping of keys to values" if error["type"] in ("model_type", "dict_type") else error["msg"]
    found = "" if error["type"] == "value_error" else f", not {error['input']!r:.60}"
    return f"{path.rstrip('.') or 'the file'}: {message.removeprefix('Value error, ').removeprefix('Input ')}{found}"


def _contradiction(pool: PoolConfig) -> str | None:
    if pool.max is not None and pool.min > pool.max:
        return f"min ({pool.min}) exceeds max ({pool.max}); lower min or raise max"
    if pool.actuator and pool.limit is None:
        return "a pool with an actuator needs a max"
    if pool.actuator and pool.external:
        return "an external pool is never sized; remove its actuator or external"
    return None


class Config:
    """Top-level keys are defaults for every cluster, and `clusters.NAME` overrides them."""

    def __init__(self, document: Any = None, source: str = "the config") -> None:
        self._source = source
        if not isinstance(document or {}, dict) or not isinstance((document or {}).get("clusters") or {}, dict):
            raise InputError(f"{source}: the config, and clusters in it, must be mappings of keys to values")
        self._defaults: Json = dict(document or {})
        self._overrides: Json = self._defaults.pop("clusters", None) or {}
        self._resolved: dict[str, ClusterConfig] = {}
        if self._overrides:
            self._validate(self._defaults, "", partial=True)
        for name in self._overrides or [""]:
            self.cluster(name and checked_cluster_name(name))

    @property
    def cluster_names(self) -> list[str]:
        return list(self._overrides)

    def _validate(self, document: Any, prefix: str, partial: bool = False) -> ClusterConfig | None:
        """`partial`: each cluster may supply what the defaults leave out."""
        try:
            return ClusterConfig.model_validate(document)
        except ValidationError as failure:
            unfinished = ("missing", "union_tag_not_found")
            errors = [
                error
                for error in failure.errors()
                if not partial
                or not (error["type"] in unfinished or error["loc"][-1:] in [(t,) for t in _ACTUATOR_TYPES])
            ]
        if errors:
            errors.sort(key=lambda error: error["type"] != "extra_forbidden")
            raise InputError(f"{self._source}: {_describe(errors[0], prefix)}")
        return None

    def cluster(self, name: str) -> ClusterConfig:
        if name not in self._resolved:
            prefix = f"clusters.{name}." if name in self._overrides else ""
            override = self._overrides.get(name) or {}
            if isinstance(override, dict) and isinstance(override.get("pools"), dict):
                override = override | {"pools": {pool: own or {} for pool, own in override["pools"].items()}}
            config = self._validate(_merge(self._defaults, override), prefix) or ClusterConfig()
            for pool_name, pool in config.pools.items():
                if problem := _contradiction(pool):
                    raise InputError(f"{self._source}: {prefix}pools.{pool_name}: {problem}")
            self._resolved[name] = config
        return self._resolved[name]

    def name_of_context(self, context: str) -> str:
        return next((name for name in self._overrides if self.cluster(name).context == context), context)

    def check_one_writer(self, names: list[str]) -> None:
        """An actuator inherited from the defaults would have several clusters resize one group."""
        owners: dict[object, str] = {}
        for name in names:
            for pool_name, pool in self.cluster(name).pools.items():
                if pool.actuator is None or isinstance(pool.actuator, WebhookActuator):
                    continue
                in_own_cluster = isinstance(pool.actuator, ScaleActuator) and not (
                    pool.actuator.context or pool.actuator.kubeconfig
                )
                owner = f"pool {pool_name} of {name}"
                if (first := owners.setdefault((pool.actuator, in_own_cluster and name), owner)) != owner:
                    raise InputError(
                        f"{self._source}: {first} and {owner} would resize the same group; give each its own actuator"
                    )


def checked_cluster_name(name: str) -> str:
    if not isinstance(name, str) or not CLUSTER_NAME.fullmatch(name):
        raise InputError(f"{name!r:.80} cannot name a cluster: use up to 253 letters, digits and @.:/+=_-")
    return name


def load_config(path: str | None) -> Config:
    if path is None:
        return Config()
    from pipeline.inputs.yaml_reader import read_yaml

    with open_text(path) as file:
        text = file.read(MAX_CONFIG_CHARS + 1)
    if len(text) > MAX_CONFIG_CHARS:
        raise InputError(f"{path}: is larger than 16 MiB; is it the config?")
    documents = list(read_yaml(display_name(path), text, values_as_text=True))
    if len(documents) > 1:
        raise InputError(f"{path}:{documents[1][0]}: the config must be one YAML document; remove the ---")
    return Config(documents[0][1] if documents else None, display_name(path))
