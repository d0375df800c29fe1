"""The changes that a recovery makes to one request."""

from collections.abc import Set
from typing import NamedTuple

from anthropic import APIRequest

from thinkbind.binding.models import Model
from thinkbind.client.guard.flows import get_body, replace_request
from thinkbind.client.guard.prediction import BlockId, find_block_ids
from thinkbind.protocol import betas
from thinkbind.rewrite.recovery import build_thinking_config
from thinkbind.rewrite.thinking import strip_thinking


class RequestPatch(NamedTuple):
    """Whether to set `"drop_block"`, and which thinking blocks to remove."""

    sets_drop_block: bool = False
    stripped_ids: Set[BlockId] = frozenset()

    def patch_request(self, request: APIRequest, model: Model) -> APIRequest:
        """Return `request` with these changes. `request` and its messages are not mutated."""
        if not (self.sets_drop_block or self.stripped_ids):
            return request
        body = dict(get_body(request))
        if self.stripped_ids:
            block_ids = find_block_ids(body).items()
            positions = {position for position, block_id in block_ids if block_id in self.stripped_ids}
            body["messages"] = strip_thinking(body["messages"], positions)
        added_betas = set()
        if self.sets_drop_block and (thinking := build_thinking_config("drop_block", body.get("thinking"), model)):
            body["thinking"] = thinking
            added_betas.add(betas.BINDING_CONTROLS)
        return replace_request(request, body, added_betas)
