"""The HTTP face as an OpenAPI 3.1 document, derived from the descriptors that its routes come from."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor, MethodDescriptor
from google.protobuf.timestamp_pb2 import Timestamp

from surerun.jsonform import enum_names, map_values
from surerun.v1 import http_pb2
from surerun.v1.content_pb2 import Content
from surerun.v1.runs_pb2 import Error

_Schema = dict[str, Any]

_TYPES = {
    FieldDescriptor.TYPE_STRING: "string",
    FieldDescriptor.TYPE_BOOL: "boolean",
    FieldDescriptor.TYPE_DOUBLE: "number",
}


def http_rule(method: MethodDescriptor) -> http_pb2.HttpRule:
    """Empty for a method that only gRPC serves."""
    return cast(http_pb2.HttpRule, method.GetOptions().Extensions[cast(Any, http_pb2.http)])


def describe(methods: Sequence[MethodDescriptor]) -> _Schema:
    schemas: dict[str, _Schema] = {}
    paths: dict[str, _Schema] = {}
    for method in methods:
        rule = http_rule(method)
        paths.setdefault(rule.path, {})[rule.method.lower()] = _operation(method, rule, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Surerun", "version": "v1"},
        "security": [{"key": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(method: MethodDescriptor, rule: http_pb2.HttpRule, schemas: dict[str, _Schema]) -> _Schema:
    headers = {field: header for header, field in rule.headers.items()}
    parameters, in_body = [], []
    for field in method.input_type.fields:
        if f"{{{field.name}}}" in rule.path:
            parameters.append({"name": field.name, "in": "path", "required": True, "schema": _value(field, schemas)})
        elif field.name in headers:
            parameters.append({"name": headers[field.name], "in": "header", "schema": _value(field, schemas)})
        elif rule.method == "GET" or rule.raw_body not in ("", field.name):
            parameters.append({"name": field.name, "in": "query", "schema": _value(field, schemas)})
        else:
            in_body.append(field)
    answer = _reference(method.output_type, schemas)
    if rule.response_body:
        answer = _value(method.output_type.fields_by_name[rule.response_body], schemas)
    error = {"type": "object", "properties": {"error": _reference(Error.DESCRIPTOR, schemas)}}
    media = "text/event-stream" if method.server_streaming else "application/json"
    operation: _Schema = {
        "operationId": method.name,
        "tags": [method.containing_service.name],
        "parameters": parameters,
        "responses": {
            str(rule.status or 200): {"description": "Success", "content": {media: {"schema": answer}}},
            "default": {"description": "An error", "content": {"application/json": {"schema": error}}},
        },
    }
    if in_body:
        body = {"type": "object"} if rule.raw_body else _object(in_body, schemas)
        operation["requestBody"] = {"content": {"application/json": {"schema": body}}}
    return operation


def _reference(message: Descriptor, schemas: dict[str, _Schema]) -> _Schema:
    if message.name not in schemas:
        schemas[message.name] = {}  # a message may hold itself
        schemas[message.name] = _object(message.fields, schemas)
    return {"$ref": f"#/components/schemas/{message.name}"}


def _object(fields: Iterable[FieldDescriptor], schemas: dict[str, _Schema]) -> _Schema:
    return {"type": "object", "properties": {field.name: _field(field, schemas) for field in fields}}


def _field(field: FieldDescriptor, schemas: dict[str, _Schema]) -> _Schema:
    if values := map_values(field):
        return {"type": "object", "additionalProperties": _value(values, schemas)}
    value = _value(field, schemas)
    if field.is_repeated:
        return {"type": "array", "items": value}
    return {"anyOf": [value, {"type": "null"}]} if value and (field.has_presence or field.enum_type) else value


def _value(field: FieldDescriptor, schemas: dict[str, _Schema]) -> _Schema:
    if field.enum_type:
        return {"type": "string", "enum": list(enum_names(field.enum_type).values())}
    if field.message_type is Content.DESCRIPTOR:
        return {}
    if field.message_type is Timestamp.DESCRIPTOR:
        return {"type": "string", "format": "date-time"}
    return (
        _reference(field.message_type, schemas) if field.message_type else {"type": _TYPES.get(field.type, "integer")}
    )
