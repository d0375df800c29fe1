"""`OwnerLabels`: the value of `--label-header` for each request, from a bounded set."""

import re
import threading
from collections.abc import Mapping

from thinkbind.credentials import mask_credentials
from thinkbind.errors import ThinkbindError

OTHER_OWNER = "other"
MAX_OWNER_COUNT = 100
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CREDENTIAL_HEADER = re.compile(r"authorization|api[-_]?key|cookie|token|secret|password")
_LABEL = re.compile(r"[\w .:@/+-]{1,64}")


class OwnerLabels:
    """Reads the header `name`. Raises `ThinkbindError` if that is no header name or holds credentials. Thread-safe."""

    def __init__(self, name: str) -> None:
        if not _HEADER_NAME.fullmatch(name):
            raise ThinkbindError(f"--label-header {name}: expected the name of a header, such as x-team")
        if _CREDENTIAL_HEADER.search(name.lower()):
            raise ThinkbindError(f"--label-header {name}: that header holds credentials, and a label is logged")
        self._name = name.lower().encode()
        self._owners: set[str] = set()
        self._lock = threading.Lock()

    def read_owner(self, headers: Mapping[bytes, bytes]) -> str:
        """Return the header's value, or "" without one. A malformed value, or one too many, is `OTHER_OWNER`."""
        owner = headers.get(self._name, b"").decode(errors="replace").strip()
        if not owner or owner in self._owners:
            return owner
        with self._lock:
            if len(self._owners) >= MAX_OWNER_COUNT or not _LABEL.fullmatch(owner) or mask_credentials(owner) != owner:
                return OTHER_OWNER
            self._owners.add(owner)
        return owner
