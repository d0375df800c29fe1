"""Locates the directory for data that persists across restarts."""

import os
from pathlib import Path


def get_home_directory() -> Path:
    """Return `$THINKBIND_HOME`, or else the operating system's user data directory for thinkbind."""
    if configured_path := os.environ.get("THINKBIND_HOME"):
        return Path(configured_path).expanduser()
    import platformdirs

    return platformdirs.user_data_path("thinkbind")
