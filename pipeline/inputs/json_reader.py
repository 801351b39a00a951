"""Reads JSON documents one after the other, and long lists a part at a time.

A dump of a large cluster is one list of a gigabyte or more, which parsed at once would take several times that in
memory. orjson cannot read in parts, so this hands it one stretch of items at a time.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

import orjson

from pipeline.inputs.pod_fields import decode_pods
from pipeline.model.base import InputError

MAX_VALUE_CHARS = 2**32
_STRETCH = 2**17  # characters

_SPACE = re.compile(r"[\s\ufeff]*")
_LIST_START = re.compile(r'\[|(\{.{0,2000}?"items"\s*:\s*)\[', re.DOTALL)
# A comma, and the next item up to its second key. That is enough to tell it from most objects within an item.
_ITEM_START = re.compile(r'\s*,\s*\{\s*(?:"[^"]*"\s*:\s*(?:"[^"]*"\s*,|\{)\s*(?:"[^"]*")?)?')
_decode = json.JSONDecoder().raw_decode


class ListPart(dict[str, Any]):
    """A list with only some of its items."""

    items_before = 0


class IsYaml(Exception):
    """What remains of the file has YAML's document separators."""

    def __init__(self, text: str, line: int) -> None:
        self.text, self.line = text, line


class JsonReader:
    def __init__(self, name: str, file: TextIO, text: str) -> None:
        """`text` has been read from the file already."""
        self._name, self._file, self._text = name, file, text
        self._at = 0
        self._line, self._counted_to = 1, 0
        self._column = 0  # of the first character in `_text`
        self._is_whole = False
        self._singly = 0  # characters within which items are read one by one

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted_to, position)
        self._counted_to = position
        return self._line

    def _look_ahead(self, chars: int) -> None:
        if len(self._text) - self._at >= chars or self._is_whole:
            return
        if chars > MAX_VALUE_CHARS:
            raise InputError(f"{self._name}: one object in it is larger than 4 GiB")
        self._line_at(self._at)
        newline = self._text.rfind("\n", 0, self._at)
        self._column = self._at - newline - 1 + (self._column if newline < 0 else 0)
        more = self._file.read(max(chars, 8 * _STRETCH))
        self._text, self._at, self._counted_to, self._is_whole = self._text[self._at :] + more, 0, 0, not more

    def _next_char(self) -> str:
        while True:
            self._look_ahead(2 * _STRETCH)
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or self._is_whole:
                self._look_ahead(2 * _STRETCH)
                return self._text[self._at : self._at + 1]

    def _error(self, position: int, message: str) -> InputError:
        newline = self._text.rfind("\n", 0, position)
        column = position - newline + (self._column if newline < 0 else 0)
        is_cut_off = self._is_whole and (not self._text[position:].strip() or "Unterminated" in message)
        advice = "the file looks cut off; export it again" if is_cut_off else f"column {column}: {message}"
        return InputError(f"{self._name}:{self._line_at(position)}: not valid JSON: {advice}")

    def _value(self, may_be_yaml: bool = False) -> Any:
        """Reads more of the file until the value ends within it."""
        self._next_char()
        while True:
            try:
                value, self._at = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._is_whole and (len(self._text) - error.pos < 100 or "Unterminated" in error.msg):
                    self._look_ahead(2 * (len(self._text) - self._at))
                elif may_be_yaml and re.search(r"^---", self._text[self._at :], re.MULTILINE):
                    raise IsYaml(self._text[self._at :], self._line_at(self._at)) from None
                else:
                    raise self._error(error.pos, error.msg) from None
            except RecursionError, ValueError:
                line = self._line_at(self._at)
                raise InputError(f"{self._name}:{line}: is nested too deeply or holds a huge number") from None
            else:
                return value

    def _expect(self, *chars: str) -> str:
        if (char := self._next_char()) not in chars:
            raise self._error(self._at, f"Expecting {' or '.join(map(repr, chars))}")
        self._at += 1
        return char

    def _parsed_up_to(self, end: int, closing: str = "") -> list[Any]:
        """The one value that the text from here to `end` gives, which is then consumed; none if it is not valid."""
        try:
            value = orjson.loads(self._text[self._at : end] + closing)
        except orjson.JSONDecodeError:
            return []
        self._at = end
        return [value]

    def _stretch_of_items(self) -> list[Any]:
        """Guesses where an item ends. Only a right guess leaves valid JSON."""
        self._look_ahead(2 * _STRETCH)
        if self._singly <= 0 and (start := _ITEM_START.match(self._text, self._at)):
            end = self._text.rfind(start[0], start.end(), self._at + _STRETCH)
            stretch = f"[{self._text[self._at + start[0].index(',') + 1 : end]}]" if end > 0 else ""
            with suppress(orjson.JSONDecodeError):
                items: list[Any] = decode_pods(stretch) or orjson.loads(stretch)
                self._at = end
                return items
            self._singly = _STRETCH
        return []

    def _item_batches(self) -> Iterator[list[Any]]:
        """From just after the opening bracket."""
        if self._next_char() == "]":
            self._at += 1
            return
        yield [self._value()]
        while True:
            if items := self._stretch_of_items():
                yield items
            elif self._expect(",", "]") == "]":
                return
            else:
                left = len(self._text) - self._at
                yield [self._value()]
                self._singly -= abs(left - (len(self._text) - self._at))

    def _list_parts(self, head: dict[str, Any]) -> Iterator[ListPart]:
        """The last part has all of the list's own fields, also those that follow its items."""
        held: list[Any] = []
        sent = 0
        for items in self._item_batches():
            held += items
            # The items of a typed list have no kind, and the list's may come after them.
            if "kind" in head or (isinstance(held[0], dict) and "kind" in held[0]):
                part = ListPart({"kind": "List"} | head, items=held)
                part.items_before, sent, held = sent, sent + len(held), []
                yield part
        last = ListPart(head, items=held)
        last.items_before = sent
        while self._expect(",", "}") == ",":
            key = str(self._value())
            self._expect(":")
            last[key] = self._value()
        yield last

    def documents(self) -> Iterator[tuple[int, Any]]:
        """Each with the line that it starts on."""
        while self._next_char():
            line, line_end = self._line_at(self._at), self._text.find("\n", self._at, self._at + _STRETCH)
            if line_end > 0 and (whole := self._parsed_up_to(line_end)):
                yield line, whole[0]
            elif len(self._text) - self._at < 2 * _STRETCH or not (start := _LIST_START.match(self._text, self._at)):
                yield line, self._value(may_be_yaml=True)
            elif not start[1]:
                self._at += 1
                yield from ((line, items) for items in self._item_batches())
            elif head := self._parsed_up_to(start.end(), closing="]}"):
                yield from ((line, part) for part in self._list_parts(head[0]))
            else:
                yield line, self._value(may_be_yaml=True)
