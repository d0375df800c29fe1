"""The tool lists of MCP servers (docs/rules.md, "MCP toolsets").

A request shows a server's list in the pinned `tools` of its `mcp_toolset`, or in an `mcp_tool_listing` block. Neither
is part of the prefix digests. The lists are compared separately, and only if both requests show one.
"""

from typing import Any

from msgspec import Struct

from thinkbind.binding.canonical import canonicalize_tool, compute_digest, encode_canonical_json
from thinkbind.protocol.body import Json


class McpListing(Struct, frozen=True, gc=False):
    """The tool list of one MCP server."""

    server_name: str
    tool_digests: tuple[tuple[str, bytes], ...]  # each tool's name and digest


class McpToolset(Struct, frozen=True, gc=False):
    """The fields of an `mcp_toolset` that determine which tools of its server the model sees."""

    default_config: Json = {}
    configs: Json = {}  # by tool name
    pinned: McpListing | None = None

    def compute_list_digest(self, listing: McpListing) -> bytes:
        """Return the digest of the tools in effect, given `listing`. It ignores order, disabled and deferred tools."""
        tool_digests = (self.pinned or listing).tool_digests
        return compute_digest(b"".join(sorted(digest for name, digest in tool_digests if self._is_loaded(name))))

    def _is_loaded(self, tool_name: str) -> bool:
        config = self.default_config | _get_object(self.configs, tool_name)
        return config.get("enabled") is not False and not config.get("defer_loading")


def parse_listing(source: Json) -> McpListing | None:
    """Return the tool list in `source`, a listing block or a toolset, or None if it has none."""
    tools = source.get("tools")
    if not isinstance(tools, list):
        return None
    forms = (canonicalize_tool(tool) for tool in tools if isinstance(tool, dict))
    tool_digests = tuple((str(form.get("name")), compute_digest(encode_canonical_json(form))) for form in forms)
    return McpListing(str(source.get("mcp_server_name")), tool_digests)


def find_block_listing(block: Json) -> McpListing | None:
    """Return the tool list in an `mcp_tool_listing` block, or in a `tool_addition` that defines a pinned toolset."""
    if block["type"] == "mcp_tool_listing":
        return parse_listing(block)
    definition = _get_object(_get_object(block, "tool"), "definition")
    return parse_listing(definition) if definition.get("type") == "mcp_toolset" else None


def parse_toolsets(definitions: list[Json]) -> dict[str, McpToolset]:
    """Return the `mcp_toolset` entries among the tool `definitions`, by server name."""
    toolsets = {}
    for definition in definitions:
        if definition.get("type") == "mcp_toolset":
            form = canonicalize_tool(definition)
            toolsets[str(form.get("mcp_server_name"))] = McpToolset(
                _get_object(form, "default_config"), _get_object(form, "configs"), parse_listing(definition)
            )
    return toolsets


def _get_object(parent: Json, key: str) -> Json:
    """Return `parent[key]` if it is a JSON object, or else an empty one."""
    value: Any = parent.get(key)
    return value if isinstance(value, dict) else {}
