"""Tests the conversion of a tool's return value."""

from thinkbind.client.tool_results import build_output_result


def test_value_without_a_json_form_is_sent_as_its_repr():
    assert build_output_result("toolu_1", {(1, 2): "wall"})["content"] == "{(1, 2): 'wall'}"
