"""Writes the certificate bundles that make a command trust one more authority, in addition to its existing roots."""

import os
import re
import ssl
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

# A client trusts only the file that one of these names.
_REPLACING_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS")
# A client adds the file to its built-in roots.
_EXTENDING_VARIABLES = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
# The OpenSSL of a relocated Python may name a default file that does not exist.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END (?:TRUSTED )?CERTIFICATE-----")


def write_bundles(directory: Path, authority_pem: bytes, variables: Mapping[str, str]) -> dict[str, Path]:
    """Write the bundles in `directory`, and return the path for each environment variable.

    Each has `authority_pem`, and the certificates that the user's `variables` name.
    """
    full_path = directory / "bundle.pem"
    extra_path = directory / "extra.pem"
    user_paths = [variables.get(name) for name in _REPLACING_VARIABLES]
    user_paths += variables.get("SSL_CERT_DIR", "").split(os.pathsep)
    _write_bundle(full_path, [authority_pem, *_read_files(user_paths), *_read_default_roots()])
    _write_bundle(extra_path, [authority_pem, *_read_files(map(variables.get, _EXTENDING_VARIABLES))])
    return dict.fromkeys(_REPLACING_VARIABLES, full_path) | dict.fromkeys(_EXTENDING_VARIABLES, extra_path)


def _write_bundle(path: Path, contents: Iterable[bytes]) -> None:
    """Write each distinct certificate in `contents` to `path`. A private key in the same file is not copied."""
    certificates = {b"".join(pem.split()): pem for content in contents for pem in _CERTIFICATE.findall(content)}
    path.write_bytes(b"\n".join([*certificates.values(), b""]))


def _read_default_roots() -> Iterator[bytes]:
    """Yield the roots that clients use without a variable: the system's, and those of the `certifi` package."""
    defaults = ssl.get_default_verify_paths()
    paths = [defaults.openssl_cafile, *_SYSTEM_BUNDLES]
    yield from list(_read_files(paths)) or _read_files([defaults.openssl_capath])
    if (certifi := find_spec("certifi")) and certifi.origin:  # importing it would take longer than reading the file
        yield from _read_files([str(Path(certifi.origin).with_name("cacert.pem"))])
    if sys.platform == "win32":
        for certificate in ssl.create_default_context().get_ca_certs(binary_form=True):
            yield ssl.DER_cert_to_PEM_cert(certificate).encode()


def _read_files(paths: Iterable[str | None]) -> Iterator[bytes]:
    """Yield the content of each readable file that is in `paths`, or in a directory in `paths`."""
    for path in dict.fromkeys(map(os.path.realpath, filter(None, paths))):
        with suppress(OSError):
            for file_path in Path(path).iterdir() if Path(path).is_dir() else [Path(path)]:
                with suppress(OSError):
                    if file_path.is_file():
                        yield file_path.read_bytes()
