"""An agent whose prompt names the turn. usage: editing_agent.py TURNS [--trim]. It resumes from history.json."""

import json
import sys
from pathlib import Path

import anthropic

history_path = Path("history.json")
messages = json.loads(history_path.read_text()) if history_path.exists() else []
client = anthropic.Anthropic(max_retries=0)
for _ in range(int(sys.argv[1])):
    messages.append({"role": "user", "content": f"Question {len(messages)}."})
    window = messages[-5:] if "--trim" in sys.argv else messages
    reply = client.messages.create(
        model="claude-fable-5-1", max_tokens=999, system=f"It is turn {len(messages)}.", messages=window
    )
    messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
history_path.write_text(json.dumps(messages))
