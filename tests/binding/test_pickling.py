"""Parsed requests can be sent to another process."""

import json
import os
import pickle
import subprocess
import sys

import pytest
from support import make_tool, make_user_message

from thinkbind.binding.history import EMPTY_HISTORY
from thinkbind.binding.parser import RequestParser

PARSE_AND_PICKLE = """
import pickle, sys
from thinkbind.binding.parser import RequestParser
pickle.dump(RequestParser().parse(sys.stdin.buffer.read()), sys.stdout.buffer)
"""


def encode_request(message_count):
    messages = [
        {"role": ("user", "assistant", "system")[index % 3], "content": f"Message {index} from 京都."}
        for index in range(message_count)
    ]
    return json.dumps({"system": "You plan trips.", "tools": [make_tool("search")], "messages": messages}).encode()


def list_node_fields(history):
    return [
        (node.index, node.merged_index, node.merged_offset, node.merged_role, node.size_bytes, node.message.blocks)
        for node in history.list_nodes()
    ]


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_request_parsed_in_another_process_equals_the_local_one(hash_seed):
    data = encode_request(10_000)
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    pickled = subprocess.check_output([sys.executable, "-c", PARSE_AND_PICKLE], input=data, env=environment)
    remote = pickle.loads(pickled)
    local = RequestParser().parse(data)
    assert list_node_fields(remote.history) == list_node_fields(local.history)
    assert len({node.message.blocks[0].text_prefix_hash for node in remote.history.list_nodes()}) == 10_000
    assert (remote.body, remote.system.blocks, remote.tools.tools) == (
        local.body,
        local.system.blocks,
        local.tools.tools,
    )
    assert remote.history.list_nodes()[0].parent is EMPTY_HISTORY


@pytest.mark.parametrize("message_count", [0, 1, 2, 3, 2**13 - 1, 2**13, 2**13 + 1])
def test_a_history_of_any_length_survives_pickling(message_count):
    history = RequestParser().parse(encode_request(message_count)).history
    restored = pickle.loads(pickle.dumps(history))
    assert list_node_fields(restored) == list_node_fields(history)
    assert (restored is EMPTY_HISTORY) == (message_count == 0)


def test_histories_pickled_together_keep_their_shared_nodes():
    parser = RequestParser()
    history = parser.parse(encode_request(1_000)).history
    branches = [parser.parse_messages(history, [json.dumps(make_user_message(text)).encode()]) for text in "ab"]
    first, second, common = pickle.loads(pickle.dumps([*branches, history]))
    assert first.parent is second.parent is common
    assert first.first_message is common.list_nodes()[0].message
    assert len(pickle.dumps(history.list_nodes())) < 1.1 * len(pickle.dumps(history))
