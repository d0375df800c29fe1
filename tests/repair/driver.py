"""Test helpers: a repairing proxy in this process, and what a model would conclude from a repaired request."""

import copy
import json
from contextlib import contextmanager

from support import ScriptedConversation

from thinkbind.binding.models import load_rules
from thinkbind.flow import Interceptor
from thinkbind.proxy.forwarding import Proxy
from thinkbind.proxy.upstream import Upstream
from thinkbind.proxy.worker import AnalysisWorker
from thinkbind.repair.interceptor import RepairInterceptor
from thinkbind.repair.memory_store import MemoryStore
from thinkbind.repair.options import RepairOptions
from thinkbind.server import hosting

RULES = load_rules()
LONG_PROMPT = "".join(f"Rule {index}: check each booking twice.\n" for index in range(40))


class RepairingProxy(Interceptor):
    """Delegates to a `RepairInterceptor` that `restart` replaces, and records each request that it sends."""

    may_block = True

    def __init__(self, records=None, **options):
        self.records = records or MemoryStore()
        self.options = RepairOptions(**{"skips_accepted_edits": True, **options})
        self.sent_bodies = []
        self.sent_betas = []
        self.url = None
        self.restart()

    def restart(self):
        """Discard everything but the stored records."""
        self.interceptor = RepairInterceptor(RULES, self.options, self.records)

    @property
    def last_request(self):
        """The last body that the upstream got."""
        return json.loads(self.sent_bodies[-1])

    def start_conversation(self, *shapes, **fields):
        """Return a conversation through this proxy, after one turn for each of `shapes`."""
        return ScriptedConversation(self.url, **fields).run_turns(*shapes)

    def request(self, flow):
        self.interceptor.request(flow)
        self._record_request(flow)

    def retry(self, flow):
        if is_retried := self.interceptor.retry(flow):
            self._record_request(flow)
        return is_retried

    def response(self, flow):
        self.interceptor.response(flow)

    def error(self, flow):
        raise AssertionError(f"a hook failed: {flow.error}")

    def _record_request(self, flow):
        self.sent_bodies.append(flow.raw_body)
        self.sent_betas.append(flow.betas)


@contextmanager
def serve_proxy(upstream_url, *interceptors):
    """Yield the URL of a proxy with the inline `interceptors` and no analysis."""
    app = Proxy(Upstream(upstream_url), AnalysisWorker(Interceptor(), 0), interceptors)
    with hosting.serve_in_background(app, hosting.create_listener("127.0.0.1", 0)) as url:
        yield url


@contextmanager
def start_repairing_proxy(upstream_url, records=None, **options):
    """Yield a running `RepairingProxy`. `options` are those of `RepairOptions`."""
    proxy = RepairingProxy(records, **options)
    with serve_proxy(upstream_url, proxy) as proxy.url:
        yield proxy


def fork_conversation(conversation):
    """Return an independent copy of `conversation`."""
    fork = copy.copy(conversation)
    fork.body = copy.deepcopy(conversation.body)
    fork.log = [None] * len(conversation.log)
    return fork


def run_valid_turn(conversation, shape="thinking,text", **fields):
    """Run one turn with "error", assert that no block was dropped, and return the reply."""
    reply = conversation.run_turn(shape, "error", **fields)
    assert reply["input_transformations"] == []
    return reply


def list_system_blocks(request, block_type=None):
    """Return the blocks of the system messages in `request`, or only those of `block_type`."""
    blocks = [block for message in request["messages"] if message["role"] == "system" for block in message["content"]]
    return [block for block in blocks if block_type in (None, block["type"])]


def compute_effective_tools(request):
    """Return the definitions that the model may call, by name."""
    if request.get("tool_choice") == {"type": "none"}:
        return {}
    defined = {tool["name"]: tool for tool in request.get("tools", ())}
    offered = {name for name, tool in defined.items() if not tool.get("defer_loading")}
    for block in list_system_blocks(request):
        if block["type"] == "tool_removal":
            offered.discard(block["tool"]["name"])
        elif block["type"] == "tool_addition":
            if definition := block["tool"].get("definition"):
                defined[definition["name"]] = definition
            offered.add((definition or block["tool"])["name"])
    ignored_fields = ("cache_control", "defer_loading")
    return {
        name: {field: value for field, value in defined[name].items() if field not in ignored_fields}
        for name in offered
    }


def compute_effective_prompt(request):
    """Return the lines of `system` after each update in `request` has been applied as its wording says."""
    system = request.get("system", "")
    texts = [system] if isinstance(system, str) else [block["text"] for block in system]
    lines = [line for text in texts if text.strip() for line in text.splitlines()]
    for block in list_system_blocks(request, "text"):
        update = block["text"].removeprefix("This app received the following while you were working.\n\n")
        heading, _, details = update.partition("\n\n")
        lines = _apply_hunks(lines, details) if "Lines marked" in heading else details.splitlines()
    return lines


def _apply_hunks(lines, details):
    """Return `lines` with the marked changes in `details`. Asserts that each hunk has exactly one position."""
    replacements = []
    for hunk in f"\n{details}".split("\n@@\n")[1:]:
        marked_lines = hunk.split("\n")
        old = [line[2:] for line in marked_lines if line[0] != "+"]
        [start] = [index for index in range(len(lines)) if lines[index : index + len(old)] == old]
        start += next(index for index, line in enumerate(marked_lines) if line[0] != " ")
        removed_count = sum(line[0] == "-" for line in marked_lines)
        replacements.append((start, removed_count, [line[2:] for line in marked_lines if line[0] == "+"]))
    lines = list(lines)
    for start, removed_count, added in reversed(replacements):
        lines[start : start + removed_count] = added
    return lines


def regroup_reply(message):
    """Change a reply as LiteLLM does: thinking first, then all text as one block, then the tool calls."""
    content = message["content"]
    text = "".join(block["text"] for block in content if block["type"] == "text")
    message["content"] = [
        *(block for block in content if "thinking" in block["type"]),
        *([{"type": "text", "text": text}] if text else []),
        *(block for block in content if block["type"] == "tool_use"),
    ]


def split_reply(messages, index):
    """Split the reply at `index` after its first tool call, and put that call's result between the parts."""
    content = messages[index]["content"]
    results = messages[index + 1]["content"]
    end = next(position for position, block in enumerate(content) if block["type"] == "tool_use") + 1
    messages[index : index + 2] = [
        {"role": "assistant", "content": content[:end]},
        {"role": "user", "content": results[:1]},
        {"role": "assistant", "content": content[end:]},
        {"role": "user", "content": results[1:]},
    ]
