"""Single calls to the gateway for a site whose node is not running."""

import ssl
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from silotune.runtime.control import key_bytes
from silotune.schema.site import Connection

_STATUSES = {
    401: "The SuperLink does not accept this site's signature. Set this machine's clock.",
    412: "This site's key is not admitted, or was revoked. Send card.toml to the operator.",
    502: "The gateway answers, and the SuperLink behind it does not. Tell the operator.",
}


def connection_fault(connection: Connection, ca: Path, key: EllipticCurvePrivateKey) -> str | None:
    """What is wrong and how to mend it, or None if the SuperLink knows this key. The node stays offline."""
    try:
        client = _client(connection, ca, key)
    except OSError:
        return f"{ca} is missing, or no certificate. Copy it from the operator's invitation."
    try:
        # The SuperLink looks the key up before it objects to the interval, which changes nothing.
        with client:
            client.ActivateNode(ActivateNodeRequest(public_key=key_bytes(key.public_key()), heartbeat_interval=0))
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        if status == 400 and "heartbeat" in error.response.text:
            return None
        return _STATUSES.get(status, f"{connection.address} answers with status {status}. Check the address.")
    except httpx.TransportError as error:
        if "CERTIFICATE" in str(error):
            return f"The certificate at {connection.address} fails against {ca}: {error}. Ask the operator for the CA."
        return f"Cannot reach {connection.address}: {error}. Check the address, the firewall and `connection.proxy`."
    except ValueError:
        pass
    return f"What answers at {connection.address} is no Flower SuperLink. Check the address."


def take_offline(connection: Connection, ca: Path, key: EllipticCurvePrivateKey, node: int) -> None:
    """For a node that died. Otherwise the run waits a minute for it, and it cannot connect again until then."""
    with suppress(OSError, ValueError, httpx.HTTPError), _client(connection, ca, key) as client:
        client.DeactivateNode(DeactivateNodeRequest(node_id=node))


def _client(connection: Connection, ca: Path, key: EllipticCurvePrivateKey) -> FleetHttpClient:
    trusted = ssl.create_default_context(cafile=ca)
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    client = FleetHttpClient(f"https://{connection.address}", interceptors=[signer])
    client.close()
    client._client = httpx.Client(verify=trusted, timeout=15, proxy=connection.proxy)
    return client
