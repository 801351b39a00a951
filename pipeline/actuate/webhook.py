"""Any other provider, behind a signed HTTP call. docs/actuators.md has the contract."""

import hmac
import secrets
import time
from collections.abc import Callable, Iterator

import orjson
import urllib3

from pipeline.actuate.provider import Flaw, ListNodes, PoolState, Refused, provider_id
from pipeline.model.base import MALFORMED, Fault, Json
from pipeline.model.config import WebhookActuator
from pipeline.model.times import SECOND, format_time
from pipeline.transport.access import read_secret
from pipeline.watch import fence

ATTEMPTS = 3
MOST_ANSWER_BYTES = 65_536


def sign(secret: str, timestamp: str, body: bytes) -> str:
    return "sha256=" + hmac.new(secret.encode(), timestamp.encode() + b"." + body, "sha256").hexdigest()


def _described(node: Json) -> Json:
    return {"name": node["metadata"]["name"], "uid": node["metadata"]["uid"], "provider_id": provider_id(node)}


class WebhookProvider:
    def __init__(self, config: WebhookActuator, cluster: str, pool: str) -> None:
        self._config, self._subject = config, {"schema": 1, "cluster": cluster, "pool": pool}
        self._http = urllib3.PoolManager(
            ca_certs=config.ca_file, timeout=urllib3.Timeout(total=config.timeout / SECOND), retries=False
        )
        self._secret()

    def _secret(self) -> str:
        return read_secret("the webhook's secret", self._config.secret_file, self._config.secret_env)

    def _post(self, action: str, key: str, **fields: object) -> Json:
        body = orjson.dumps({**self._subject, "action": action, "key": key, **fields})
        problem = ""
        for attempt in range(ATTEMPTS):
            time.sleep(attempt**2 / 2)
            fence.check()
            timestamp = str(int(time.time()))
            headers = {
                "Content-Type": "application/json",
                "Idempotency-Key": key,
                "X-Fleetscale-Timestamp": timestamp,
                "X-Fleetscale-Signature": sign(self._secret(), timestamp, body),
            }
            try:
                with self._http.request(
                    "POST", self._config.url, body=body, headers=headers, preload_content=False, redirect=False
                ) as response:
                    status, answer = response.status, response.read(MOST_ANSWER_BYTES)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                # The error's text holds the address, which must stay out of the log.
                problem = f"cannot be reached ({type(error).__name__})"
                continue
            if status == 200:
                return self._read(answer)
            said = f"answered {status}: {answer[:200].decode(errors='replace')}"
            if status < 500 and status not in (408, 429):
                raise (Fault if problem else Refused)(f"the webhook {said}")
            problem = said
        raise Fault(f"the webhook {problem}")

    @staticmethod
    def _read(answer: bytes) -> Json:
        try:
            found: Json = orjson.loads(answer)
            if type(found["size"]) is int and 0 <= found["size"] < 2**31:
                return found
        except MALFORMED:
            pass
        raise Fault('the webhook must answer with a JSON object such as {"size": 3}')

    def state(self, since: int) -> PoolState:
        answer = self._post("status", secrets.token_hex(16), since=format_time(since))
        no_removals = None if answer.get("can_remove") is True else "the webhook does not say can_remove: true"
        lost = answer.get("lost")
        return PoolState(
            answer["size"],
            no_removals=no_removals,
            lost=lost if type(lost) is int and lost > 0 else None,
            failure=str(answer["failure"])[:500] if answer.get("failure") else None,
        )

    def flaws(self, pool: str, nodes: dict[str, Json], pool_of: Callable[[Json], str | None]) -> Iterator[Flaw]:
        yield from ()  # The protocol does not say which machines the receiver has.

    def grow(self, size: int, key: str) -> int:
        return int(self._post("scale_up", key, size=size)["size"])

    def remove(self, node: Json, key: str, least: int) -> int:
        return int(self._post("remove", key, node=_described(node), min=least)["size"])

    def took_effect(self, node: Json, key: str) -> bool:
        return False  # Only repeating the request would tell.

    def cancel_removal(self, node: Json, key: str) -> None:
        """The receiver does a removal whole or not at all."""

    def withdraw(self, size: int, list_nodes: ListNodes, key: str) -> int:
        return int(self._post("withdraw", key, size=size, registered=list(map(_described, list_nodes())))["size"])
