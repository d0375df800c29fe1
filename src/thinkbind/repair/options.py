"""`RepairOptions`: the settings of repair that the commands and `Guard` share."""

from typing import NamedTuple

DEFAULT_LIFETIME_HOURS = 7 * 24
DEFAULT_MAX_STORAGE_MEGABYTES = 1024


class RepairOptions(NamedTuple):
    """How to repair."""

    restores_user_text: bool = False
    is_dry_run: bool = False  # report what would be done, and change no request
    sets_drop_block: bool = True  # on a request that cannot be repaired, unless the client chose a behaviour
    # Leaves the edits that a model without a recorded prefix accepts. `run` and `probe` repair those too.
    skips_accepted_edits: bool = False
    # Keeps the state across a refreshed bearer token. Set it only if no other user can send requests.
    ignores_bearer_token: bool = False
