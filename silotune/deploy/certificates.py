"""A federation's own certificate authority, and the two server certificates that it signs."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.privacy.keys import private_pem

CA, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"

_CA_DAYS, _SERVER_DAYS = 3650, 397
_CA_NAME = "Silotune federation CA"


class Authority:
    def __init__(self, key_file: Path) -> None:
        try:
            key = serialization.load_pem_private_key(key_file.read_bytes(), None)
        except (OSError, ValueError, TypeError):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InputError(f"The CA's key {key_file} is missing, unreadable or damaged. Put it back.")
        self._key = key

    @staticmethod
    def create(key_file: Path) -> "Authority":
        write_atomically(key_file, private_pem(ec.generate_private_key(ec.SECP384R1())), secret=True)
        return Authority(key_file)

    def certificate(self) -> bytes:
        """Newly dated. Its key and name never change, so an earlier one stays good until it expires."""
        builder = self._builder(_CA_NAME, self._key.public_key(), _CA_DAYS, signs=True)
        return self._signed(builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True))

    def issue(self, folder: Path, hosts: Sequence[str]) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        builder = (
            self._builder(f"Silotune {folder.name}", key.public_key(), _SERVER_DAYS, signs=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([_host(host) for host in hosts]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        write_atomically(folder / KEY, private_pem(key), secret=True)
        write_atomically(folder / CERTIFICATE, self._signed(builder))

    def _builder(self, name: str, key: ec.EllipticCurvePublicKey, days: int, *, signs: bool) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
        return (
            x509.CertificateBuilder(_name(_CA_NAME), _name(name), key, x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=days - 1))
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _signed(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA384()).public_bytes(serialization.Encoding.PEM)


def days_left(pem: bytes) -> int:
    """Raises `ValueError` if this is no certificate."""
    return (x509.load_pem_x509_certificate(pem).not_valid_after_utc - datetime.now(UTC)).days


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
