"""Reads the input of `classify`: each line a Workload, `{"message": ...}` or plain text."""

from collections.abc import Iterator

import orjson

from pipeline.diagnose.messages import classify_message
from pipeline.diagnose.workloads import summarise_workload
from pipeline.inputs.documents import open_text
from pipeline.model.base import Json

MAX_LINE_CHARS = 2**24


def _answer(line: str, diagnostic: bool) -> Json | None:
    if len(line) > MAX_LINE_CHARS:
        raise ValueError("the line is longer than 16 MiB")
    try:
        line.encode()
    except UnicodeEncodeError:
        raise ValueError("the line is not UTF-8") from None
    message: object = line
    if line.startswith("{") or (
        line.startswith('"') and line.endswith('"') and line.count('"') - line.count('\\"') == 2
    ):
        try:
            document = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            raise ValueError(
                f"not valid JSON at column {error.colno}; each object must be on one line, as jq -c prints it"
            ) from None
        if isinstance(document, dict) and ("message" not in document or document.get("kind") == "Workload"):
            if isinstance(document.get("items"), list):
                raise ValueError("the line is a list; give one object per line, as jq -c '.items[]' prints them")
            return summarise_workload(document, diagnostic)
        message = document["message"] if isinstance(document, dict) else document
    if not isinstance(message, str | None):
        raise ValueError("message is not text")
    found = classify_message(message or "")
    return {"total_nodes": found.total_nodes, "reasons": found.reasons}


def classify_lines(path: str, diagnostic: bool) -> Iterator[tuple[int, Json | None, str | None]]:
    """Each line's number, and its answer or what is wrong with it."""
    with open_text(path, errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
            rest = line
            while len(rest) > MAX_LINE_CHARS and not rest.endswith("\n"):
                rest = file.readline(MAX_LINE_CHARS + 1)
            try:
                yield (
                    number,
                    _answer(line if len(line) > MAX_LINE_CHARS else line.lstrip("\ufeff").strip(), diagnostic),
                    None,
                )
            except ValueError as error:
                yield number, None, str(error)
