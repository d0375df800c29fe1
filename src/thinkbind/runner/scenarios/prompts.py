"""The prompts that a scenario gives to the agent. Each has a marker, by which its turn is recognized in a request."""

import re
import secrets


class PromptSource:
    """Generates numbered prompts, and finds the newest one in a request."""

    def __init__(self) -> None:
        self.issued_count = 0
        # Without a sandbox, an agent's stored history may hold the prompts of an earlier probe.
        self._marker = f"Probe {secrets.randbelow(900_000) + 100_000}, task "
        self._pattern = re.compile(self._marker.encode() + rb"(\d{1,9})")

    def issue_prompts(self, count: int) -> list[str]:
        """Return the next `count` prompts."""
        numbers = range(self.issued_count + 1, self.issued_count + count + 1)
        self.issued_count += count
        return [f"{self._marker}{number}: look into this with your tools, then answer briefly." for number in numbers]

    def find_newest_number(self, raw_body: bytes) -> int:
        """Return the highest number of a prompt in `raw_body`, or 0 if it holds none."""
        return max(map(int, self._pattern.findall(raw_body)), default=0)
