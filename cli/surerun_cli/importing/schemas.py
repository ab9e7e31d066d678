"""OpenAPI's schemas as one self-contained JSON Schema for what a request may hold."""

import re
from collections import Counter
from typing import Any

from surerun_cli.importing.references import Unsupported, resolved, target

Schema = dict[str, Any]

_PLAIN = {
    *("type", "enum", "const", "format", "pattern", "default", "description", "required", "dependentRequired"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
}
_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_KNOWN = _PLAIN | _ONE | _LISTS | _MAPS
_MERGEABLE = {"type", "properties", "required", "description", "allOf", "additionalProperties"}
_MOST_SCHEMAS = 20_000
_DEEPEST_INLINED = 8


class Converter:
    """For one tool. What is referred to once is written in place, and the rest goes in `$defs`."""

    def __init__(self, document: Schema) -> None:
        self._document = document
        self._names: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._waiting: list[str] = []
        self._count = 0

    def finish(self, root: Schema) -> Schema:
        converted, definitions = self._convert(root), {}
        while self._waiting:
            reference = self._waiting.pop()
            found = target(self._document, reference)
            definitions[f"#/$defs/{self._names[reference]}"] = self._convert(self.merged(found) or found)
        schema, shared = self._inlined(converted, definitions, 0), {}
        while definitions:
            name = next(name for name in definitions if self._uses[name] > 1)
            shared[name.removeprefix("#/$defs/")] = self._inlined(definitions.pop(name), definitions, 0)
        return {**schema, "$defs": shared} if shared else dict(schema)

    def merged(self, schema: Any) -> Schema | None:
        """An object that `allOf` and `$ref` put together, as one. None for a schema that is more than properties."""
        parts, waiting, seen = [], [schema], set()
        while waiting:
            if not isinstance(part := waiting.pop(0), dict):
                return None
            if id(part) in seen:
                continue
            seen.add(id(part))
            if part.keys() & _KNOWN - _MERGEABLE or part.get("type", "object") != "object":
                return None
            parts.append(part)
            waiting += [target(self._document, part["$ref"])] if "$ref" in part else []
            waiting += part.get("allOf", [])
        return _union(parts) if any(part.get("properties") for part in parts) else None

    def _convert(self, schema: Any) -> Any:
        self._count += 1
        if self._count > _MOST_SCHEMAS:
            raise Unsupported(f"its request has more than {_MOST_SCHEMAS:,} schemas")
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        result: Schema = {}
        for key, value in schema.items():
            if key == "$ref":
                result[key] = self._refer(value)
            elif key in _MAPS and isinstance(value, dict):
                result[key] = {name: self._convert(part) for name, part in value.items() if not self._read_only(part)}
            elif key in _LISTS | {"items"} and isinstance(value, list):
                # The branches of a `oneOf` often overlap, and are told apart by a discriminator that only OpenAPI has.
                renamed = {"items": "prefixItems", "oneOf": "oneOf" if "anyOf" in schema else "anyOf"}
                result[renamed.get(key) or key] = [self._convert(part) for part in value]
            elif key in _ONE:
                result[key] = self._convert(value)
            elif key in _PLAIN and _is_usable(key, value):
                result[key] = value
        return _modernized(result, schema)

    def _refer(self, reference: Any) -> str:
        target(self._document, reference)
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2])
            self._names[reference] = f"{name}_{len(self._names)}" if name in self._names.values() else name
            self._waiting.append(reference)
        self._uses[local := f"#/$defs/{self._names[reference]}"] += 1
        return local

    def _read_only(self, schema: Any) -> bool:
        if not isinstance(schema, dict) or schema.get("readOnly") is False:
            return False
        parts = [part for part in (schema, *schema.get("allOf", ())) if isinstance(part, dict)]
        return any(resolved(self._document, part).get("readOnly") is True for part in parts)

    def _inlined(self, schema: Any, definitions: Schema, depth: int) -> Any:
        if not isinstance(schema, dict):
            return schema
        result: Schema = {}
        for key, value in schema.items():
            if key in _MAPS:
                result[key] = {name: self._inlined(part, definitions, depth + 1) for name, part in value.items()}
            elif key in _LISTS:
                result[key] = [self._inlined(part, definitions, depth + 1) for part in value]
            else:
                result[key] = self._inlined(value, definitions, depth + 1) if key in _ONE else value
        if self._uses[reference := result.get("$ref", "")] != 1:
            return result
        if depth > _DEEPEST_INLINED or result.keys() - {"$ref", "description", "default"}:
            self._uses[reference] += 1
            return result
        del result["$ref"]
        found = self._inlined(definitions.pop(reference), definitions, depth)
        return {**found, **result} if isinstance(found, dict) else found


def _is_usable(key: str, value: Any) -> bool:
    """Generators write null for what is absent, and the bounds of a 64-bit integer rounded to just beyond them."""
    if key in ("description", "format", "pattern"):
        return isinstance(value, str)
    return key == "const" or (value is not None and not (isinstance(value, int) and abs(value) >= 2**63))


def _union(parts: list[Schema]) -> Schema:
    versions: dict[str, list[Any]] = {}
    for part in parts:
        for name, schema in (part.get("properties") or {}).items():
            versions.setdefault(name, []).append(schema)
    lists = [part["required"] for part in parts if isinstance(part.get("required"), list)]
    kept = ("description", "additionalProperties", "nullable")
    return {
        "type": "object",
        **{key: part[key] for part in reversed(parts) for key in kept if key in part},
        "properties": {name: found[0] if len(found) == 1 else {"allOf": found} for name, found in versions.items()},
        "required": [name for names in lists for name in names],
    }


def _modernized(result: Schema, written: Schema) -> Schema:
    """Without OpenAPI 3.0's departures from JSON Schema, and without requiring what only responses have."""
    required = result.pop("required", None)
    dropped = written["properties"].keys() - result["properties"].keys() if "properties" in result else set()
    if isinstance(required, list) and (names := [name for name in dict.fromkeys(required) if name not in dropped]):
        result["required"] = names
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(result.get(exclusive), bool) and result.pop(exclusive) and bound in result:
            result[exclusive] = result.pop(bound)
    if written.get("nullable") is not True:
        return result
    if not isinstance(result.get("type"), str) or result.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const"}:
        described = {"description": result.pop("description")} if "description" in result else {}
        return {**described, "anyOf": [result, {"type": "null"}]}
    if isinstance(result.get("enum"), list) and None not in result["enum"]:
        result["enum"] = [*result["enum"], None]
    return result | {"type": list(dict.fromkeys([result["type"], "null"]))}
