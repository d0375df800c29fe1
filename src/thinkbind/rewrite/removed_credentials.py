"""Stops a repair that would resend a credential that the client has removed."""

from functools import cache

from thinkbind.credentials import get_environment_secrets, mask_credentials
from thinkbind.rewrite.fallback import FallbackReason, UnrepairableEditError

# Reading the environment takes longer than scanning the changed lines.
_get_cached_secrets = cache(get_environment_secrets)


def check_no_credential_removed(old_text: str, new_text: str) -> None:
    """Raise `UnrepairableEditError` if a word of `old_text` holds a credential and is not a word of `new_text`."""
    masked_text = mask_credentials(old_text, _get_cached_secrets())
    if masked_text != old_text and set(old_text.split()).difference(masked_text.split(), new_text.split()):
        raise UnrepairableEditError(FallbackReason.CREDENTIAL_REMOVED)
