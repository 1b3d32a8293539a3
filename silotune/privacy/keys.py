"""A site's two private keys, and other files that only their owner may read."""

import os
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from silotune.errors import InputError

NODE, ROSTER = "node.key", "roster.key"
"""The first identifies the SuperNode to Flower. The second makes the masks of a secure sum."""

_PEM, _PLAIN = serialization.Encoding.PEM, serialization.NoEncryption()


def write_secret(path: Path, content: bytes) -> None:
    """Atomically, with mode 0600 from the first byte, and owned like its folder."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        if os.geteuid() == 0:
            owner = path.parent.stat()
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def private_pem(key: ec.EllipticCurvePrivateKey | X25519PrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, _PLAIN)


def make_node_key(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP384R1())
    write_secret(folder / NODE, key.private_bytes(_PEM, serialization.PrivateFormat.OpenSSH, _PLAIN))


def make_roster_key(folder: Path) -> X25519PrivateKey:
    key = X25519PrivateKey.generate()
    write_secret(folder / ROSTER, private_pem(key))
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
