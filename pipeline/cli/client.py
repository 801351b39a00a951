"""Asks a running pipeline's API."""

import orjson
import urllib3

from pipeline.model.base import Fault, InputError, Json


def ask_server(server: str, path: str, token: str | None, **query: str | None) -> Json:
    url = (server if "://" in server else f"http://{server}").rstrip("/")
    try:
        response = urllib3.request(
            "GET",
            f"{url}/api/v1/{path}",
            fields={name: value for name, value in query.items() if value},
            # Headers go out as Latin-1, which this turns into UTF-8.
            headers={"Authorization": f"Bearer {token}".encode().decode("latin-1")} if token else {},
            retries=False,
            timeout=urllib3.Timeout(connect=5, read=120),
        )
        if response.status == 401:
            raise InputError(f"{url} wants its token: set FLEETSCALE_TOKEN or --token-file")
        if response.status != 200:
            raise (InputError if response.status < 500 else Fault)(
                f"{url} answered {response.status}: {response.data[:200].decode(errors='replace')}"
            )
        answer: Json = orjson.loads(response.data)
    except urllib3.exceptions.HTTPError:
        raise Fault(f"no pipeline answers at {url}; start fleetscale run or audit, or pass --server") from None
    except orjson.JSONDecodeError:
        raise Fault(f"{url} is not a fleetscale dashboard") from None
    return answer
