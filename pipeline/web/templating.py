"""Turns a page's data into HTML. Everything is escaped, since names and messages come from clusters."""

from hashlib import blake2b
from pathlib import Path

import jinja2
import orjson

from pipeline import __version__
from pipeline.model.base import Json, plural
from pipeline.model.pauses import describe_pause
from pipeline.model.quantity import format_resource, format_worth
from pipeline.model.times import SECOND, format_duration, format_time, parse_time
from pipeline.telemetry import now_ms
from pipeline.web.request import RANGES, Parameters, link_to

# Codes that would puzzle someone who has not read the manual.
_PLAIN_WORDS = {
    "unfixable": "no node helps",
    "limited": "held by a limit",
    "needs_node": "needs a node",
    "waiting_for_node": "node on its way",
    "fits_existing": "has room",
    "not_tried": "not tried yet",
    "unknown": "cannot judge",
    "none": "steady",
}


def _moment(time: str | int) -> str:
    return format_time(parse_time(time) if isinstance(time, str) else time)[:19].replace("T", " ")


def _requests(amounts: dict[str, int]) -> str:
    return ", ".join(format_resource(*entry) for entry in amounts.items() if entry[0] != "pods") or "nothing"


def _element_id(*parts: object) -> str:
    """An update in place knows a row by this, wherever it has moved."""
    return "r" + blake2b(repr(parts).encode(), digest_size=6).hexdigest()


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "ago": lambda time: format_duration(now_ms() - parse_time(time)),
    "duration": lambda seconds: "" if seconds is None else format_duration(int(seconds * SECOND)),
    "json": lambda value: orjson.dumps(value).decode(),
    "moment": _moment,
    "number": lambda value: "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 1):g}",
    "pause": describe_pause,
    "plain": lambda code: _PLAIN_WORDS.get(code) or str(code).replace("_", " "),
    "plural": plural,
    "requests": _requests,
    "worth": lambda figures: format_worth(figures["cpus"], figures["monthly"]),
}
_ENVIRONMENT.globals |= {"link_to": link_to, "element_id": _element_id, "ranges": RANGES, "version": __version__}


def render(page: str, asked: Parameters, data: Json) -> str:
    return _ENVIRONMENT.get_template(f"{page}.html").render(data, page=page, asked=asked, now=now_ms())
