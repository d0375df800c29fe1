"""A bounded ledger: archiving, eviction, fairness between tenants, and growth."""

import gc
import json
import os
import pickle
import subprocess
import sys

import pytest
from logs import RULES
from support import make_tool, make_user_message

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.interceptors import build_exchange, parse_flow
from thinkbind.analysis.ledger import LedgerLimits
from thinkbind.analysis.records import AnalyzedExchange
from thinkbind.analysis.summary import build_report
from thinkbind.flow import Flow, Response
from thinkbind.protocol.routes import Route


class Client:
    """Holds a conversation with invented replies, and passes each exchange to an analyzer."""

    def __init__(self, analyzer, name, tenant_id="tenant"):
        self.analyzer = analyzer
        self.name = name
        self.tenant_id = tenant_id
        messages = [make_user_message(f"Question from {name}.")]
        self.body = {
            "model": "claude-fable-5-1",
            "system": "Plan.",
            "tools": [make_tool("search")],
            "messages": messages,
        }

    def analyze_turn(self, **changes):
        """Update `body` with `changes`, analyze one exchange, and return the causes of its new findings."""
        self.body |= changes
        label = f"{self.name}-{len(self.body['messages'])}"
        call = {"type": "tool_use", "id": f"call-{label}", "name": "search", "input": {}}
        content = [{"type": "thinking", "thinking": "", "signature": f"signature-{label}"}, call]
        flow = Flow(route=Route(), raw_body=json.dumps(self.body).encode(), tenant_id=self.tenant_id)
        flow.response = Response(200, {"content": content})
        parse_flow(flow, self.analyzer.parser)
        self.result = self.analyzer.analyze(build_exchange(flow, None))
        tool_result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Done."}
        self.body["messages"] += [{"role": "assistant", "content": content}, make_user_message(tool_result)]
        return [finding.cause for finding in self.result.findings]


def create_analyzer(max_bytes):
    return TrafficAnalyzer(RULES, limits=LedgerLimits(max_bytes))


def test_an_archived_conversation_gives_the_same_findings():
    analyzer = create_analyzer(2 * 2**20)
    clients = [Client(analyzer, index) for index in range(200)]
    for _ in range(4):
        assert not any(client.analyze_turn() for client in clients)
    assert len(analyzer.ledger.list_conversations()) < 40
    for client in clients[:100]:
        client.body["messages"][2]["content"][0]["content"] = "[cleared]"
        assert client.analyze_turn() == ["tool_results_rewritten"]
    for client in clients[100:]:
        assert client.analyze_turn(tools=[make_tool("book")]) == ["tool_set_changed"]
    assert not any(client.analyze_turn() for client in clients)
    assert {len(client.result.conversation.exchanges) for client in clients} == {6}
    assert analyzer.ledger.forgotten_block_count == 0


def test_an_archived_reply_is_recognized_without_its_thinking():
    analyzer = create_analyzer(2**20)
    clients = [Client(analyzer, index) for index in range(100)]
    for client in clients:
        client.analyze_turn()
        del client.body["messages"][1]["content"][0]
    for client in clients:
        client.analyze_turn()
        assert client.result.lost_thinking.severity == "error"


def test_the_least_recently_used_conversations_are_evicted_and_counted():
    analyzer = create_analyzer(300_000)
    active = Client(analyzer, "active")
    idle = [Client(analyzer, index) for index in range(400)]
    for index, client in enumerate(idle):
        client.analyze_turn()
        if index % 50 == 0:
            active.analyze_turn()
    ledger = analyzer.ledger
    assert ledger.size_bytes <= 300_000
    assert 0 < ledger.forgotten_block_count == ledger.forgotten_conversation_count < 400
    assert active.analyze_turn(system="Changed.") == idle[-1].analyze_turn(system="Changed.") == ["system_rerendered"]
    assert idle[0].analyze_turn(system="Changed.") == []


def test_a_busy_tenant_does_not_evict_a_quiet_one():
    analyzer = create_analyzer(300_000)
    quiet = Client(analyzer, "quiet", "quiet tenant")
    quiet.analyze_turn()
    long_running = Client(analyzer, "long")
    for index in range(400):
        Client(analyzer, index).analyze_turn()
        long_running.analyze_turn()
    assert analyzer.ledger.forgotten_block_count > 0
    assert quiet.analyze_turn(system="Changed.") == ["system_rerendered"]


def test_evicted_conversations_are_freed_without_a_garbage_collection():
    def count_exchanges():
        return sum(isinstance(instance, AnalyzedExchange) for instance in gc.get_objects())

    gc.collect()
    initial_count = count_exchanges()
    analyzer = create_analyzer(100_000)
    gc.disable()  # the proxy puts off full collections for a long time
    try:
        for index in range(100):
            client = Client(analyzer, index)
            client.analyze_turn(), client.analyze_turn(), client.analyze_turn(system="Changed.")
        held_count = count_exchanges()
    finally:
        gc.enable()
    gc.collect()
    assert 0 < count_exchanges() - initial_count == held_count - initial_count < 30


@pytest.mark.parametrize(
    "edit",
    [
        lambda body, turn: body.update(system=f"Turn {turn}."),
        lambda body, turn: body["messages"][0].update(content=f"Turn {turn}."),
        lambda body, turn: body["messages"][0].update(content=f"Turn {turn // 3}."),
    ],
    ids=["system", "first message", "first message in every third request"],
)
def test_memory_is_linear_when_every_turn_is_edited(edit):
    analyzer = create_analyzer(2**28)
    client = Client(analyzer, "client")
    sizes = {}
    for turn in range(1, 241):
        edit(client.body, turn)
        client.analyze_turn()
        if turn % 40 == 0:
            report = build_report(analyzer, analyzer.ledger.list_conversations())
            sizes[turn] = len(pickle.dumps((client.result.conversation, report)))
    last = report.exchanges[-1]
    assert (len(last.failing), last.unlisted_failing, len(report.findings)) == (100, 139, 1)
    assert sizes[240] - sizes[200] < 1.1 * (sizes[160] - sizes[120])


def test_results_do_not_depend_on_the_hash_seed():
    script = (
        "import pickle, sys; from test_ledger import *; client = Client(create_analyzer(2**24), 'a');"
        "client.analyze_turn(); client.analyze_turn(); analyzed = pickle.loads(pickle.dumps(client.result)).analyzed;"
        "print(analyzed.position, analyzed.index_keys, analyzed.exchange.system.blocks)"
    )
    search_path = os.pathsep.join([os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))])  # noqa: PTH120
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env={"PYTHONHASHSEED": seed, "PYTHONPATH": search_path})
        for seed in ("1", "2")
    }
    assert len(outputs) == 1
