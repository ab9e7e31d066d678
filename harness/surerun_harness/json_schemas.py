"""JSON Schemas of the files that users write, for editors. They come from the models that read those files."""

from collections.abc import Callable
from functools import cache
from typing import Any

from docstring_parser.attrdoc import AttributeDocstrings
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

from surerun_harness.gate import Profile
from surerun_harness.scenario import Scenario
from surerun_harness.script import Rule, Script
from surerun_harness.suite import SuiteFile
from surerun_kernel.definitions.kinds import KINDS, Definition

Schema = dict[str, Any]


class _ForEditors(GenerateJsonSchema):
    """Descriptions are read from the source here, since `use_attribute_docstrings` would slow every start."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        result, model = super().model_schema(schema), schema["cls"]
        for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
            for name, text in _descriptions(base).items():
                if (field := model.model_fields.get(name)) and (part := result["properties"].get(field.alias or name)):
                    part["description"] = text
        return result


@cache
def _descriptions(model: type) -> dict[str, str]:
    return {name: text for name, (text, *_) in AttributeDocstrings().get_attr_docs(model).items()}


def _definitions() -> Schema:
    """One `if` for each kind, so that an editor reports on that kind's keys alone."""
    parts = _parts(Definition)
    cases = [
        {"if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]}, "then": _ref(kind)} for kind in KINDS
    ]
    one = {"type": "object", "properties": {"kind": {"enum": list(KINDS)}}, "required": ["kind"], "allOf": cases}
    return {**_one_or_many("Definition"), "$defs": parts | {"Definition": one}}


def _scenario() -> Schema:
    return {**_one_or_many("Scenario"), "$defs": _with_defaults(_parts(Scenario))}


def _script() -> Schema:
    return {"anyOf": [_list_of(_ref("Rule")), _ref("Script"), _ref("Rule")], "$defs": _parts(Script | Rule)}


def _suite() -> Schema:
    parts, text = _with_defaults(_parts(SuiteFile | Scenario)), {"type": "string"}
    suite = parts.pop("SuiteFile")
    script = {"anyOf": [text, _list_of(_ref("Rule")), _ref("Script")]}
    suite["properties"]["scripts"]["anyOf"] = [text, {"type": "object", "additionalProperties": script}]
    suite["properties"]["scenarios"]["anyOf"] = [text, _list_of({"anyOf": [text, _ref("Scenario")]})]
    suite["properties"]["defaults"] |= {"properties": parts["Scenario"]["properties"], "additionalProperties": False}
    return {**suite, "$defs": parts}


def _profile() -> Schema:
    return Profile.model_json_schema(schema_generator=_ForEditors)


SCHEMAS: dict[str, Callable[[], Schema]] = {
    "definitions": _definitions,
    "suite": _suite,
    "scenario": _scenario,
    "script": _script,
    "profile": _profile,
}


def schema_of(kind: str) -> Schema:
    return {"$schema": _ForEditors.schema_dialect, **SCHEMAS[kind](), "title": f"Surerun {kind}"}


def _parts(models: Any) -> dict[str, Schema]:
    parts: dict[str, Schema] = TypeAdapter(list[models]).json_schema(schema_generator=_ForEditors)["$defs"]
    return parts


def _with_defaults(parts: dict[str, Schema]) -> dict[str, Schema]:
    """Any key but the id may come from the suite's `defaults`."""
    parts["Scenario"]["required"] = ["id"]
    return parts


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _one_or_many(name: str) -> Schema:
    return {"if": {"type": "array"}, "then": _list_of(_ref(name)), "else": _ref(name)}
