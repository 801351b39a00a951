"""Serves simulated clusters over HTTP, each under its own path, so that the real watcher and actuator can use them."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import orjson

from pipeline.model.base import Fault, Json
from pipeline.sim.store import Store
from pipeline.watch.api import ApiError


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    stores: dict[str, Store]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, *_: object) -> None:
        """Requests are not worth a line each."""

    def _answer(self) -> None:
        url = urlsplit(self.path)
        cluster, _, path = url.path[1:].partition("/")
        params = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            if (store := self.server.stores.get(cluster)) is None:
                raise ApiError(f"no cluster {cluster}", 404)
            if "watch" in params:
                self._watch(
                    store, path.rpartition("/")[2], int(params["resourceVersion"]), int(params["timeoutSeconds"])
                )
                return
            status, answer = (200, store.call(self.command, f"/{path}", orjson.loads(body) if body else None, **params))
        except ApiError as error:
            status, answer = error.status, {"message": str(error)}
        data = orjson.dumps(answer)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = _answer

    def _watch(self, store: Store, plural: str, version: int, seconds: int) -> None:
        store.lines_after(plural, version, 0)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        deadline = time.monotonic() + seconds
        with suppress(ApiError):
            while (left := deadline - time.monotonic()) > 0:
                lines, version = store.lines_after(plural, version, left)
                for line in lines:
                    self._chunk(line)
        self._chunk(
            orjson.dumps({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(version)}}}) + b"\n"
        )
        self._chunk(b"")

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def serve_stores(
    stores: dict[str, Store], address: tuple[str, int] = ("127.0.0.1", 0), advertise: str = "127.0.0.1"
) -> Json:
    """Returns a kubeconfig with one context for each cluster."""
    try:
        server = _Server(address, _Handler)
    except OSError as error:
        raise Fault(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
    server.stores = stores
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": next(iter(stores)),
        "users": [{"name": "anyone", "user": {"token": "none"}}],
        "clusters": [
            {"name": name, "cluster": {"server": f"http://{advertise}:{server.server_port}/{name}"}} for name in stores
        ],
        "contexts": [{"name": name, "context": {"cluster": name, "user": "anyone"}} for name in stores],
    }
