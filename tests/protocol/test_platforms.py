"""The platform table, and detection of the platform from an SDK client."""

import anthropic
import pytest

from thinkbind.binding.models import load_rules
from thinkbind.protocol.platforms import PLATFORMS, detect_platform, is_platform_listed


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        ("system_messages", {"anthropic", "foundry", "vertex", "mantle", "bedrock"}),
        ("tool_references", {"anthropic", "foundry", "vertex", "mantle"}),
        ("inline_tools", {"anthropic", "foundry"}),
        ("on_demand_compaction", {"anthropic", "foundry", "vertex", "mantle"}),
        ("threads", {"anthropic", "foundry"}),
        ("batches", {"anthropic"}),
        ("fallback", {"anthropic"}),
    ],
)
def test_feature_is_supported_on_documented_platforms(feature, expected):
    assert {name for name, platform in PLATFORMS.items() if getattr(platform, feature)} == expected


def test_bedrock_has_no_system_messages_on_mythos_5():
    rules = load_rules()
    assert not rules.get_model("claude-mythos-5", "bedrock").system_messages
    assert rules.get_model("claude-mythos-5-1", "bedrock").system_messages
    assert rules.get_model("claude-mythos-5", "mantle").system_messages


def test_listed_platform_covers_its_variants():
    assert [name for name in PLATFORMS if is_platform_listed(name, ["bedrock"])] == ["bedrock", "converse"]
    assert [name for name in PLATFORMS if is_platform_listed(name, ["anthropic"])] == ["anthropic", "foundry"]
    assert [name for name in PLATFORMS if is_platform_listed(name, ["converse"])] == ["converse"]


@pytest.mark.parametrize("client_class", [anthropic.AnthropicFoundry, anthropic.AsyncAnthropicFoundry])
def test_detect_platform_recognizes_foundry_client(client_class):
    assert detect_platform(client=client_class(api_key="dummy", base_url="http://127.0.0.1/anthropic")) == "foundry"
