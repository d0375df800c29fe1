"""Identifies the proxy's clients without storing their credentials."""

import os

from blake3 import blake3

from thinkbind.server.accounts import parse_aws_key_id

# Random for each process, so that nobody can test a guessed API key against a tenant id.
_SECRET = os.urandom(32)


def compute_tenant_id(headers: dict[bytes, bytes]) -> str:
    """Return a keyed hash of the credentials in `headers`. Of an AWS signature, only the access key id counts."""
    authorization = headers.get(b"authorization", b"")
    authorization = parse_aws_key_id(authorization) or authorization
    credentials = b"\n".join((headers.get(b"x-api-key", b""), headers.get(b"api-key", b""), authorization))
    return blake3(credentials, key=_SECRET).hexdigest(8)
