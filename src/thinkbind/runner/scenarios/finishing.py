"""Finds out, from an agent's own instructions, how to end a turn that a closing text does not end."""

import re

import msgspec

from thinkbind.backends.base import GenerationRequest
from thinkbind.backends.script import ScriptedBlock

FINISHING_NAME = re.compile(
    r"final[_-]?\w+|(?:\w+_)?(?:finish|done|terminate)|attempt_completion|task_?(?:is_)?complete\w*|complete_?task"
    r"|end_?(?:turn|task|conversation)|submit(?:_(?:answer|result|solution))?|answer|respond|exit|stop",
    re.IGNORECASE,
)
_FINISHING_COMMAND = re.compile(
    r"\b(?:end|finish|complete|submit)\b[^`.]{0,100}\bcommand\b[^`.]{0,20}`([^`\n]{1,200})`", re.IGNORECASE
)
# A code block, in a fence or in a tag, whose last line starts with a function call.
_CODE_EXAMPLE = re.compile(r"(```\w+|<\w+>)\n(?:[^\n`<]*\n){0,20}?[ \t]*(\w+)\([^\n]*\s*(```|</\w+>)")
_ANSWER_LABEL = re.compile(r"^Final Answer:", re.MULTILINE | re.IGNORECASE)


def find_finishing_command(
    request: GenerationRequest, tool_names: list[str], reminder_text: str
) -> ScriptedBlock | None:
    """Return a call that runs the command which `reminder_text` quotes as the way to end the task, or None.

    The tool is the first of `tool_names` that has a `command` parameter.
    """
    if match := _FINISHING_COMMAND.search(reminder_text):
        for name in tool_names:
            schema = (request.tools[name].definition or {}).get("input_schema") or {}
            if "command" in (schema.get("properties") or ()):
                return ScriptedBlock("tool_use", name=name, input={"command": match[1]})
    return None


def find_finishing_text(request: GenerationRequest, reminder_text: str) -> str | None:
    """Return a final answer in the format that `reminder_text` or the system prompt shows, or None.

    This is for an agent that parses its actions from the text of a reply.
    """
    system = msgspec.json.decode(request.raw_body).get("system") or ""
    system_text = system if isinstance(system, str) else "\n".join(block.get("text", "") for block in system)
    instructions = f"{reminder_text}\n{system_text}"
    for opening, function, closing in _CODE_EXAMPLE.findall(instructions):
        if FINISHING_NAME.fullmatch(function):
            return f'{opening}\n{function}("Simulated answer.")\n{closing}\n'
    label = _ANSWER_LABEL.search(instructions)
    return f"{label[0]} Simulated answer.\n" if label else None
