"""Determines with a test request whether a model's chat template writes the opening `<think>` tag."""

import asyncio
from contextlib import aclosing

from msgspec.structs import replace

from thinkbind.backends.openai import errors
from thinkbind.backends.openai.config import ModelConfig, ThinkTagSource
from thinkbind.backends.openai.connection import ModelServerClient
from thinkbind.backends.openai.reasoning import THINK_CLOSE_TAG
from thinkbind.backends.openai.reply import CompletionParser
from thinkbind.backends.openai.request import build_think_tag_request
from thinkbind.cache import Cache
from thinkbind.protocol.errors import ApiError

_MAX_CACHED_RESULTS = 1024  # if the model server lists no models, clients choose the names
_TestKey = tuple[str, str, bool, str]


class ThinkTagDetector:
    """Sends one test request for each model and thinking setting. A test without a result is repeated later."""

    def __init__(self, client: ModelServerClient) -> None:
        self._client = client
        self._results = Cache[_TestKey, ThinkTagSource](_MAX_CACHED_RESULTS)
        self._running_tests: dict[_TestKey, asyncio.Task[ThinkTagSource | None]] = {}

    async def resolve_config(self, config: ModelConfig, thinking_enabled: bool) -> ModelConfig:
        """Return `config` with `think_tag` set to "model" or "template". Raises `ApiError` if the test cannot tell.

        A template that opens the tag may close it when thinking is disabled, so that case has its own test.
        """
        if config.think_tag == "model" or (config.think_tag == "template" and thinking_enabled):
            return config
        key = (config.url, config.name, thinking_enabled, repr((config.extra, config.thinking_off)))
        source = self._results.get(key) or await self._await_test(key, config, thinking_enabled)
        if source:
            return replace(config, think_tag=self._results.put(key, source))
        if config.think_tag == "template":
            return config
        raise errors.report_failure(
            config,
            "gave no reply to a test request that shows where reasoning starts; "
            'set `think_tag` to "model" or "template" for this model in thinkbind\'s config file',
        )

    def cancel_tests(self) -> None:
        """Cancel the test requests that are in progress."""
        for task in self._running_tests.values():
            task.cancel()

    async def _await_test(self, key: _TestKey, config: ModelConfig, thinking_enabled: bool) -> ThinkTagSource | None:
        """Return the result of a test that concurrent requests share, and that no client's disconnect cancels."""
        if key not in self._running_tests:
            self._running_tests[key] = asyncio.create_task(self._run_test(config, thinking_enabled))
            self._running_tests[key].add_done_callback(lambda _: self._running_tests.pop(key))
        return await asyncio.shield(self._running_tests[key])

    async def _run_test(self, config: ModelConfig, thinking_enabled: bool) -> ThinkTagSource | None:
        body, constraints = build_think_tag_request(config, thinking_enabled)
        # This parser returns reasoning only for a reasoning field or a leading `<think>`, and all else as text.
        parser = CompletionParser(replace(config, think_tag="model"), constraints)
        text = ""
        try:
            async with aclosing(self._client.stream_completion(config, body)) as stream:
                async for events in stream:
                    deltas = parser.feed_events(events)
                    text += "".join([delta.text for delta in deltas])
                    if any(delta.kind == "thinking" for delta in deltas):
                        return "model"
                    if THINK_CLOSE_TAG in text:
                        return "template"
                    if parser.is_done:
                        break
            _, stop = parser.finish_reply()
        except ApiError as error:
            if error.status != 400:  # a 400 would blame the client's request
                raise
            return None
        # A model that ends its turn without any tag does not reason, or its reasoning was empty.
        return "model" if stop.reason == "end_turn" and text else None
