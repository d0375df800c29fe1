"""`RequestLog`: the lines that `--verbose` prints, with the block types of each request."""

import sys

from thinkbind.analysis.exchange import Exchange
from thinkbind.binding.history import Message
from thinkbind.reports.wording import escape_control_characters, format_count


class RequestLog:
    """Prints one line on standard error for each exchange. `prefix` starts each line."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._request_count = 0
        self._previous: Exchange | None = None

    def print_exchange(self, exchange: Exchange) -> None:
        """Print the messages of `exchange` from the first that differs from the previous request's, and its reply."""
        self._request_count += 1
        messages = [node.message for node in exchange.history.list_nodes()]
        parts = []
        unchanged_count = 0
        if previous := self._previous:
            parts += ["(other system)"] * (previous.system.digest != exchange.system.digest)
            parts += ["(other tools)"] * (previous.tools.digest != exchange.tools.digest)
            for message, node in zip(messages, previous.history.list_nodes(), strict=False):
                if [block.digest for block in message.blocks] != [block.digest for block in node.message.blocks]:
                    break
                unchanged_count += 1
        parts += [f"({format_count(unchanged_count, 'message')} as before)"] * (unchanged_count > 0)
        parts += [f"{message.role}[{_format_block_types(message)}]" for message in messages[unchanged_count:]]
        reply = f"[{_format_block_types(exchange.reply.message)}]" if exchange.reply else str(exchange.status)
        line = f"{self._prefix}request {self._request_count}: {' '.join(parts)} -> {reply}"
        sys.stderr.write(escape_control_characters(line) + "\n")
        self._previous = exchange


def _format_block_types(message: Message) -> str:
    return ",".join(block.kind for block in message.blocks)
