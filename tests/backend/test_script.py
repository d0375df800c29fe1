"""Tests that a script with an unknown key is rejected."""

import pytest

from thinkbind.backends.script import load_script
from thinkbind.errors import ThinkbindError


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ('{"content": "Cut", "stop_resaon": "max_tokens"}', "stop_resaon"),
        ('{"contents": "Hello."}', "contents"),
        ('[{"type": "text", "txt": "Hello."}]', "txt"),
        ('[{"typ": "text"}]', "typ"),
        ('{"content": [{"type": "tool_use", "name": "search", "inputs": {}}]}', "inputs"),
        ('[{"type": "thinking", "text": "A key of another block type."}]', "text"),
    ],
)
def test_unknown_key_error_names_the_line_and_the_key(tmp_path, line, key):
    path = tmp_path / "script.jsonl"
    path.write_text(f'"Valid."\n\n{line}\n')
    with pytest.raises(ThinkbindError, match=rf"script\.jsonl:3: .*field `{key}`"):
        load_script(path)


def test_tool_input_may_have_any_key(tmp_path):
    path = tmp_path / "script.jsonl"
    path.write_text('[{"type": "tool_use", "name": "search", "input": {"txt": 1}}]')
    assert load_script(path)[0].blocks[-1].input == {"txt": 1}
