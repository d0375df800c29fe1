"""Validation of the server's config file."""

import pytest

from thinkbind.errors import ThinkbindError
from thinkbind.server.accounts import Accounts
from thinkbind.server.config import load_config

HASH = f'key_hashes = ["{"a" * 64}"]'


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("[accounts", "line 1|end of document"),
        ("", "there is no account"),
        ("version = 2", "version"),
        ("[accounts.a]", "accounts.a: `key_hashes` or `key_variables` is required"),
        ('[accounts.a]\nkeys = ["x"]', "unknown field `keys`"),
        ('[accounts.a]\nkey_hashes = ["x"]', "key_hashes"),
        ('[accounts.a]\nkey_variables = ["NOT_SET_HERE"]', "NOT_SET_HERE is not set"),
        (f'[accounts.a]\n{HASH}\ncreated = "May"', "accounts.a.created"),
        (f'[accounts.a]\n{HASH}\nlinks = ["b"]', "no account 'b'"),
        (f"[accounts.a]\n{HASH}\n[accounts.b]\n{HASH}", "shares a key"),
    ],
)
def test_invalid_config_names_the_error(tmp_path, config, expected):
    (tmp_path / "server.toml").write_text(config)
    with pytest.raises(ThinkbindError, match=expected):
        Accounts(load_config(tmp_path / "server.toml").accounts)
