"""The backend for self-hosted models."""

import math
import time
from contextlib import aclosing, suppress
from functools import partial

from thinkbind.backends.base import BlockDelta, EmitDeltas, GenerationRequest, GenerationResult, StopInfo, collect_reply
from thinkbind.backends.openai.catalog import HostedModels
from thinkbind.backends.openai.config import ModelConfig
from thinkbind.backends.openai.connection import ModelServerClient
from thinkbind.backends.openai.reply import CompletionParser, ReplyConstraints
from thinkbind.backends.openai.request import (
    build_compaction_request,
    build_reply_request,
    build_thinking_summary_request,
)
from thinkbind.backends.openai.think_tag import ThinkTagDetector
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError

PING_INTERVAL_SECONDS = 10


class OpenAIBackend:
    """Generates replies by sending chat completion requests to the servers of the `hosted` models."""

    is_remote = True

    def __init__(self, hosted: HostedModels) -> None:
        self._hosted = hosted
        self._client = ModelServerClient()
        self._think_tag_detector = ThinkTagDetector(self._client)

    async def generate_reply(self, request: GenerationRequest, emit: EmitDeltas) -> GenerationResult:
        """Generate a reply or compaction summary, and return the deltas not passed to `emit` and the stop info.

        If thinking summaries are configured and requested, each thinking block costs one more completion.
        """
        config = self._hosted.find_config(request.model.id)
        build_request = build_compaction_request if request.summary_instructions else build_reply_request
        run_completion = partial(
            self._run_completion, config, *build_request(request, await request.read_transcript(), config)
        )
        if request.summary_instructions:
            # Delay the first ping. It starts the stream, after which an error cannot be a retryable HTTP status.
            return await run_completion(emit, last_ping_time=time.monotonic())
        if config.show != "summary" or request.display != "summarized":
            return await run_completion(emit)
        # Read the whole reply first: a model server with one slot cannot start a summary until the reply is complete.
        deltas, stop = await collect_reply(run_completion, emit)
        for block_deltas in _group_thinking_deltas(deltas):
            summary_request = build_thinking_summary_request(
                "".join([delta.reasoning for delta in block_deltas]), config
            )
            with suppress(ApiError):  # already logged; return the reply without this summary
                summary, _ = await collect_reply(partial(self._run_completion, config, *summary_request), emit)
                block_deltas[0].text = "".join([delta.text for delta in summary]).strip()
        return deltas, stop

    async def close(self) -> None:
        """Close the connections to the model servers."""
        self._think_tag_detector.cancel_tests()
        await self._client.close()

    async def _run_completion(
        self,
        config: ModelConfig,
        body: Json,
        constraints: ReplyConstraints,
        emit: EmitDeltas,
        last_ping_time: float = -math.inf,
    ) -> GenerationResult:
        """Send `body` to the model server, pass deltas to `emit`, and return the remaining ones and the stop info.

        With the default `last_ping_time`, the first ping is immediate, so the client's stream starts as soon as the
        model server's does.
        """
        if not constraints.max_tokens:  # some model servers treat 0 as unlimited
            return [], StopInfo("max_tokens", 0)
        config = await self._think_tag_detector.resolve_config(config, constraints.thinking_enabled)
        parser = CompletionParser(config, constraints)
        async with aclosing(self._client.stream_completion(config, body)) as stream:
            async for events in stream:
                if deltas := parser.feed_events(events):
                    await emit(deltas)
                # Ping even after emitting deltas, because hidden reasoning sends nothing to the client.
                if time.monotonic() - last_ping_time > PING_INTERVAL_SECONDS:
                    last_ping_time = time.monotonic()
                    await emit([])
                if parser.is_done:
                    break
        return parser.finish_reply()


def _group_thinking_deltas(deltas: list[BlockDelta]) -> list[list[BlockDelta]]:
    """Return the thinking deltas in `deltas`, grouped by block."""
    blocks: list[list[BlockDelta]] = []
    for delta in deltas:
        if delta.kind == "thinking":
            if delta.starts_block:
                blocks.append([])
            blocks[-1].append(delta)
    return blocks
