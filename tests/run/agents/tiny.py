"""An agent without dependencies, so it starts fast. Its argument is a JSON plan. It prints each tool that it runs."""

import json
import os
import sys
from http.client import HTTPConnection
from pathlib import Path

plan = json.loads(sys.argv[1]) if sys.argv[1:] else {}
session_file = Path("session.json")
messages = json.loads(session_file.read_text()) if plan.get("resume") else []
schema = {"type": "object", "properties": {"ratio": {"type": "number"}}, "required": ["ratio"]}
tools = [{"name": name, "input_schema": schema} for name in ("read", "erase")]


def request_reply(system):
    body = {"model": "claude-fable-5-1", "max_tokens": 2000, "system": system, "tools": tools, "messages": messages}
    connection = HTTPConnection(os.environ["THINKBIND_URL"].removeprefix("http://"))
    headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"], **plan.get("headers", {})}
    connection.request("POST", plan.get("path", "/v1/messages"), json.dumps(body | plan.get("body", {})), headers)
    return json.load(connection.getresponse()).get("content")


for system in plan.get("systems", ["Be brief."] * 2):
    messages.append({"role": "user", "content": "Go on."})
    while messages[-1]["role"] == "user":
        if (content := request_reply(system)) is None:
            if plan.get("retry"):
                continue
            sys.exit()
        kept = [block for block in content if not (plan.get("strip") and "thinking" in block["type"])]
        messages.append({"role": "assistant", "content": kept})
        if calls := [block for block in content if block["type"] == "tool_use"]:
            print(*(f"ran {call['name']}" for call in calls), sep="\n")
            results = [
                {"type": "tool_result", "tool_use_id": call["id"], "content": "Done.", "is_error": number > 0}
                for number, call in enumerate(calls)
            ]
            messages.append({"role": "user", "content": results})
session_file.write_text(json.dumps(messages))
sys.exit(plan.get("status"))
