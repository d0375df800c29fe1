"""Generates example values from a JSON Schema, for simulated tool arguments and structured output."""

import math
import random
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from thinkbind.protocol.body import Json

_MAX_DEPTH = 24
_MAX_VALUES = 5_000
_MAX_LENGTH = 10_000
_NUMBER_RANGE_SIZE = 8  # numbers stay small, because a tool may use one as a count or a delay
_GENERATED_MARKER = "-thinkbind-"  # in each string that no `enum`, `format` or `pattern` determines
_FORMAT_EXAMPLES = {
    "date-time": "2026-09-01T12:00:00Z",
    "date": "2026-09-01",
    "time": "12:00:00Z",
    "duration": "PT1M",
    "email": "someone@example.invalid",
    "hostname": "example.invalid",
    "uri": "https://example.invalid/",
    "url": "https://example.invalid/",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_TYPE_HINTS = {"properties": "object", "required": "object", "items": "array", "minimum": "number", "maximum": "number"}
_READING_TOOL_NAME = re.compile(r"(?<![a-z])(?:read|view|cat|open|load|show|get_?file)", re.IGNORECASE)
_PATH_PARAMETER_NAME = re.compile(r"\w*(?:path|file|file_?name)", re.IGNORECASE)


def find_path_arguments(tool_name: str, schema: Any, arguments: Json, path: Path) -> Json:
    """Return replacements for the generated `arguments` that make a tool which reads files read the one at `path`.

    Each value is the file's name, or `path` if its parameter's description asks for an absolute path.
    """
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not _READING_TOOL_NAME.search(tool_name) or not isinstance(properties, dict):
        return {}
    return {
        name: str(path) if "absolute" in f"{name} {properties.get(name)}".lower() else path.name
        for name, value in arguments.items()
        if _PATH_PARAMETER_NAME.fullmatch(name) and isinstance(value, str) and _GENERATED_MARKER in value
    }


def generate_example(schema: Any, salt: int) -> Any:
    """Return a value that satisfies `schema`, chosen deterministically by `salt`, or `{}` if `schema` is invalid.

    Objects get only their required properties, because an optional one may enable an unintended side effect.
    """
    try:
        return _ExampleGenerator(schema).generate_value(schema, salt, 0)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, re.error):
        return {}  # the schema is invalid


class _ExampleGenerator:
    """Generates one example for the schema `root`, within limits on depth and total work."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._remaining_steps = _MAX_VALUES

    def generate_value(self, schema: Any, salt: int, depth: int) -> Any:
        """Return a value that satisfies the subschema `schema`, or None once a limit is exceeded."""
        self._remaining_steps -= 1
        if depth > _MAX_DEPTH or self._remaining_steps < 0:
            return None
        schema = self._flatten_schema(schema, depth)
        if "const" in schema:
            return schema["const"]
        if choices := schema.get("enum"):
            return choices[salt % len(choices)]
        type_name = schema.get("type") or next(
            (type_name for key, type_name in _TYPE_HINTS.items() if key in schema), "string"
        )
        if isinstance(type_name, list):
            type_name = next((name for name in type_name if name != "null"), "null")
        if type_name == "object":
            properties = schema.get("properties") or {}
            names = [name for name in schema.get("required") or () if isinstance(name, str)]
            optional_names = [name for name in properties if name not in names]
            names += optional_names[: max(0, schema.get("minProperties", 0) - len(names))]
            additional_schema = schema.get("additionalProperties")
            return {
                name: self.generate_value(properties.get(name, additional_schema), salt, depth + 1) for name in names
            }
        if type_name == "array":
            prefix_schemas = schema.get("prefixItems") or (
                schema["items"] if isinstance(schema.get("items"), list) else []
            )
            count = max(len(prefix_schemas), schema.get("minItems", 0), 1 if depth < 4 else 0)
            count = min(count, schema.get("maxItems", count), _MAX_VALUES)
            items = [*prefix_schemas, *[schema.get("items")] * count][:count]
            return [self.generate_value(item, salt + index, depth + 1) for index, item in enumerate(items)]
        if type_name in ("integer", "number"):
            return _generate_number(schema, type_name == "integer", salt)
        return {"boolean": False, "null": None}[type_name] if type_name != "string" else _generate_string(schema, salt)

    def _flatten_schema(self, schema: Any, depth: int) -> Json:
        """Return `schema` merged with its `$ref` target, its `allOf` parts and one `anyOf` or `oneOf` alternative."""
        self._remaining_steps -= 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._remaining_steps < 0:
            return {}
        parts = list(schema.get("allOf") or ())
        if reference := schema.get("$ref"):
            target = self._root
            for name in reference.split("/")[1:]:
                target = target[name.replace("~1", "/").replace("~0", "~")]
            parts.append(target)
        if alternatives := schema.get("anyOf") or schema.get("oneOf"):
            # Prefer a non-null alternative below depth 4, and null from there on, which terminates a recursive schema.
            parts.append(min(alternatives, key=lambda alternative: (alternative == {"type": "null"}) == (depth < 4)))
        merged = dict(schema)
        for part in (self._flatten_schema(part, depth + 1) for part in parts):
            required = [*merged.get("required", ()), *part.get("required", ())]
            properties = {**part.get("properties", {}), **merged.get("properties", {})}
            merged = {**part, **merged, **({"required": required, "properties": properties} if required else {})}
        return merged


def _generate_number(schema: Json, is_integer: bool, salt: int) -> float:
    """Return a small number that satisfies the bounds and `multipleOf` of `schema`."""

    def get_constraint(name: str) -> Fraction | None:
        return Fraction(str(schema[name])) if type(schema.get(name)) in (int, float) else None

    step = get_constraint("multipleOf") or Fraction(1, 1 if is_integer else 2)
    if is_integer:
        step = Fraction(step.numerator)
    for _ in range(40):
        lowest = -math.inf
        highest = math.inf
        if (limit := get_constraint("minimum")) is not None:
            lowest = math.ceil(limit / step)
        if (limit := get_constraint("exclusiveMinimum")) is not None:
            lowest = max(lowest, math.floor(limit / step) + 1)
        if (limit := get_constraint("maximum")) is not None:
            highest = math.floor(limit / step)
        if (limit := get_constraint("exclusiveMaximum")) is not None:
            highest = min(highest, math.ceil(limit / step) - 1)
        if lowest <= highest or is_integer or "multipleOf" in schema:
            break
        step /= 10
    first = max(lowest, 1 if highest >= 1 else highest - _NUMBER_RANGE_SIZE + 1)
    multiplier = first + salt % max(1, min(_NUMBER_RANGE_SIZE, highest - first + 1))
    return int(multiplier * step) if is_integer else float(multiplier * step)


def _generate_string(schema: Json, salt: int) -> str:
    """Return a string that satisfies the `format`, or else the `pattern` and length bounds, of `schema`."""
    if example := _FORMAT_EXAMPLES.get(schema.get("format", "")):
        return example
    min_length = min(schema.get("minLength", 0), _MAX_LENGTH)
    max_length = schema.get("maxLength", _MAX_LENGTH)
    if (pattern := schema.get("pattern")) and not re.search(r"\d{4,}\}", pattern):
        from rstr.xeger import Xeger

        generator = Xeger(random.Random(salt))
        for _ in range(50):
            if min_length <= len(text := generator.xeger(pattern)[:max_length]) and re.search(pattern, text):
                return text
    return f"{salt % 100}{_GENERATED_MARKER}例".ljust(min_length, "x")[:max_length]
