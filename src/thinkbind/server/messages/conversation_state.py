"""A resumable fold over a history: checks the order of its messages, and computes what is in effect at its end."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.binding.digests import digest_tool, estimate_tokens
from thinkbind.binding.history import Block, MessageNode, Reference, Tool, Toolset
from thinkbind.binding.models import Model, Rules
from thinkbind.protocol import betas
from thinkbind.protocol.body import THINKING_TYPES, Json, RequestBody
from thinkbind.protocol.errors import FINAL_BLOCK_TEXT, ApiError, build_extra_input_error, build_missing_beta_error
from thinkbind.protocol.platforms import PLATFORMS, PlatformName, is_platform_listed
from thinkbind.rewrite.tools import ActiveTools

MAX_CALLS = 2000  # in one assistant turn
MAX_SOURCES = 10_000  # URLs and file ids in one request
MAX_INLINE_TOOLS = 10_000
MAX_INLINE_TOOL_BYTES = 4 * 2**20
_DIRECTIVE_ONLY_HINT = "; the directive-only form (content: [] with output_config) is accepted at any position"


class ConversationConfig(Struct, frozen=True):
    """Everything besides the history that a `ConversationState` depends on."""

    model: Model
    platform: PlatformName
    betas: frozenset[str]
    tools: Toolset
    rules: Rules


class ConversationState(Struct, eq=False):
    """The state after some messages. Its collections are replaced and never mutated, so a copy may share them."""

    config: ConversationConfig
    tools: ActiveTools[Tool]
    first_error: ApiError | None = None  # a later threshold compaction block clears it

    token_count: int = 0  # of the messages, all thinking included
    scoped_tokens: int = 0  # of the turn-scoped messages that are not cleared yet
    has_cache_control: bool = False  # whether any block has `cache_control`
    sources: tuple[Reference, ...] = ()
    compaction: tuple[MessageNode, Block] | None = None  # the last compaction block
    summary: tuple[MessageNode, Block] | None = None  # the signed, on-demand compaction block

    effort: str | None = None
    next_effort: str | None = None
    message_efforts: frozenset[str] = frozenset()  # every effort that a system message sets
    turn_count: int = 0
    round_count: int = 0
    last_call_id: str = ""
    text_checksum: int = 0

    role: str = ""  # of the last user or assistant message
    last_block_kind: str = ""  # of that message's last block
    final_thinking_index: int | None = None  # of the last assistant message, while it ends in a thinking block
    system_index: int | None = None  # of a system message that no assistant message follows yet
    tool_call_index: int = 0  # of the last message with a tool call
    unanswered_call_ids: tuple[str, ...] = ()
    answerable_call_ids: tuple[str, ...] = ()
    running_call_ids: frozenset[str] = frozenset()  # the calls whose last result has the status "running"
    open_server_call_ids: frozenset[str] = frozenset()  # the last assistant turn's server tool calls without a result

    @classmethod
    def create(cls, config: ConversationConfig) -> ConversationState:
        """Return the state before the first message."""
        return cls(config, ActiveTools.create(config.tools.tools))

    @property
    def offered_tools(self) -> Mapping[str, Tool]:
        """The tools that the model sees, by name."""
        return self.tools.offered

    @property
    def tool_tokens(self) -> int:
        """The token count of the tools that the model sees."""
        if not self.tools.is_changed:
            return self.config.tools.token_count
        return sum(tool.token_count for tool in self.tools.offered.values())

    @property
    def tool_changes(self) -> Mapping[str, Json]:
        """The tool change blocks that a new compaction block must repeat."""
        return self.tools.changes

    @property
    def size_bytes(self) -> int:
        """The approximate memory that a copy takes."""
        return 600 + 8 * len(self.sources)

    def copy(self) -> ConversationState:
        """Return a shallow copy."""
        return replace(self)

    def visit(self, node: MessageNode) -> None:
        """Advance the state over the message of `node`."""
        message = node.message
        if message.role == "system":
            self._visit_system(node)
        else:
            self._begin_message(node)
        for block in message.blocks:
            self.token_count += block.token_count
            if block.kind == "text":
                self.text_checksum = zlib.crc32(block.digest, self.text_checksum)
            else:
                self._visit_block(node, block)
            if block.cache_ttl:
                self.has_cache_control = True
        if message.role != "system":
            self.last_block_kind = message.blocks[-1].kind if message.blocks else ""
        if message.role == "assistant" and message.sent_block_count:
            ends_in_thinking = (
                self.last_block_kind in THINKING_TYPES and message.blocks[-1].index == message.sent_block_count - 1
            )
            self.final_thinking_index = node.index if ends_in_thinking else None

    def check_end(self, body: RequestBody, compacting: bool) -> None:
        """Raise the `ApiError` for the first invalid message, or for a history that may not end here."""
        if self.first_error:
            raise ApiError(self.first_error.message, code=self.first_error.code)
        self._check_defined_tools()
        if compacting and not self.token_count:
            raise ApiError("compaction: there is nothing to summarize", code="compaction_nothing_to_summarize")
        ends_in_thinking = self.final_thinking_index is not None
        if (
            compacting
            and self.role == "assistant"
            and (self.unanswered_call_ids or self._is_paused or ends_in_thinking)
        ):
            message = "compaction: the conversation ends on an unfinished assistant turn"
            raise ApiError(message, code="compaction_incomplete_turn")
        if not self.role:
            raise ApiError("messages: at least one message is required")
        if self.unanswered_call_ids:
            raise self._build_missing_results_error()
        if self.role == "assistant" and not (compacting or self.config.model.prefill or self._is_continuation(body)):
            raise ApiError(
                "This model does not support assistant message prefill. The conversation must end with a user message."
            )
        if ends_in_thinking and not self._is_continuation(body):
            raise self._build_final_thinking_error()

    def _check_defined_tools(self) -> None:
        """Raise `ApiError` if every tool is deferred, or if the inline definitions exceed a limit."""
        declared = self.config.tools
        defined = self.tools.defined
        if defined is not declared.tools:
            inline_tools = [tool for name, tool in defined.items() if tool is not declared.tools.get(name)]
            if len(inline_tools) > MAX_INLINE_TOOLS:
                raise ApiError(f"messages: at most {MAX_INLINE_TOOLS} tools may be defined inline")
            if sum(tool.token_count for tool in inline_tools) > estimate_tokens(MAX_INLINE_TOOL_BYTES):
                raise ApiError(f"messages: inline tool definitions may total at most {MAX_INLINE_TOOL_BYTES} bytes")
        if declared.tools and not declared.token_count and all(tool.deferred for tool in defined.values()):
            raise ApiError("At least one tool must have defer_loading=false. All tools cannot be deferred.")

    @property
    def _is_paused(self) -> bool:
        return self.last_block_kind.endswith(("_tool_use", "_tool_result"))

    def _is_continuation(self, body: RequestBody) -> bool:
        """Return whether a final assistant message is being continued, as opposed to being a prefill."""
        return (
            self._is_paused
            or self.last_block_kind == "compaction"
            or bool(body.resumption or body.fallback_credit_token)
        )

    def _record_error(self, error: ApiError) -> None:
        self.first_error = self.first_error or error

    def _build_final_thinking_error(self) -> ApiError:
        return ApiError(f"messages.{self.final_thinking_index}: {FINAL_BLOCK_TEXT}")

    def _build_missing_results_error(self) -> ApiError:
        return ApiError(
            f"messages.{self.tool_call_index}: `tool_use` ids were found without `tool_result` blocks immediately "
            f"after: {', '.join(self.unanswered_call_ids)}. Each `tool_use` block must have a corresponding "
            "`tool_result` block in the next message."
        )

    def _build_platform_error(self, path: str, feature: str) -> ApiError:
        return ApiError(f"{path}: {feature} is not supported on this platform ({self.config.platform})")

    def _begin_message(self, node: MessageNode) -> None:
        """Handle the start of a user or assistant message."""
        message = node.message
        if message.role == "assistant":
            if self.role != "assistant":
                if self.unanswered_call_ids:
                    self._record_error(self._build_missing_results_error())
                self.unanswered_call_ids = ()
                self.answerable_call_ids = ()
                self.open_server_call_ids = frozenset()
                self.last_call_id = ""
            self.answerable_call_ids += tuple(block.call_id for block in message.abandoned_blocks if block.call_id)
        else:
            if self.system_index is not None:
                reason = "role 'system' must precede an 'assistant' message or end the array"
                self._record_error(ApiError(f"messages.{self.system_index}: {reason}{_DIRECTIVE_ONLY_HINT}"))
            if self.final_thinking_index is not None:
                self._record_error(self._build_final_thinking_error())
                self.final_thinking_index = None
            if self.open_server_call_ids and any(block.kind != "tool_result" for block in message.blocks):
                self._record_error(
                    ApiError(
                        f"messages.{node.index}: only `tool_result` blocks may follow the server tool call "
                        f"{min(self.open_server_call_ids)}, which has no result yet"
                    )
                )
            self.token_count -= self.scoped_tokens
            self.scoped_tokens = 0
            if self.role != "user":
                self._begin_user_message(message.blocks)
        self.role = message.role
        self.system_index = None

    def _begin_user_message(self, blocks: tuple[Block, ...]) -> None:
        for block in blocks:
            if block.kind == "tool_result":
                self.round_count += 1
                return
        self.turn_count += 1
        self.round_count = 0
        self.effort = self.next_effort

    def _visit_system(self, node: MessageNode) -> None:
        message = node.message
        path = f"messages.{node.index}"
        model = self.config.model
        if message.clear_at and betas.CLEAR_AT not in self.config.betas:
            self._record_error(build_extra_input_error(f"{path}.clear_at"))
        if message.blocks and message.blocks[-1].kind == "effort":
            self._set_effort(path, message.blocks[-1])
        if not model.system_messages:
            self._record_error(ApiError("role 'system' is not supported on this model"))
        if not PLATFORMS[self.config.platform].system_messages:
            self._record_error(self._build_platform_error(path, "role 'system'"))
        if not message.sent_block_count:
            return
        if not self.role:
            self._record_error(
                ApiError(
                    f"{path}: use the top-level 'system' parameter for the initial system prompt{_DIRECTIVE_ONLY_HINT}"
                )
            )
        elif self.role == "assistant" and not self.last_block_kind.endswith(("_tool_result", "compaction")):
            reason = (
                "role 'system' must follow a 'user' message or an 'assistant' message ending in a server tool result"
            )
            self._record_error(ApiError(f"{path}: {reason}{_DIRECTIVE_ONLY_HINT}"))
        if self.system_index is None:
            self.system_index = node.index
        if message.clear_at == "next_user_message":
            self.scoped_tokens += sum(block.token_count for block in message.blocks)

    def _set_effort(self, path: str, block: Block) -> None:
        if betas.PER_MESSAGE_EFFORT not in self.config.betas:
            self._record_error(build_extra_input_error(f"{path}.output_config"))
        if not self.config.model.per_message_effort:
            self._record_error(
                ApiError("output_config.effort requires a model that supports per-turn effort; this model does not")
            )
        if effort := (block.canonical_form or {}).get("effort"):
            self.next_effort = str(effort)
            self.message_efforts |= {self.next_effort}
            if self.config.rules.settings.effort_applies_at_once and self.role == "user" and not self.round_count:
                self.effort = self.next_effort

    def _visit_block(self, node: MessageNode, block: Block) -> None:
        if block.kind == "tool_use" and len(self.answerable_call_ids) >= MAX_CALLS:
            self._record_error(ApiError(f"{node.format_path(block)}: a turn may hold at most {MAX_CALLS} tool calls"))
        elif block.kind == "tool_use":
            self.unanswered_call_ids += (block.call_id,)
            self.answerable_call_ids += (block.call_id,)
            self.tool_call_index = node.index
        elif block.kind == "tool_result":
            self._visit_tool_result(node, block)
        elif block.kind == "compaction":
            self._visit_compaction(node, block)
        elif block.kind.endswith("_tool_use"):
            self.open_server_call_ids |= {block.call_id}
        elif block.kind.endswith("_tool_result"):
            self.open_server_call_ids -= {block.call_id}
        elif block.canonical_form and block.kind != "effort":
            self._check_tool_change(node.format_path(block), block.canonical_form)
            self._apply_tool_change(block.canonical_form)
            if block.canonical_form["tool"]["type"] == "tool_definition":
                self.token_count -= block.token_count  # `tool_tokens` counts it
            return
        for reference in block.references:
            if reference.kind != "tool" and len(self.sources) >= MAX_SOURCES:
                self._record_error(
                    ApiError(f"{node.format_path(block)}: a request may hold at most {MAX_SOURCES} URLs and files")
                )
            elif reference.kind != "tool":
                self.sources += (reference,)
            elif tool := self.tools.defined.get(reference.target):  # a tool search found it
                self.tools = self.tools.set_offered(tool.name, tool)

    def _visit_tool_result(self, node: MessageNode, result: Block) -> None:
        if result.call_id not in self.answerable_call_ids and result.call_id not in self.running_call_ids:
            self._record_error(
                ApiError(
                    f"{node.format_path(result)}: unexpected `tool_use_id` found in `tool_result` blocks: "
                    f"{result.call_id}. Each `tool_result` block must have a corresponding `tool_use` block in the "
                    "previous message."
                )
            )
        self.unanswered_call_ids = tuple(call_id for call_id in self.unanswered_call_ids if call_id != result.call_id)
        self.last_call_id = result.call_id
        if result.status == "running":
            self.running_call_ids |= {result.call_id}
        elif self.running_call_ids:
            self.running_call_ids -= {result.call_id}

    def _check_tool_change(self, path: str, change: Json) -> None:
        tool = change["tool"]
        sent_betas = self.config.betas
        platform = PLATFORMS[self.config.platform]
        if not (platform.inline_tools if tool["type"] == "tool_definition" else platform.tool_references):
            self._record_error(self._build_platform_error(path, f"a `{change['type']}` with a `{tool['type']}`"))
        if self.role == "assistant" and self._is_paused:
            self._record_error(ApiError(f"{path}: a tool change may not directly follow a paused assistant turn"))
        if betas.INLINE_TOOLS not in sent_betas:
            if tool["type"] == "tool_definition":
                self._record_error(build_missing_beta_error(f"{path}: a `tool_definition`", betas.INLINE_TOOLS))
            elif betas.TOOL_CHANGES not in sent_betas:
                self._record_error(build_missing_beta_error(f"{path}: a `{change['type']}` block", betas.TOOL_CHANGES))
        if tool["type"] == "tool_reference" and tool["name"] not in self.tools.defined:
            message = f"{path}: tool_addition/tool_removal references unknown tool '{tool['name']}'"
            self._record_error(ApiError(message, code="tool_reference_unresolved"))

    def _apply_tool_change(self, change: Json) -> None:
        # Each change copies the tools, so stop once `check_end` is certain to reject the request.
        if len(self.tools.defined) - len(self.config.tools.tools) <= MAX_INLINE_TOOLS:
            self.tools = self.tools.apply_change(change, _digest_definition)

    def _visit_compaction(self, node: MessageNode, block: Block) -> None:
        """Reset everything that a compaction block ends, then apply its tool changes."""
        if block.status == "signed":
            self._check_summary_position(node, block)
            self.summary = (node, block)
        elif not self.summary:
            self.first_error = None
        self.tools = ActiveTools.create(self.config.tools.tools)
        self.message_efforts = frozenset()
        self.open_server_call_ids = frozenset()
        self.effort = None
        self.next_effort = None
        self.sources = ()
        self.compaction = (node, block)
        self.token_count = block.token_count
        self.scoped_tokens = 0
        for change in (block.canonical_form or {}).get("tool_changes", ()):
            self._apply_tool_change(change)

    def _check_summary_position(self, node: MessageNode, block: Block) -> None:
        path = node.format_path(block)
        if is_platform_listed(self.config.platform, self.config.rules.settings.no_on_demand_compaction):
            self._record_error(self._build_platform_error(path, "a signed `compaction` block"))
        if betas.ON_DEMAND_COMPACTION not in self.config.betas:
            self._record_error(
                build_missing_beta_error(f"{path}: a signed `compaction` block", betas.ON_DEMAND_COMPACTION)
            )
        if self.compaction:
            self._record_error(
                ApiError(f"{path}: only one `compaction` block may be sent", code="compaction_block_ambiguous")
            )
        elif self.token_count > block.token_count:
            reason = "`compaction` block must be sent first, in place of the messages it summarizes"
            self._record_error(ApiError(f"{path}: {reason}; remove those messages", code="compaction_block_misplaced"))


def _digest_definition(definition: Json) -> Tool:
    return digest_tool(definition, 0, serving=True)
