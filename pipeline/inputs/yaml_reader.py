"""YAML as Kubernetes and the config mean it, within limits."""

from collections.abc import Iterator
from typing import Any

import yaml

from pipeline.model.base import InputError

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000
_STRING = "tag:yaml.org,2002:str"


def _resolvers(*tags: str) -> dict[Any, Any]:
    known = yaml.CSafeLoader.yaml_implicit_resolvers.items()
    return {first: [r for r in resolvers if r[0].rpartition(":")[2] in tags] for first, resolvers in known}


class _ObjectLoader(yaml.CSafeLoader):
    """Timestamps stay text, as in JSON."""

    yaml_implicit_resolvers = _resolvers("null", "merge", "bool", "int", "float")

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        # Most values are strings, and PyYAML's bookkeeping for them costs a third of its time.
        return node.value if node.tag == _STRING and type(node.value) is str else super().construct_object(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value if not hasattr(node, "flat") else ():
            if isinstance(key.value, str) and key.value in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        super().flatten_mapping(node)
        node.flat = True  # type: ignore[attr-defined]


class _ConfigLoader(_ObjectLoader):
    """Every value stays text until its key says what it is, so that a label `1.10` or `no` survives."""

    yaml_implicit_resolvers = _resolvers("null", "merge")


def _check_limits(text: str) -> None:
    """The loader recurses in C, and its aliases can stand for exponentially many values."""
    open_collections: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = aliased = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in open_collections)
            size = MAX_ALIASED_VALUES + 1 if inside_itself else sizes.get(event.anchor, 1)
            values, aliased = values + size, aliased + size
        else:
            continue
        if len(open_collections) > MAX_DEPTH or aliased > MAX_ALIASED_VALUES:
            problem = f"it nests over {MAX_DEPTH} levels, or its aliases stand for over {MAX_ALIASED_VALUES} values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def read_yaml(name: str, text: str, values_as_text: bool = False) -> Iterator[tuple[int, Any]]:
    loader = (_ConfigLoader if values_as_text else _ObjectLoader)(text)
    try:
        _check_limits(text)
        while loader.check_node():
            node = loader.get_node()
            if node and (document := loader.construct_document(node)) is not None:
                yield node.start_mark.line + 1, document
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = [*text.split("\n", line + 1), ""][line]
        advice = "; indent with plain spaces" if shown[: len(shown) - len(shown.lstrip())].strip(" ") else ""
        raise InputError(f"{name}:{line + 1}: not valid YAML: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {' '.join(str(error).split())[:200]}") from None
