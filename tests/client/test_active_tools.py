"""The client's view of the active tools, which shares its computation with the server."""

import pytest
from support import make_tool, make_user_message

from thinkbind.rewrite.directives import ActiveDirectives

SEARCH = make_tool("search", defer_loading=False)
DEFERRED = make_tool("later", defer_loading=True)
NEW_SEARCH = make_tool("search", description="Version 2.")


def make_change(kind, target):
    """Return a `tool_addition` or `tool_removal` block for `target`, a name or a definition."""
    if isinstance(target, str):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": target}}
    return {"type": f"tool_{kind}", "tool": {"type": "tool_definition", "definition": target}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], [SEARCH, DEFERRED]),
        ([("removal", "later")], [SEARCH]),
        ([("addition", "later")], [SEARCH, make_tool("later")]),
        ([("removal", "search"), ("addition", "search")], [make_tool("search"), DEFERRED]),
        ([("addition", NEW_SEARCH), ("removal", "search"), ("addition", "search")], [NEW_SEARCH, DEFERRED]),
        ([("removal", NEW_SEARCH)], [DEFERRED]),
        ([("addition", "unknown"), ("addition", {"type": "mcp_toolset"})], [SEARCH, DEFERRED]),
    ],
)
def test_tool_changes_give_the_active_tools_and_need_no_further_directive(changes, expected):
    directive = {"role": "system", "content": [make_change(*change) for change in changes]}
    active = ActiveDirectives([SEARCH, DEFERRED], [make_user_message("Hello."), directive])
    assert list(active.tools.values()) == expected
    assert active.build_directives([], {tool["name"]: tool for tool in expected}, None) == []
