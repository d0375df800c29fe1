"""Finds markers in streamed text."""

from collections.abc import Sequence


class MarkerScanner:
    """Finds `markers` across chunk boundaries, by buffering any suffix that could be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._marker_prefixes = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._max_marker_length = max(map(len, markers), default=0)
        self._buffer = ""

    def feed_text(self, text: str) -> tuple[str, str | None, str]:
        """Scan the next chunk, and return the text before the marker, the marker, and the text after it.

        The marker that ends first is chosen. With no match, the result is `(text, None, "")`, less any buffered suffix.
        """
        text = self._buffer + text
        self._buffer = ""
        matches = [
            (index + len(marker), index, marker) for marker in self._markers if (index := text.find(marker)) >= 0
        ]
        if matches:
            end, start, marker = min(matches)
            return text[:start], marker, text[end:]
        for start in range(max(0, len(text) - self._max_marker_length + 1), len(text)):
            if text[start:] in self._marker_prefixes:
                self._buffer = text[start:]
                return text[:start], None, ""
        return text, None, ""

    def flush_buffer(self) -> str:
        """Return the buffered text and clear the buffer."""
        buffered = self._buffer
        self._buffer = ""
        return buffered
