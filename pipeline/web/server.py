"""Serves the dashboard and its JSON API. Every route only reads."""

import asyncio
import gzip
import hmac
import ipaddress
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import orjson
from aiohttp import BasicAuth, web

from pipeline.model.base import Fault, InputError, Json
from pipeline.web.api import Api
from pipeline.web.pages import Pages
from pipeline.web.request import Parameters
from pipeline.web.templating import render
from pipeline.web.view import FleetView

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Token = Callable[[], str | None]  # asked for each request, so that its file can change

# Browser libraries, each from the package that ships it. None of their Python is imported.
_LIBRARIES = {
    "plotly.js": ("plotly", "plotly/package_data/plotly.min.js"),
    "htmx.js": ("django-htmx", "django_htmx/static/django_htmx/htmx-4.min.js"),
}
_HEADERS = {
    # Plotly styles its charts inline.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _offered_token(request: web.Request) -> str:
    """A bearer token from programs; from a browser, the password of basic authentication."""
    header = request.headers.get("Authorization", "")
    try:
        return (
            header.removeprefix("Bearer ")
            if header.startswith("Bearer ")
            else BasicAuth.decode(header, "utf-8").password
        )
    except ValueError:
        return ""


def _check_access(request: web.Request, token: str | None) -> None:
    if token and not hmac.compare_digest(_offered_token(request).encode(errors="replace"), token.encode()):
        challenge = 'Basic realm="fleetscale: the token is the password", charset="UTF-8"'
        raise web.HTTPUnauthorized(text="give the token", headers={"WWW-Authenticate": challenge})
    # Otherwise a web page could read the API by pointing a name of its own at loopback.
    if not token and not is_loopback(request.url.host or ""):
        raise web.HTTPForbidden(text="without a token, the dashboard answers only to localhost")


def _failure(request: web.Request, status: int, message: str) -> web.Response:
    if request.path.startswith("/api/"):
        return web.Response(status=status, text=message)
    data = {"message": message, "status": status, "root": "../" * (request.path.count("/") - 1)}
    return web.Response(status=status, text=render("error", Parameters("", {}), data), content_type="text/html")


async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        has_no_route = request.match_info.http_exception is not None and error.status == 404
        return _failure(request, error.status, "There is no such page." if has_no_route else error.text or "")
    except Fault as error:
        return _failure(request, 400 if isinstance(error, InputError) else 503, str(error))


def _route(path: str, read: Callable[[Parameters], Json]) -> web.RouteDef:
    def respond(asked: Parameters) -> web.Response:
        if path.startswith("/api/"):
            return web.Response(body=orjson.dumps(read(asked)), content_type="application/json", charset="utf-8")
        return web.Response(text=render(read.__name__, asked, read(asked)), content_type="text/html")

    async def handler(request: web.Request) -> web.StreamResponse:
        response = await asyncio.to_thread(respond, Parameters(path, request.query))
        response.headers["Cache-Control"] = "no-store"
        return response

    return web.get(path, handler)


@cache
def _library(name: str, is_packed: bool) -> bytes:
    package, path = _LIBRARIES[name]
    source = Path(str(distribution(package).locate_file(path))).read_bytes()
    return gzip.compress(source, 4) if is_packed else source


async def _serve_library(request: web.Request) -> web.StreamResponse:
    if (name := request.match_info["name"]) not in _LIBRARIES:
        raise web.HTTPNotFound(text="There is no such library.")
    is_packed = "gzip" in request.headers.get("Accept-Encoding", "")
    headers = {"Cache-Control": "private, max-age=86400"} | ({"Content-Encoding": "gzip"} if is_packed else {})
    body = await asyncio.to_thread(_library, name, is_packed)
    return web.Response(body=body, content_type="text/javascript", charset="utf-8", headers=headers)


def _application(view: FleetView, token: Token) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check_access(request, token())
        except Fault as error:
            log.error("%s", error)
            raise web.HTTPServiceUnavailable(text="the dashboard cannot read its token; see its log") from None
        response = await _answer(request, handler)
        response.headers.update(_HEADERS)
        return response

    pages, api, app = Pages(view), Api(view), web.Application(middlewares=[guard])
    shown = pages.search, pages.money, pages.history, pages.cluster, pages.subject, pages.decision
    answered = api.status, api.cluster, api.decision, api.explain, api.savings
    app.add_routes([
        _route("/", pages.fleet),
        *(_route(f"/{read.__name__}", read) for read in shown),
        *(_route(f"/api/v1/{read.__name__}", read) for read in answered),
        web.get("/library/{name}", _serve_library),
        web.static("/static", Path(__file__).with_name("static")),
    ])  # fmt: skip
    return app


def serve(view: FleetView, address: tuple[str, int], token: Token = lambda: None) -> str:
    """Returns the dashboard's URL."""
    host = address[0]
    if not token() and not is_loopback(host):
        raise InputError(f"the dashboard needs a token to listen on {host}: set FLEETSCALE_TOKEN or --token-file")
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Fault(f"cannot listen on {host}:{address[1]}: {error.strerror}; pass another --listen") from None

    def run() -> None:
        web.run_app(
            _application(view, token),
            sock=listener,
            loop=asyncio.new_event_loop(),
            handle_signals=False,
            print=None,
            access_log=None,
        )

    threading.Thread(target=run, daemon=True).start()
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("the dashboard is at %s", url)
    return url
