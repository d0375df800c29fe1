"""An MCP server's tool list is compared only where both requests show it."""

import pytest
from support import make_text_block, make_tool

TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "weather"}
FORECAST = make_tool("forecast")
ALERTS = make_tool("alerts")
LISTING = {"type": "mcp_tool_listing", "mcp_server_name": "weather", "tools": [FORECAST, ALERTS]}


@pytest.fixture
def listed_conversation(create_conversation):
    """A conversation with an unpinned toolset, whose first reply lists the tools before any thinking."""
    conversation = create_conversation(tools=[dict(TOOLSET)])
    return conversation.add_turn(dict(LISTING), make_text_block("Listed.")).add_turns(2)


def test_toolset_can_be_pinned_and_unpinned(create_conversation):
    conversation = create_conversation(tools=[TOOLSET]).add_turn()
    conversation.body["tools"] = [TOOLSET | {"tools": [FORECAST]}]
    assert conversation.add_turn().validate_request().error is None
    conversation.body["tools"] = [TOOLSET]
    assert conversation.validate_request().error is None


def test_listing_block_can_be_removed_or_replaced_by_an_equal_pinned_list(listed_conversation):
    del listed_conversation.messages[1]["content"][0]
    assert listed_conversation.validate_request().error is None
    listed_conversation.body["tools"][0]["tools"] = [ALERTS, FORECAST]
    assert listed_conversation.validate_request().error is None


@pytest.mark.parametrize("is_pinned", [True, False])
def test_another_list_in_effect_is_an_edit(listed_conversation, is_pinned):
    source = listed_conversation.body["tools"][0] if is_pinned else listed_conversation.messages[1]["content"][0]
    source["tools"] = [FORECAST]
    assert "The `tools` list differs" in listed_conversation.validate_request().error


@pytest.mark.parametrize("config", [{"enabled": False}, {"defer_loading": True}])
def test_disabled_and_deferred_tools_are_not_compared(create_conversation, config):
    toolset = TOOLSET | {"configs": {"alerts": config}, "tools": [FORECAST, ALERTS]}
    conversation = create_conversation(tools=[toolset]).add_turn()
    toolset["tools"] = [FORECAST]
    assert conversation.validate_request().error is None
    toolset["tools"] = [ALERTS]
    assert "The `tools` list differs" in conversation.validate_request().error
