"""Reads a live cluster once."""

from collections.abc import Callable, Iterator

from pipeline.inputs.objects import Entry
from pipeline.watch.api import Api, ApiError
from pipeline.watch.kinds import api_version, watched_paths

_FOR_EXPLAIN = {
    "Job": ("/apis/batch/v1/jobs", {}),
    "Event": ("/api/v1/events", {"fieldSelector": "reason=FailedCreate"}),
}


def list_cluster(api: Api, name: str, warn: Callable[[str], None], for_explain: bool = False) -> Iterator[Entry]:
    """Only pods and nodes are a must: sizing knows what to do about an input without the other kinds."""
    sources: dict[str, tuple[str, dict[str, str]]] = {kind: (path, {}) for kind, path in watched_paths(api).items()}
    for kind, (path, params) in (sources | _FOR_EXPLAIN if for_explain else sources).items():
        try:
            for page in api.pages(path, **params):
                for item in page["items"] or ():
                    yield Entry(name, name, None, None, item | {"kind": kind, "apiVersion": api_version(path)})
        except ApiError as error:
            if error.status not in (403, 404) or kind in ("Pod", "Node"):
                raise
            warn(f"{name}: cannot list {path.rpartition('/')[2]} ({error.status}), so the answer leaves them out")
