"""The values in a tool call that is written as tags."""

import pytest

from vlrl.rollout.tools.syntax import parse_call


@pytest.mark.parametrize(
    ("parameter", "written", "value"),
    [
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "None", "None"),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', 1]", ["a", 1]),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
    ],
)
def test_a_value_may_be_written_as_json_or_as_python_prints_it(parameter, written, value):
    schemas = {"find": {"function": {"parameters": {"properties": {"key": parameter}}}}}
    call = f"<function=find>\n<parameter=key>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse_call(call, schemas) == ("find", {"key": value})
