"""Tests for generating example values from a JSON Schema."""

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkbind.backends.arguments import generate_example


@st.composite
def number_schemas(draw):
    low = draw(st.integers(-50, 50))
    step = draw(st.sampled_from([None, 0.25, 1, 3]))
    bounds = {
        draw(st.sampled_from(["minimum", "exclusiveMinimum", "x-none"])): low,
        draw(st.sampled_from(["maximum", "exclusiveMaximum", "x-none"])): low + draw(st.integers(4, 50)),
    }
    return {"type": draw(st.sampled_from(["integer", "number"])), **bounds, **({"multipleOf": step} if step else {})}


def make_object_schema(properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:3], "additionalProperties": False}


leaf_schemas = st.one_of(
    number_schemas(),
    st.builds(
        lambda n, extra_length: {"type": "string", "minLength": n, "maxLength": n + extra_length},
        *[st.integers(0, 40)] * 2,
    ),
    st.builds(lambda values: {"enum": values}, st.lists(st.integers() | st.text(), min_size=1, max_size=3)),
    st.sampled_from([{"type": "string", "format": name} for name in ("date", "email", "ipv4", "ipv6", "uuid")]),
    st.sampled_from(
        [
            {},
            {"type": ["null", "boolean"]},
            {"const": None},
            {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
            {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.01},
            {"type": "array", "items": {"type": "integer", "minimum": 100}, "minItems": 5, "uniqueItems": True},
            {"$ref": "#/$defs/tree"},
        ]
    ),
)
schemas = st.recursive(
    leaf_schemas,
    lambda inner: st.one_of(
        st.builds(make_object_schema, st.dictionaries(st.text(max_size=4), inner, max_size=4)),
        st.builds(lambda items, n: {"type": "array", "items": items, "minItems": n}, inner, st.integers(0, 3)),
        st.builds(lambda items: {"type": "array", "prefixItems": items}, st.lists(inner, min_size=1, max_size=2)),
        st.builds(lambda option: {"anyOf": [option, {"type": "null"}]}, inner),
        st.builds(lambda part: {"allOf": [part]}, inner),
    ),
    max_leaves=6,
)
TREE = make_object_schema({"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}})


@settings(max_examples=200)
@given(schemas, st.integers(0, 2**32))
def test_generated_arguments_satisfy_schema(property_schema, salt):
    schema = make_object_schema({"value": property_schema}) | {"$defs": {"tree": TREE}}
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(
        generate_example(schema, salt)
    )


def test_optional_properties_are_omitted():
    assert generate_example({"type": "object", "properties": {"force": {"type": "boolean"}}}, 0) == {}


@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, {"type": "string", "pattern": "("}, {"type": "colour"}])
def test_invalid_schema_returns_empty_object(schema):
    assert generate_example(schema, 0) == {}
