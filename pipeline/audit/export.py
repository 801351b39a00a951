"""Writes an audit directory's events as Parquet: one table for each kind, with typed, flat columns.

A table is a folder with a subfolder for each day. Each export adds files named after the first entry that it read, and
then notes how far it got, so one that is cut off is simply done again.
"""

import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin, get_type_hints, is_typeddict

import orjson

from pipeline.audit import store
from pipeline.audit.replay import Replay, Window
from pipeline.model.base import MALFORMED, Fault, InputError, Json
from pipeline.model.events import EVENT_TYPES
from pipeline.model.times import format_time, parse_time

ROWS_IN_MEMORY = 50_000
_STATE = "export.json"

# The path into an event, and the column's type: bool, int, float, str, time, strings or json.
Column = tuple[tuple[str, ...], str]


def _columns(annotation: Any, path: tuple[str, ...] = ()) -> Iterator[Column]:
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType, NotRequired):
        yield from _columns(get_args(annotation)[0], path)
    elif is_typeddict(annotation):
        for name, inner in get_type_hints(annotation, include_extras=True).items():
            yield from _columns(inner, (*path, name))
    elif origin is None:
        yield path, annotation.__name__
    else:
        yield (
            path,
            "time"
            if origin is Annotated
            else "str"
            if origin is Literal
            else "strings"
            if annotation == list[str]
            else "json",
        )


def _value(event: Json, column: Column) -> Any:
    value: Any = event
    for name in column[0]:
        if (value := value.get(name)) is None:
            return None
    return parse_time(value) if column[1] == "time" else orjson.dumps(value).decode() if column[1] == "json" else value


class _Table:
    def __init__(self, kind: str, directory: Path, after: int) -> None:
        import pyarrow

        arrow_types = {
            "bool": pyarrow.bool_(),
            "int": pyarrow.int64(),
            "float": pyarrow.float64(),
            "time": pyarrow.timestamp("ms", "UTC"),
            "strings": pyarrow.list_(pyarrow.string()),
        }
        self._arrow, self._columns = pyarrow, list(_columns(EVENT_TYPES[kind]))
        if kind == "diagnosis":
            self._columns.append((("classes",), "strings"))
        self._schema = pyarrow.schema(
            [("_".join(path), arrow_types.get(name, pyarrow.string())) for path, name in self._columns]
        )
        self._folder, self._after, self._files = directory / f"{kind}.parquet", after, 0
        self._days: dict[str, list[Json]] = {}
        self.rows = 0
        if self._folder.is_file():
            self._folder.unlink()
        for unfinished in list(self._folder.glob("day=*/part-*.parquet")):
            if int(unfinished.name.split("-")[1]) >= after:
                unfinished.unlink()

    def add(self, event: Json) -> None:
        self._days.setdefault(format_time(parse_time(event["ts"]))[:10], []).append(event)
        self.rows += 1

    def flush(self) -> None:
        for day, events in self._days.items():
            self._write(day, events)
        self._days = {}

    def finish(self, day: str) -> None:
        """A table without a file cannot be queried."""
        self.flush()
        if not any(self._folder.glob("day=*/*.parquet")):
            self._write(day, [])

    def _write(self, day: str, events: list[Json]) -> None:
        from pyarrow import parquet

        columns = [[_value(event, column) for event in events] for column in self._columns]
        path = self._folder / f"day={day}" / f"part-{self._after}-{self._files}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(self._arrow.table(columns, schema=self._schema), path, compression="zstd")
        self._files += 1


def _hash_of(replay: Replay, number: int) -> str | None:
    entries = (entry for file in replay.extents for entry in store.read_entries(file, after=number - 1, upto=number))
    return next((entry.hash.hex() for entry in entries), None)


def _exported_so_far(replay: Replay, directory: Path) -> int:
    """The number of the last entry. Refuses to mix two exports, as the earlier may be all that is left of its input."""
    if not (path := directory / _STATE).exists():
        return 0
    try:
        state = orjson.loads(path.read_bytes())
        version, last, digest = state["schema"], int(state["last"]), state["hash"]
    except MALFORMED:
        raise InputError(f"{path}: is damaged; export to a new folder") from None
    if version != 1:
        raise InputError(f"{path}: has format {version}, and this release reads 1; upgrade")
    if replay.window != Window():
        raise InputError(f"{directory}: holds a whole export; give a part of the log a folder of its own")
    if last > max(replay.extents.values()) or _hash_of(replay, last) not in (digest, None):
        raise InputError(f"{directory}: holds the export of another audit directory; export to a new folder")
    return last


def _note_progress(replay: Replay, directory: Path) -> None:
    last, draft = max(replay.extents.values()), directory / f"{_STATE}.new"
    draft.write_bytes(orjson.dumps({"schema": 1, "last": last, "hash": _hash_of(replay, last)}))
    draft.replace(directory / _STATE)


def export(replay: Replay, directory: Path) -> dict[str, int]:
    """Returns the rows added for each kind."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        after, newest = _exported_so_far(replay, directory), 0
        tables = {kind: _Table(kind, directory, after) for kind in EVENT_TYPES if kind != "relist"}
        for count, (_, entry) in enumerate(replay.recorded(after), 1):
            event, newest = orjson.loads(entry.body), entry.ts
            if event["kind"] in tables:
                classes = sorted({reason["class"] for reason in event.get("reasons", ())})
                tables[event["kind"]].add(event | {"classes": classes})
            for table in () if count % ROWS_IN_MEMORY else tables.values():
                table.flush()
        for table in tables.values():
            table.finish(format_time(newest)[:10])
        if replay.window == Window():
            _note_progress(replay, directory)
    except ImportError:
        raise InputError("export needs pyarrow: install fleetscale with its parquet extra") from None
    except OSError as error:
        raise Fault(f"{directory}: cannot write: {error.strerror or error}") from None
    return {kind: table.rows for kind, table in tables.items()}
