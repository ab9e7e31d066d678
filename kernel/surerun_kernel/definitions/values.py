"""The kinds of value that definitions are made of."""

import re
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

import jsonschema_rs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    WithJsonSchema,
)

from surerun_kernel.json_schemas import compile_schema

LONGEST_SECONDS = 366 * 86400
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|s|m|h|d) ?"


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def parse_duration(value: Any) -> Any:
    """Seconds, from a number or from text such as `90s` or `1h30m`."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"\d{1,9}(\.\d{1,9})?", text):
        return float(text)
    if not re.fullmatch(f"({_SPAN}){{1,5}}", text):
        raise ValueError("write a duration as a number and a unit (ms, s, m, h or d), such as 90s or 1h30m")
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_SPAN, text))


def format_money(amount: Decimal) -> str:
    """An exact decimal with no exponent and no needless zeros."""
    text = f"{amount:zf}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        compile_schema(schema)
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(f"not a valid JSON Schema: {error.message}") from None
    return schema


def _check_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise ValueError("a model's arguments are always an object, so write `type: object` with `properties`")
    return schema


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[\0- ]", url):
        raise ValueError("write a URL that starts with http:// or https:// and has no spaces")
    if parts.username or parts.password:
        raise ValueError("a URL must not hold credentials, since addresses are shown and audited")
    return url


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return AfterValidator(check)


Name = Annotated[
    str,
    _matching(
        r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}",
        "a name has up to 64 letters, digits and the signs _ . : - and starts with a letter or digit",
    ),
]
ToolName = Annotated[str, _matching(r"[A-Za-z0-9_-]{1,64}", "a tool's name has up to 64 letters, digits, _ and -")]
EnvName = Annotated[
    str,
    _matching(
        r"[A-Za-z_][A-Za-z0-9_]{0,127}", "give the name of an environment variable, and not the secret that it holds"
    ),
]
Url = Annotated[str, Field(max_length=2000), AfterValidator(_check_url)]
_AS_WRITTEN = WithJsonSchema({"type": ["number", "string"], "examples": ["90s", "1h30m"]})
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=LONGEST_SECONDS, strict=True), _AS_WRITTEN]
_NORMALIZED = AfterValidator(lambda amount: abs(amount).normalize())  # `0e-99999999` has no places, and a long form
_AS_TEXT = PlainSerializer(format_money, when_used="json")
Money = Annotated[Decimal, Field(ge=0, lt=10**9, decimal_places=9), _NORMALIZED, _AS_TEXT]
Amount = Annotated[Decimal, Field(ge=0, lt=10**18, decimal_places=9), _NORMALIZED, _AS_TEXT]
"""In whatever unit a tool counts, which may be cents."""
JsonSchema = Annotated[dict[str, JsonValue], AfterValidator(_check_schema)]
ObjectSchema = Annotated[JsonSchema, AfterValidator(_check_object)]
