"""Separates a model's reasoning from its answer.

A model server with a reasoning parser sends them in separate fields, and tags in the text are then part of the answer.
Other servers leave one `<think>` section at the start of the text. If the chat template wrote the opening tag into the
prompt, the reply starts inside that section. Everything after the first `</think>` is the answer.
"""

from collections.abc import Callable
from enum import Enum, auto

from thinkbind.backends.openai.scanner import MarkerScanner

THINK_OPEN_TAG = "<think>"
THINK_CLOSE_TAG = "</think>"
_JSON_START_CHARACTERS = '{["-0123456789tfn'


class _Section(Enum):
    START = auto()  # the text so far may be the start of the opening tag
    REASONING = auto()
    ANSWER = auto()
    POSSIBLE_ANSWER = auto()  # buffered until the end of the stream


class ReasoningSplitter:
    """Routes streamed model output to the callbacks `on_reasoning` and `on_text`.

    `starts_in_reasoning` says that the template has written the opening tag. A JSON grammar may then keep the model
    from closing it, so with structured output, pass `is_json_answer` to test whether the whole text is the answer.
    """

    def __init__(
        self,
        on_reasoning: Callable[[str], None],
        on_text: Callable[[str], None],
        starts_in_reasoning: bool,
        is_json_answer: Callable[[str], bool] | None = None,
    ) -> None:
        self._on_reasoning = on_reasoning
        self._on_text = on_text
        self._starts_in_reasoning = starts_in_reasoning
        self._is_json_answer = is_json_answer
        self._close_tag_scanner = MarkerScanner([THINK_CLOSE_TAG])
        self._section = _Section.START
        self._buffer = ""

    def feed_reasoning(self, text: str) -> None:
        """Process a chunk of the reasoning field. All later content is the answer."""
        if self._section is not _Section.ANSWER:
            self._flush_buffers()
            self._section = _Section.ANSWER
        self._on_reasoning(text)

    def feed_content(self, text: str) -> None:
        """Process a chunk of the `content` field."""
        if self._section is _Section.START:
            text = self._classify_leading_text(text)
        if self._section is _Section.POSSIBLE_ANSWER:
            self._buffer += text
        if self._section is _Section.REASONING:
            reasoning, tag, text = self._close_tag_scanner.feed_text(text)
            self._on_reasoning(reasoning)
            if tag:
                self._section = _Section.ANSWER
        if self._section is _Section.ANSWER:
            self._on_text(text)

    def finish_stream(self) -> None:
        """Flush all buffered text."""
        if self._section is _Section.POSSIBLE_ANSWER:
            text = self._drain_buffer()
            is_answer = self._is_json_answer and self._is_json_answer(text)
            self._section = _Section.ANSWER if is_answer else _Section.REASONING
            self.feed_content(text)
        self._flush_buffers()

    def _classify_leading_text(self, text: str) -> str:
        """Leave the section `START` once `text` shows whether the opening tag is there. Return the unprocessed text."""
        text = (self._drain_buffer() + text).lstrip()
        if text.startswith(THINK_OPEN_TAG):
            self._section = _Section.REASONING
            return text.removeprefix(THINK_OPEN_TAG)
        if THINK_OPEN_TAG.startswith(text):
            self._buffer = text
        elif not self._starts_in_reasoning:
            self._section = _Section.ANSWER
        elif self._is_json_answer and text[0] in _JSON_START_CHARACTERS:
            self._section = _Section.POSSIBLE_ANSWER
        else:
            self._section = _Section.REASONING
        return text

    def _flush_buffers(self) -> None:
        callback = self._on_reasoning if self._starts_in_reasoning else self._on_text
        callback(self._drain_buffer())
        self._on_reasoning(self._close_tag_scanner.flush_buffer())

    def _drain_buffer(self) -> str:
        text = self._buffer
        self._buffer = ""
        return text
