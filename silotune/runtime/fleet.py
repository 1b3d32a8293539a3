"""A site's client for the gateway, what its failures mean, and single calls for a site whose node is not running."""

import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from silotune.errors import InputError
from silotune.io.logs import printable
from silotune.runtime.control import key_bytes
from silotune.schema.site import Connection

FAILURES = (httpx.HTTPError, ValueError)
"""All that a call raises. The second is for an answer that is not Flower's."""

_FASTEST, _SLOWEST = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
# An HTTP date is in whole seconds, so a clock is called wrong a little before the SuperLink would reject it.
_MARGIN = 2.0


@dataclass(frozen=True)
class Fault:
    cause: str
    """One sentence for a non-specialist."""
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


NOT_ADMITTED = Fault("This site's key is not admitted, or was revoked.", "Send card.toml to the operator.")


def fleet_client(connection: Connection, ca: Path, key: EllipticCurvePrivateKey, timeout: float) -> FleetHttpClient:
    """It trusts `ca` alone, and follows no redirect."""
    http = _http(connection, ca, timeout)
    interceptors = RuntimeVersionHttpInterceptor("SuperNode"), NodeAuthHttpInterceptor(key, key.public_key())
    client = FleetHttpClient(f"https://{connection.address}", interceptors=interceptors)
    client.close()
    client._client = http
    return client


def explain(error: Exception, address: str) -> Fault:
    """For one of `FAILURES`."""
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        if status == 401:
            return clock_fault(error.response) or NOT_ADMITTED
        if status == 412:
            return NOT_ADMITTED
        if status >= 500:
            return Fault(f"The coordinator at {address} is failing, with status {status}.", "Tell the operator.")
        return Fault(f"{address} answers with status {status}.", "Check the address.")
    if isinstance(error, httpx.TransportError):
        # A proxy chooses some of this text.
        reason = printable(str(error))[:200].rstrip(".") or type(error).__name__
        if "CERTIFICATE" in reason:
            return Fault(
                f"The certificate at {address} is not one that this site trusts ({reason}).",
                "Check this machine's date, and ask the operator for the CA.",
            )
        return Fault(
            f"The site cannot reach {address} ({reason}).", "Check the address, the firewall and `connection.proxy`."
        )
    return Fault(f"What answers at {address} is no Flower SuperLink.", "Check the address.")


def clock_fault(response: httpx.Response) -> Fault | None:
    """If this machine's clock is so far from the date of a fresh response that signed calls fail, or nearly do."""
    try:
        lead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp() - 0.5
    except (KeyError, ValueError):
        return None
    if _MARGIN - _SLOWEST < lead < _FASTEST - _MARGIN:
        return None
    way, limit = ("ahead of", _FASTEST) if lead > 0 else ("behind", _SLOWEST)
    return Fault(
        f"This machine's clock is about {abs(lead):,.0f} s {way} the coordinator's, which accepts less than {limit} s.",
        "Set both clocks by NTP.",
    )


def connection_fault(connection: Connection, ca: Path, key: EllipticCurvePrivateKey) -> str | None:
    """What is wrong and how to mend it, or None if the SuperLink knows this key. The node stays offline."""
    try:
        # The SuperLink looks the key up before it objects to the interval, which changes nothing.
        with fleet_client(connection, ca, key, timeout=15) as client:
            client.ActivateNode(ActivateNodeRequest(public_key=key_bytes(key.public_key()), heartbeat_interval=0))
        raise ValueError("A SuperLink refuses that interval.")
    except InputError as error:
        return str(error)
    except FAILURES as error:
        response = error.response if isinstance(error, httpx.HTTPStatusError) else None
        if response is not None and response.status_code == 400 and "heartbeat" in response.text:
            return None
        return str(explain(error, connection.address))


def clock_warning(connection: Connection, ca: Path) -> str | None:
    """For a site that connects, and whose clock has little room left to drift."""
    with suppress(httpx.HTTPError), _http(connection, ca, timeout=15) as client:
        if fault := clock_fault(client.get(f"https://{connection.address}/health")):
            return str(fault)
    return None


def take_offline(connection: Connection, ca: Path, key: EllipticCurvePrivateKey, node: int) -> None:
    """For a node that died. Otherwise the run waits a minute for it, and it cannot connect again until then."""
    with suppress(InputError, *FAILURES), fleet_client(connection, ca, key, timeout=10) as client:
        client.DeactivateNode(DeactivateNodeRequest(node_id=node))


def _http(connection: Connection, ca: Path, timeout: float) -> httpx.Client:
    try:
        trusted = ssl.create_default_context(cafile=ca)
    except OSError:
        raise InputError(f"{ca} is missing or no certificate, so copy it from the operator's invitation.") from None
    try:
        return httpx.Client(verify=trusted, timeout=timeout, proxy=connection.proxy)
    except (ValueError, ImportError, httpx.InvalidURL):
        # The library's own message would show a password.
        raise InputError(
            "The proxy in `connection.proxy` or HTTPS_PROXY is not of the form http://HOST:PORT."
        ) from None
