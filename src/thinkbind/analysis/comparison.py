"""`RequestComparison`: two requests that a classifier compares, and references to their text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from thinkbind.analysis.excerpts import Excerpt
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding import canonical
from thinkbind.binding.history import Block, TextSpan, Tool


class RequestComparison(NamedTuple):
    """Digests are enough to name a cause. Text, if there is a `text_reader`, tells a few similar causes apart."""

    before: Exchange  # the request that a failing block came from
    after: Exchange  # the request in which it fails
    text_reader: TextReader | None


class PartReference(Struct, frozen=True, gc=False):
    """A block of the message or system prompt at `text_span`, or a tool of the tool list there."""

    text_span: TextSpan | None = None
    part: Block | Tool | None = None

    def read_value(self, text_reader: TextReader | None) -> Any:
        """Return the canonical form of the part, or None if there is no part or no text."""
        part = self.part
        if not (text_reader and self.text_span and part and (text := text_reader.read_bytes(self.text_span))):
            return None
        value = canonical.decode_canonical_json(text)
        if isinstance(part, Tool):
            return canonical.canonicalize_tool(value[part.index])
        message = value if isinstance(value, dict) else {"content": value}
        if part.kind == "effort":
            return message["output_config"]
        form = canonical.canonicalize_block(canonical.convert_to_blocks(message["content"])[part.index]) or {}
        clear_at = message.get("clear_at")
        return form if clear_at in (None, "never") else {**form, "clear_at": clear_at}


class PartDifference(Struct, frozen=True, gc=False):
    """Two parts, and the function that quotes their values. It reads no text until `build_excerpt` is called."""

    quote_values: Callable[[Any, Any], Excerpt]
    before: PartReference
    after: PartReference

    def build_excerpt(self, text_reader: TextReader) -> Excerpt:
        """Return the excerpt of the two parts."""
        return self.quote_values(self.before.read_value(text_reader), self.after.read_value(text_reader))
