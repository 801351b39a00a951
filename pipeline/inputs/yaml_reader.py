"""YAML as Kubernetes and the config mean it, within limits.

Documents are built from libyaml's events. PyYAML's loaders take four times as long, let a repeated key pass,
turn times and versions into other types, and have no limit on what aliases stand for.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from pipeline.model.base import InputError

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_NULLS: dict[str, Any] = dict.fromkeys(("", "~", "null", "Null", "NULL"))
_WORDS = _NULLS | {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")


def _problem(text: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=event.start_mark)


class _Builder:
    def __init__(self, text: str, values_as_text: bool) -> None:
        self.next_event = yaml.CSafeLoader(text).get_event
        self._words, self._has_numbers = _NULLS if values_as_text else _WORDS, not values_as_text
        self._anchors: dict[str, tuple[Any, int]] = {}  # each with the number of values in it
        self._values = self._aliased = 0

    def build(self, event: Any, depth: int = 0) -> Any:
        kind, before = type(event), self._values
        self._values += 1
        if kind is yaml.ScalarEvent:
            value = event.value
            if event.implicit[0]:
                is_number = self._has_numbers and value[-1:].isdigit() and _INTEGER.fullmatch(value)
                value = int(value) if is_number else self._words.get(value, value)
        elif kind is yaml.AliasEvent:
            return self._alias(event)
        elif depth >= MAX_DEPTH:
            raise _problem(f"it nests over {MAX_DEPTH} levels", event)
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self.next_event()) is not yaml.SequenceEndEvent:
                value.append(self.build(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _problem(f"the alias *{event.anchor} has no finished anchor before it", event)
        value, size = self._anchors[event.anchor]
        self._values, self._aliased = self._values + size, self._aliased + size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _problem(f"its aliases stand for over {MAX_ALIASED_VALUES} values", event)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            if not isinstance(event, yaml.ScalarEvent):
                raise _problem("a key is not text", event)
            if event.value in mapping:
                raise _problem(f"the key {event.value!r} appears twice", event)
            mapping[event.value] = self.build(self.next_event(), depth)
        if merged := mapping.pop("<<", None):
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    raise _problem("<< merges something that is no mapping", event)
                mapping = other | mapping
        return mapping


def read_yaml(name: str, text: str, values_as_text: bool = False) -> Iterator[tuple[int, Any]]:
    """`values_as_text` leaves a value's type to its key, so that a label `1.10` or `no` survives."""
    try:
        builder = _Builder(text, values_as_text)
        while (event := builder.next_event()) is not None:
            if isinstance(event, yaml.NodeEvent) and (document := builder.build(event)) is not None:
                yield event.start_mark.line + 1 if event.start_mark else 1, document
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = [*text.split("\n", line + 1), ""][line]
        advice = "; indent with plain spaces" if shown[: len(shown) - len(shown.lstrip())].strip(" ") else ""
        if (odd := text.find("\xa0")) >= 0:
            number = text.count("\n", 0, odd) + 1
            advice += f"; line {number} has a no-break space"
        raise InputError(f"{name}:{line + 1}: not valid YAML: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {' '.join(str(error).split())[:200]}") from None
