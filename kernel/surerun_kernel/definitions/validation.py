"""A document as a validated pydantic model, with every problem on its own line of the file.

The model's annotations decide how a scalar without quotes is read. Where they ask for text or a decimal it is taken as
written, so `1.10` stays a model's id and money never passes through a float. Elsewhere YAML 1.2's core schema holds.
"""

import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from surerun.jsonform import nearest
from surerun_kernel.definitions.documents import Node
from surerun_kernel.definitions.problems import Problems, masked

AnyModel = TypeVar("AnyModel", bound=BaseModel)
_Path = tuple[str | int, ...]

_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_INTEGER = re.compile(r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]++|[0-9]++(\.[0-9]*+)?)([eE][-+]?[0-9]++)?")
_NOT_FINITE = re.compile(r"[-+]?(\.(inf|Inf|INF)|Infinity)|\.(nan|NaN|NAN)|NaN")
_SECRET = re.compile(r"(key|token|secret|password|authorization|credentials?)(:.*)?$", re.IGNORECASE)
_EXPECTED = {
    ("string_type",): "text. If it starts with { or [, put quotes around it",
    ("int_type", "int_parsing", "int_from_float"): "a whole number, in digits alone and without quotes",
    ("float_type", "float_parsing"): "a number",
    ("decimal_type", "decimal_parsing"): "a decimal number such as 1250.50, with no currency sign or commas",
    ("bool_type", "bool_parsing"): "true or false",
    ("list_type", "tuple_type", "set_type", "frozen_set_type"): "a list, such as [a, b]",
    ("dict_type", "model_type", "model_attributes_type"): "a mapping, such as {key: value}",
}


def validate(document: Node, model: type[AnyModel], problems: Problems) -> AnyModel | None:
    """A result does not promise that no problem was added."""
    reading = _Reading(problems)
    data = reading.value(document, model, ())
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        for error in failure.errors(include_url=False, include_input=False):
            reading.report(document, model, error)
        return None


@dataclass(frozen=True, slots=True)
class _Shape:
    """What an annotation allows, over all the members of a union."""

    verbatim: bool
    fields: dict[str, Any] | None
    item: Any
    choices: list[str]


@cache
def _shape(annotation: Any) -> _Shape:
    members = _members(annotation)
    models = [member for member in members if isinstance(member, type) and issubclass(member, BaseModel)]
    items = [
        get_args(member)[-1 if issubclass(origin, Mapping) else 0]
        for member in members
        if isinstance(origin := get_origin(member), type) and issubclass(origin, Mapping | Sequence | Set)
    ]
    closed = models and all(model.model_config.get("extra") == "forbid" for model in models)
    fields = {field.alias or name: field.annotation for model in models for name, field in model.model_fields.items()}
    choices = [choice for member in members if get_origin(member) is Literal for choice in get_args(member)]
    return _Shape(
        verbatim=any(member in (str, Decimal) for member in members) and not {int, float, bool} & set(members),
        fields=fields if closed else None,
        item=items[0] if items else Any,
        choices=[str(choice) for choice in choices],
    )


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _members(argument)]
    return [] if annotation is NoneType else [annotation]


class _Reading:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._misspelt: set[tuple[_Path, str]] = set()

    def value(self, node: Node, annotation: Any, path: _Path) -> Any:
        if isinstance(node.value, str) and not node.plain:
            return node.value
        if node.is_null:
            return None
        shape = _shape(annotation)
        if isinstance(node.value, str):
            return node.value if shape.verbatim else self._scalar(node.value, node.line, path)
        if isinstance(node.value, list):
            return [self.value(child, shape.item, (*path, index)) for index, child in enumerate(node.value)]
        if shape.fields is None:
            return {key: self.value(child, shape.item, (*path, key)) for key, child in node.value.items()}
        data = {}
        for key, child in node.value.items():
            if key not in shape.fields:
                self._problems.add(child.line, f"{_prefix(path)}{self._unknown(key, list(shape.fields), path)}")
            elif not child.is_null:
                data[key] = self.value(child, shape.fields[key], (*path, key))
        return data

    def _scalar(self, text: str, line: int, path: _Path) -> Any:
        if _INTEGER.fullmatch(text):
            if len(text) < 100 and -(2**63) <= (number := int(text, 0 if text[:2] in ("0o", "0x") else 10)) < 2**64:
                return number
        elif _FLOAT.fullmatch(text):
            if math.isfinite(float(text)):
                return float(text)
        elif not _NOT_FINITE.fullmatch(text):
            return _BOOLEANS.get(text, text)
        self._problems.add(line, f"{_prefix(path)}a number must be finite and fit 64 bits. If it is text, quote it.")
        return 1

    def _unknown(self, key: str, keys: list[str], path: _Path) -> str:
        cause = f"unknown key `{masked(key.partition(':')[0].strip())}`."
        if _SECRET.search(key[:200]) and (variable := next((name for name in keys if name.endswith("_env")), None)):
            return f"{cause} A secret never goes in the file: name an environment variable with `{variable}`."
        if ":" in key:
            return f"{cause} Put a space after the colon."
        if not key.isprintable():
            return f"{cause} It holds an invisible character, such as a no-break space. Type the line again."
        if suggestion := nearest(key, keys):
            self._misspelt.add((path, suggestion.split("`")[1]))
            return cause + suggestion
        return f"{cause} The keys here are: {', '.join(keys)}."

    def report(self, document: Node, model: type[BaseModel], error: ErrorDetails) -> None:
        node, annotation, path = _locate(document, model, error["loc"])
        written = node.value if isinstance(node.value, str) else ""
        if error["type"] == "too_short" and node.value and error["ctx"]["actual_length"] < len(node.value):
            return  # pydantic does not count the items that it has refused, each with an error of its own
        if error["type"] == "missing":
            message = f"`{error['loc'][-1]}` is missing. Give it a value."
            path = path[:-1] if node.is_null else path
        elif expected := next((text for types, text in _EXPECTED.items() if error["type"] in types), None):
            message = f"expected {expected}."
        elif error["type"] == "literal_error":
            message = f"expected {error['ctx']['expected']}.{nearest(written, _shape(annotation).choices)}"
        else:
            message = _reworded(error["msg"], written)
        if not any(place == path and f"`{key}` is missing" in message for place, key in self._misspelt):
            self._problems.add(node.line, f"{_prefix(path)}{message}")


def _reworded(message: str, written: str) -> str:
    """A library's message may quote part of the value, such as the password that it took for a URL's port."""
    message = re.sub(r"^(Value error, |(Decimal input|Input|String|Tuple) (?=should))", "", message)
    message = re.sub(r"'([^']+)'", lambda quoted: "'…'" if quoted[1] in written else quoted[0], message[:3000])
    return f"{message[:300].rstrip('.')}."


def _locate(node: Node, annotation: Any, location: _Path) -> tuple[Node, Any, _Path]:
    """Pydantic's locations also name the members of unions, which the text does not have."""
    path: _Path = ()
    for part in location:
        if child := node.child(part):
            shape = _shape(annotation)
            node, annotation, path = child, (shape.fields or {}).get(str(part), shape.item), (*path, part)
    return node, annotation, path


def _prefix(path: _Path) -> str:
    dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{masked(part)}" for part in path)
    return f"`{dotted.removeprefix('.')}`: " if path else ""
