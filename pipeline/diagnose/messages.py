"""Splits a scheduler message into classified reasons, in time linear in its length."""

import re
from functools import lru_cache
from typing import NamedTuple

from pipeline.diagnose.message_rules import CLASSES, RESOURCE_NAMES, RESOURCE_PATTERNS, SYSTEM_TAINTS
from pipeline.model.events import Reason

_FLAGS = re.IGNORECASE | re.ASCII
_NUMBER = r"\d{1,18}"
_TAIL = re.compile(r" preemption:|no new claims to deallocate", _FLAGS)
_TOTAL_HEADER = re.compile(rf"\d/({_NUMBER}) nodes are (?:un)?available:?", _FLAGS)
_COUNTED_HEADER = re.compile(r"all nodes are unavailable:|no nodes with enough resources were found:", _FLAGS)
_OLD_OPENING = re.compile(r"No nodes are available that match", _FLAGS)
_PREDICATES = re.compile(r"predicates::?", _FLAGS)
_FIT_SUMMARY = re.compile(r"fit failure summary on nodes :", _FLAGS)
_REQUEST_OPENING = re.compile(r"Unschedulable request '", _FLAGS)
_LIST_END = re.compile(r"\.(?:,|\s++\D)", re.ASCII)
_LIST_SPLIT = re.compile(rf"[,.]\s++(?={_NUMBER} )", re.ASCII)
_LEADING_COUNT = re.compile(rf"({_NUMBER}) ", re.ASCII)
_TRAILING_COUNT = re.compile(rf"\(({_NUMBER})\)$", re.ASCII)
_NAME_START = re.compile(r'["{]')
_RESOURCES = [(re.compile(pattern, _FLAGS), resource) for pattern, resource in RESOURCE_PATTERNS]
_PHRASES = {name: [phrase.lower() for phrase in phrases] for name, phrases in CLASSES.items()}
_TRIMMED = " \t\r\n\f\v,."

Clause = tuple[str, int | None]


class Classified(NamedTuple):
    total_nodes: int | None
    reasons: list[Reason]
    classes: tuple[str, ...]  # sorted and distinct


def _counted(text: str) -> list[Clause]:
    clauses: list[Clause] = []
    for part in _LIST_SPLIT.split(_LIST_END.split(text, 1)[0]):
        clause = part.strip(_TRIMMED)
        count = _LEADING_COUNT.match(clause)
        clauses.append((clause, int(count[1]) if count else None))
    return clauses


def _count_last(text: str) -> list[Clause]:
    clauses = (part.strip(_TRIMMED) for part in text.split(","))
    return [(clause, int(count[1]) if (count := _TRAILING_COUNT.search(clause)) else None) for clause in clauses]


def _split(text: str) -> tuple[int | None, list[Clause]]:
    if header := _TOTAL_HEADER.search(text):
        return int(header[1]), _counted(text[header.end() :])
    if header := _COUNTED_HEADER.search(text):
        return None, _counted(text[header.end() :])
    opening = _OLD_OPENING.search(text)
    if header := (opening and _PREDICATES.search(text, opening.end())) or _FIT_SUMMARY.search(text):
        return None, _count_last(text[header.end() :])
    if (opening := _REQUEST_OPENING.search(text)) and (end := text.find("':", opening.end())) >= 0:
        return None, [(part.strip(_TRIMMED), None) for part in text[end + 2 :].split(";")]
    return None, _counted(text) if _LEADING_COUNT.match(text) else [(text.strip(_TRIMMED), None)]


def _take_out_names(clause: str) -> tuple[str, str | None]:
    """The clause without what is in quotes or braces, and the first text in braces."""
    last = {'"': clause.rfind('"'), "{": clause.rfind("}")}
    kept, braced, start = [], None, 0
    for opener in _NAME_START.finditer(clause):
        if start <= opener.start() < last[opener[0]]:
            end = clause.index('"' if opener[0] == '"' else "}", opener.end())
            if opener[0] == "{" and braced is None:
                braced = clause[opener.end() : end]
            kept.append(clause[start : opener.start()])
            start = end + 1
    return "\0".join([*kept, clause[start:]]), braced


def _find_class(prose: str) -> tuple[str, str | None]:
    lowered = prose.lower()
    for name, phrases in _PHRASES.items():
        if name == "InsufficientResource":
            for position, (pattern, resource) in enumerate(_RESOURCES):
                if match := pattern.search(prose):
                    if match.lastindex and (resource := match[1].rstrip(".")) and position:
                        resource = RESOURCE_NAMES.get(resource.lower(), resource)
                    return name, resource or None
        elif any(phrase in lowered for phrase in phrases):
            return name, None
    return "Other", None


def _reason(clause: str, node_count: int | None) -> Reason:
    prose, braced = _take_out_names(clause)
    name, resource = _find_class(prose)
    key = value = ""
    if name == "UntoleratedTaint" and braced:
        key, _, value = (part.strip() for part in braced.partition(":"))
        if key.lower().startswith(SYSTEM_TAINTS):
            name = "NodeUnschedulable"
    return {
        "class": name,
        "node_count": node_count,
        "resource": resource,
        "taint_key": key or None,
        "taint_value": value or None,
        "raw": clause,
    }


@lru_cache(maxsize=1024)
def classify_message(message: str) -> Classified:
    text = _TAIL.split(message.replace("\xa0", " "), 1)[0].strip()
    total, clauses = _split(text)
    reasons = [_reason(clause, count) for clause, count in clauses if clause]
    if total == 0 and not reasons:
        reasons = [_reason("no nodes available to schedule pods", None) | {"raw": text}]
    return Classified(total, reasons, tuple(sorted({reason["class"] for reason in reasons})))
