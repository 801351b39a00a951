"""A Kubernetes API server, in plain JSON. The `kubernetes` client supplies credentials and connections."""

import os
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import orjson
import urllib3

from pipeline import __version__
from pipeline.model.base import MALFORMED, Fault, InputError, Json
from pipeline.watch import fence

PAGE_SIZE = 500
CONNECT_SECONDS = 5
READ_SECONDS = 60


class ApiError(Fault):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def _kubeconfig_path(kubeconfig: str | None) -> str:
    return kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")


def runs_in_cluster(kubeconfig: str | None) -> bool:
    has_kubeconfig = kubeconfig or any(map(os.path.exists, _kubeconfig_path(None).split(os.pathsep)))
    return not has_kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ


def _with_kubeconfig(kubeconfig: str | None, function: str, **arguments: Any) -> Any:
    import yaml
    from kubernetes import config

    path = _kubeconfig_path(kubeconfig)
    if not any(map(os.path.isfile, path.split(os.pathsep))):
        raise InputError(f"there is no kubeconfig at {path}; pass --kubeconfig, or give a file to read instead")
    try:
        return getattr(config, function)(config_file=path, **arguments)
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise InputError(f"{path}:{line}: the kubeconfig is not valid YAML") from None
    except (config.ConfigException, OSError, *MALFORMED) as error:
        raise InputError(f"{path}: {error}; see kubectl config get-contexts") from None


def current_context(kubeconfig: str | None) -> str:
    return str(_with_kubeconfig(kubeconfig, "list_kube_config_contexts")[1]["name"])


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)


class Api:
    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self._kubeconfig, self._context = kubeconfig, context
        self._client: Any = None
        self._lock = threading.Lock()

    def _credentials(self, stale: Any = None) -> tuple[Any, dict[str, str]]:
        from kubernetes import client, config

        with self._lock:
            if self._client is None or self._client is stale:
                settings = client.Configuration()
                if runs_in_cluster(self._kubeconfig):
                    if self._context:
                        raise InputError(f"the context {self._context} needs a kubeconfig, and this pod has none")
                    try:
                        config.load_incluster_config(settings)
                    except config.ConfigException as error:
                        raise InputError(f"in-cluster credentials: {error}") from None
                else:
                    _with_kubeconfig(
                        self._kubeconfig,
                        "load_kube_config",
                        context=self._context,
                        client_configuration=settings,
                        persist_config=False,
                    )
                settings.connection_pool_maxsize, settings.keep_alive = 16, True
                self._client = client.ApiClient(settings)
            auth = self._client.configuration.auth_settings().values()
            return self._client, {entry["key"]: entry["value"] for entry in auth if entry["value"]}

    def load_credentials(self) -> None:
        self._credentials()

    def _open(
        self, method: str, path: str, body: Json | None, params: Json, read_seconds: float
    ) -> urllib3.BaseHTTPResponse:
        client = None
        # The client does not renew a rotated or exec token by itself.
        for _ in range(2):
            client, headers = self._credentials(stale=client)
            headers |= {"Accept": "application/json", "User-Agent": f"fleetscale/{__version__}"}
            headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
            if "watch" not in params:
                headers["Accept-Encoding"] = "gzip"
            host = client.configuration.host.rstrip("/")
            fence.check()
            try:
                response: urllib3.BaseHTTPResponse = client.rest_client.pool_manager.request(
                    method,
                    host + path + (f"?{urlencode(params)}" if params else ""),
                    body=None if body is None else orjson.dumps(body),
                    headers=headers,
                    preload_content="watch" not in params,
                    timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=read_seconds),
                    # The API server sheds load with 429, and says when to come back. A budget refuses an eviction
                    # in the same way, and that must be decided afresh.
                    retries=urllib3.Retry(
                        0 if path.endswith("/eviction") else 3,
                        connect=0,
                        read=int(method == "GET"),
                        other=0,
                        redirect=False,
                        allowed_methods=None,
                        status_forcelist=[429],
                        raise_on_status=False,
                    ),
                )
                if response.status < 300:
                    return response
                failure = _failure(method, path, response)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                raise ApiError(f"cannot reach the API server at {host}: {_root_cause(error)}") from None
            # A credential plugin that fails leaves the client without any, and says so only in a log.
            is_anonymous = "authorization" not in map(str.lower, headers) and not client.configuration.cert_file
            if failure.status != 401 and not (failure.status == 403 and is_anonymous):
                raise failure
        hint = "; the request had no credentials: if the kubeconfig names an exec plugin, check that it runs here"
        raise ApiError(f"{failure}{hint}", failure.status) if is_anonymous else failure

    def call(self, method: str, path: str, body: Json | None = None, **params: object) -> Json:
        try:
            answer: Json = orjson.loads(self._open(method, path, body, params, READ_SECONDS).data)
        except orjson.JSONDecodeError:
            raise ApiError(f"{method} {path}: the answer is not JSON; is this a Kubernetes API server?") from None
        return answer

    def find(self, path: str, patch: Json | None = None) -> Json | None:
        """Reads or patches an object that may be gone."""
        try:
            return self.call("GET" if patch is None else "PATCH", path, patch)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, path: str, **params: str) -> Iterator[Json]:
        while True:
            page = self.call("GET", path, None, limit=PAGE_SIZE, **params)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            params["continue"] = token

    def items(self, path: str, **params: str) -> list[Json]:
        return [item for page in self.pages(path, **params) for item in page["items"] or ()]

    def watch(self, path: str, version: str, seconds: int, grace_seconds: int) -> Iterator[list[bytes]]:
        """Lines as they come, after one empty list that says the watch is open.

        The server ends the watch after `seconds`, so a connection that says nothing for longer is dead.
        """
        params = {"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        response = self._open("GET", path, None, params, seconds + grace_seconds)
        try:
            yield []
            rest = b""
            for chunk in response.stream(2**16):
                *lines, rest = (rest + chunk).split(b"\n")
                yield lines
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ApiError(f"the watch of {path} broke: {_root_cause(error)}") from None
        finally:
            response.close()

    def cluster_uid(self) -> str:
        return str(self.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"])


def _failure(method: str, path: str, response: urllib3.BaseHTTPResponse) -> ApiError:
    try:
        message = str(orjson.loads(response.data)["message"])
    except MALFORMED:
        message = response.reason or ""
    advice = {401: "; renew the credentials", 403: "; grant it (fleetscale doctor lists what each role needs)"}
    return ApiError(
        f"{method} {path}: {response.status} {message[:500]}{advice.get(response.status, '')}", response.status
    )
