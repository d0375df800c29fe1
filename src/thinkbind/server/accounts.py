"""Authentication: maps API keys to accounts."""

import hashlib
import os
import re
from datetime import date, datetime, time, timezone
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Struct

from thinkbind.binding.state import Account
from thinkbind.errors import ThinkbindError
from thinkbind.protocol.errors import ApiError

ENFORCED_SINCE = datetime(2026, 8, 31, tzinfo=timezone.utc)
_AWS_KEY_ID_PATTERN = re.compile(rb"AWS4-\S+ Credential=([^/]+)/")


class AccountConfig(Struct, forbid_unknown_fields=True):
    """One `[accounts.NAME]` table of the config file."""

    key_hashes: list[Annotated[str, Meta(pattern="^(sha256:)?[0-9a-fA-F]{64}$")]] = []
    key_variables: list[str] = []
    created: Any = None  # a TOML date or date-time
    links: list[str] = []


def hash_key(key: bytes) -> str:
    """Return the SHA-256 digest of an API key, in hexadecimal."""
    return hashlib.sha256(key).hexdigest()


def extract_api_key(headers: dict[bytes, bytes], trust_aws_key_id: bool = True) -> bytes:
    """Return the API key in `headers`, or empty bytes if there is none.

    An AWS access key id identifies a client but is not a secret, so it counts only with `trust_aws_key_id`.
    """
    if key := headers.get(b"x-api-key"):
        return key
    authorization = headers.get(b"authorization", b"")
    if authorization[:7].lower() == b"bearer ":
        return authorization[7:].strip()
    return parse_aws_key_id(authorization) if trust_aws_key_id else b""


def parse_aws_key_id(authorization: bytes) -> bytes:
    """Return the access key id of a SigV4 `authorization` header, whose other parts differ in each request."""
    match = _AWS_KEY_ID_PATTERN.match(authorization)
    return match[1] if match else b""


@lru_cache(maxsize=4096)
def derive_account(key: bytes) -> Account:
    """Return the account of `key` on a server without configured accounts. It is legacy if `key` contains "legacy"."""
    return Account(hash_key(key)[:16], legacy=b"legacy" in key)


class Accounts:
    """The accounts of a server. If none is configured, every API key is accepted as a separate account."""

    def __init__(self, configured: dict[str, AccountConfig] | None = None, source: str = "config") -> None:
        self.accepts_any_key = not configured
        self._accounts_by_key_hash: dict[str, Account] = {}
        configured = configured or {}
        for name, config in configured.items():
            location = f"{source}: accounts.{name}"
            if unknown_links := set(config.links) - set(configured):
                raise ThinkbindError(f"{location}.links: there is no account {min(unknown_links)!r}")
            linked_names = {*config.links, *(other for other in configured if name in configured[other].links)}
            account = Account(name, _is_legacy(config.created, location), frozenset(linked_names))
            for key_hash in _collect_key_hashes(config, location):
                if self._accounts_by_key_hash.setdefault(key_hash, account) is not account:
                    raise ThinkbindError(
                        f"{location}: shares a key with the account {self._accounts_by_key_hash[key_hash].id!r}"
                    )

    def authenticate(self, headers: dict[bytes, bytes]) -> Account:
        """Return the account of the API key in `headers`. Raises `ApiError` (401) if the key is missing or unknown."""
        key = extract_api_key(headers, trust_aws_key_id=self.accepts_any_key)
        if not key:
            raise ApiError("x-api-key header is required", 401)
        account = derive_account(key) if self.accepts_any_key else self._accounts_by_key_hash.get(hash_key(key))
        if account is None:
            raise ApiError("invalid x-api-key", 401)
        return account

    def get_by_id(self, account_id: str, was_legacy: bool) -> Account:
        """Return the account with a stored `account_id`. Raises `ApiError` (401) if it is no longer configured."""
        if self.accepts_any_key:
            return Account(account_id, was_legacy)
        for account in self._accounts_by_key_hash.values():
            if account.id == account_id:
                return account
        raise ApiError("invalid x-api-key", 401)


def _is_legacy(created: Any, location: str) -> bool:
    """Return whether `created` is before `ENFORCED_SINCE`. A value without a time zone is in UTC."""
    if created is None:
        return False
    if not isinstance(created, date):
        raise ThinkbindError(f"{location}.created: expected an unquoted TOML date, such as 2026-03-01")
    created_at = created if isinstance(created, datetime) else datetime.combine(created, time())
    return (created_at if created_at.tzinfo else created_at.replace(tzinfo=timezone.utc)) < ENFORCED_SINCE


def _collect_key_hashes(config: AccountConfig, location: str) -> list[str]:
    hashes = [key_hash.removeprefix("sha256:").lower() for key_hash in config.key_hashes]
    for position, variable in enumerate(config.key_variables, 1):
        if not (key := os.environ.get(variable, "").strip()):
            # `variable` may be an API key that was entered by mistake, which must not be printed.
            name = variable if re.fullmatch("[A-Z_][A-Z0-9_]*", variable) else f"number {position}"
            raise ThinkbindError(f"{location}.key_variables: the environment variable {name} is not set")
        hashes.append(hash_key(key.encode()))
    if not hashes:
        raise ThinkbindError(f"{location}: `key_hashes` or `key_variables` is required")
    return hashes
