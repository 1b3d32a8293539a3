"""A site's two private keys."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from silotune.errors import InputError
from silotune.io.atomic import write_atomically

NODE, ROSTER = "node.key", "roster.key"
"""The first identifies the SuperNode to Flower. The second makes the masks of a secure sum."""

_PEM, _PLAIN = serialization.Encoding.PEM, serialization.NoEncryption()


def private_pem(key: ec.EllipticCurvePrivateKey | X25519PrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, _PLAIN)


def make_node_key(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP384R1())
    write_atomically(folder / NODE, key.private_bytes(_PEM, serialization.PrivateFormat.OpenSSH, _PLAIN), secret=True)


def make_roster_key(folder: Path) -> X25519PrivateKey:
    key = X25519PrivateKey.generate()
    write_atomically(folder / ROSTER, private_pem(key), secret=True)
    return key


def node_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key((folder / NODE).read_bytes(), None)
    except (OSError, ValueError, TypeError):
        raise _unusable(folder / NODE) from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise _unusable(folder / NODE)
    return key


def roster_key(folder: Path) -> X25519PrivateKey:
    try:
        key = serialization.load_pem_private_key((folder / ROSTER).read_bytes(), None)
    except (OSError, ValueError, TypeError):
        raise _unusable(folder / ROSTER) from None
    if not isinstance(key, X25519PrivateKey):
        raise _unusable(folder / ROSTER)
    return key


def _unusable(path: Path) -> InputError:
    return InputError(f"The key {path} is missing, unreadable or damaged. Restore it, or run `silotune site rekey`.")
