"""Reads a request's parameters. They are all in the URL, so that any view can be shared."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple
from urllib.parse import urlencode

from aiohttp import web

from pipeline.model.base import Json
from pipeline.model.times import DAY, HOUR
from pipeline.web.view import FleetView

RANGES = {"1h": HOUR, "6h": 6 * HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY}
PAGE_ROWS = 50
_LONGEST_VALUE = 1000


class Page[T](NamedTuple):
    rows: list[T]
    number: int
    has_more: bool
    parameter: str


class Parameters:
    def __init__(self, path: str, values: Mapping[str, str]) -> None:
        self._path, self._values = path, dict(values)
        if long := next((name for name, value in values.items() if len(value) > _LONGEST_VALUE), None):
            raise web.HTTPBadRequest(text=f"The parameter {long[:40]} is over {_LONGEST_VALUE} characters long.")

    def text(self, name: str) -> str:
        return self._values.get(name, "").strip()

    def choice(self, name: str, choices: Iterable[str], default: str) -> str:
        if (value := self.text(name) or default) not in (default, *choices):
            raise web.HTTPBadRequest(text=f"The parameter {name} must be one of {', '.join(choices)}.")
        return value

    def cluster(self, view: FleetView, name: str) -> Json:
        if (found := view.cluster(self.text(name))) is None:
            raise web.HTTPNotFound(text=f"There is no such cluster as {self.text(name)!r}. It may have been retired.")
        return found

    def page_number(self, name: str) -> int:
        if not ((value := self.text(name) or "1").isascii() and value.isdigit() and 0 < int(value) <= 10_000):
            raise web.HTTPBadRequest(text=f"The parameter {name} must be a page's number, from 1 to 10000.")
        return int(value)

    def page[T](self, name: str, rows: Iterable[T]) -> Page[T]:
        number = self.page_number(name)
        found = list(islice(rows, (number - 1) * PAGE_ROWS, number * PAGE_ROWS + 1))
        return Page(found[:PAGE_ROWS], number, len(found) > PAGE_ROWS, name)

    def link(self, changes: Mapping[str, object]) -> str:
        """To this page, with these parameters changed."""
        return link_to(self._path, **(self._values | dict(changes)))


def link_to(path: str, /, **values: object) -> str:
    """Relative, so that the dashboard works under any prefix of a proxy."""
    query = urlencode({name: value for name, value in values.items() if value})
    return (path.lstrip("/") or "./") + f"?{query}" * bool(query)
