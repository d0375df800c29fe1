"""The options that control how captures are read."""

from msgspec import Struct


class ReaderOptions(Struct, frozen=True):
    """How to read captures. A field is a key, or a dotted path, in each record."""

    request_field: str | None = None  # by default, the request is found by its content
    response_field: str | None = None
    assume_thinking: bool = False  # analyze as if every reply had thinking on a model that binds it
    group_by: str | None = None  # the field whose value becomes `Flow.owner`

    @property
    def has_body_fields(self) -> bool:
        """Whether the user has named the field of the request or of the response."""
        return bool(self.request_field or self.response_field)

    @property
    def needs_general_path(self) -> bool:
        """Whether each record must be decoded whole, because these options change its request or its response."""
        return self.has_body_fields or self.assume_thinking
