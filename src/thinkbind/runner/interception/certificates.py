"""A certificate authority for one run. Its key exists only in memory."""

import os
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# The command's clock may be moved. Apple's platforms reject a server certificate that is valid for over 825 days.
_VALIDITY_BEFORE_NOW = timedelta(days=30)
_VALIDITY_AFTER_NOW = timedelta(days=790)


class CertificateAuthority:
    """Issues server certificates that pass strict RFC 5280 verification, the default since Python 3.13."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        # The name is unique because nested runs put several authorities in one bundle.
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"thinkbind {os.urandom(8).hex()}")])
        self._contexts: dict[str, ssl.SSLContext] = {}
        self.certificate_pem = self._sign_certificate(self._start_certificate(self._name, self._key, is_authority=True))

    def get_server_context(self, host: str) -> ssl.SSLContext:
        """Return a TLS server context with a certificate for `host`, which is issued on first use."""
        if host not in self._contexts:
            self._contexts[host] = self._create_server_context(host)
        return self._contexts[host]

    def _create_server_context(self, host: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "thinkbind")])
        builder = (
            self._start_certificate(subject, key, is_authority=False)
            .add_extension(x509.SubjectAlternativeName([_build_general_name(host)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        password = os.urandom(32).hex().encode()
        key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(password))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with _create_transient_file() as path:  # `ssl` loads a key only from a path
            path.write_bytes(self._sign_certificate(builder) + key_pem)
            context.load_cert_chain(path, password=password)
        return context

    def _start_certificate(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, is_authority: bool
    ) -> x509.CertificateBuilder:
        now = datetime.now(timezone.utc)
        key_usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _VALIDITY_BEFORE_NOW)
            .not_valid_after(now + _VALIDITY_AFTER_NOW)
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(key_usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _sign_certificate(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


@contextmanager
def _create_transient_file() -> Iterator[Path]:
    """Yield the path of a file that is in memory on Linux, and in a private temporary directory elsewhere."""
    if sys.platform == "linux" and hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        with os.fdopen(os.memfd_create("thinkbind")) as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory(prefix="thinkbind-") as directory:
            yield Path(directory, "server.pem")
