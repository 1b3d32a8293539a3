"""A SuperLink's control API, from the operator's host."""

import hashlib
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.cli.build import build_fab_from_disk
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from silotune.errors import RunError
from silotune.io.logs import printable

Asked = TypeVar("Asked")
Answered = TypeVar("Answered")

_TO_START, _MOST_TO_START = 20.0, 600.0
"""Seconds to wait for a SuperLink of which nothing is known, and for one that is known to be starting."""


class UnreachableError(RunError):
    pass


@dataclass(frozen=True)
class Node:
    id: int
    name: str
    online: bool
    last_connected: str
    key: bytes


@dataclass(frozen=True)
class FlowerRun:
    finished: bool
    outcome: str
    """`completed`, `failed` or `stopped`, once it is finished."""
    details: str


class Control:
    def __init__(self, port: int, ca: Path, starting: Callable[[], bool] = lambda: False) -> None:
        self._address, self._starting = f"127.0.0.1:{port}", starting
        self._client = ControlHttpClient(f"https://{self._address}")
        self._client.close()
        # A proxy in the environment is for the outside world.
        self._client._client = httpx.Client(verify=ssl.create_default_context(cafile=ca), timeout=60, trust_env=False)

    def nodes(self) -> list[Node]:
        """Those that are admitted."""
        return [
            Node(node.node_id, node.name, node.status == "online", node.last_activated_at, node.public_key)
            for node in self._call(self._client.ListNodes, api.ListNodesRequest()).nodes_info
            if node.status != "unregistered"
        ]

    def register(self, name: str, key: EllipticCurvePublicKey) -> None:
        self._call(self._client.RegisterNode, api.RegisterNodeRequest(public_key=key_bytes(key), name=name))

    def unregister(self, node: Node) -> None:
        self._call(self._client.UnregisterNode, api.UnregisterNodeRequest(node_id=node.id))

    def start(self, app: Path, config: Mapping[str, str | bool]) -> int:
        bundle = build_fab_from_disk(app)
        request = api.StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle),
            override_config=user_config_to_proto(dict(config)),
        )
        return self._call(self._client.StartRun, request).run_id

    def runs(self) -> dict[int, FlowerRun]:
        return {
            key: FlowerRun(run.status.status == "finished", run.status.sub_status, run.status.details)
            for key, run in self._call(self._client.ListRuns, api.ListRunsRequest()).run_dict.items()
        }

    def stop(self, run: int) -> None:
        self._call(self._client.StopRun, api.StopRunRequest(run_id=run))

    def _call(self, method: Callable[[Asked], Answered], request: Asked) -> Answered:
        """Only a connection that was never made is tried again, since a call may have taken effect."""
        began = time.monotonic()
        while True:
            try:
                return method(request)
            except httpx.HTTPStatusError as error:
                raise RunError(f"The SuperLink refused: {printable(error.response.text)[:300]}") from None
            except httpx.TransportError as error:
                if "CERTIFICATE" in str(error):
                    raise RunError(
                        f"The certificate at {self._address} has expired, or is another federation's. Run "
                        "`silotune federation renew`, or check `control_port`."
                    ) from None
                patience = _MOST_TO_START if self._starting() else _TO_START
                if time.monotonic() - began > patience or not isinstance(error, httpx.ConnectError):
                    raise UnreachableError(
                        f"No SuperLink answers at {self._address}. Start it on this host, with `docker compose up -d` "
                        "or `silotune federation up`. If you have, its log says what is wrong."
                    ) from None
                time.sleep(0.5)


def key_bytes(key: EllipticCurvePublicKey) -> bytes:
    return public_key_to_bytes(key)
