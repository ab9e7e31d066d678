"""The one mapping between proto messages and Surerun's JSON, as the HTTP face and `--json` show it.

Keys are the fields' own names, enum values are lower-case without their prefix, `Content` is the value itself, and
whatever is unset is null. Everything here raises `ValueError` for data that does not fit.
"""

import difflib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn, TypeVar, cast

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from surerun.v1.content_pb2 import Content

DEEPEST = 128
"""How deeply lists and objects may nest in a `Content`."""

AnyMessage = TypeVar("AnyMessage", bound=Message)
_Convert = Callable[[Any], Any]

_TOO_DEEP = f"lists and objects may nest {DEEPEST} levels deep, and this nests deeper"
_NOT_FINITE = "a number must be finite, which NaN and infinity are not, and have at most 4,300 digits"
_DURATIONS = frozenset({"deadline", "ttl"})  # text such as `5m`, where a bare number means seconds
_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}


def to_json(message: Message) -> dict[str, Any]:
    return {
        name: None if optional and not message.HasField(name) else convert(getattr(message, name))
        for name, optional, convert in _writers(message.DESCRIPTOR)
    }


def from_json(data: Any, message_type: type[AnyMessage], text: Mapping[str, str] | None = None) -> AnyMessage:
    """`text` holds further fields as a URL or a header carries them: numbers and booleans spelled out."""
    descriptor = cast(Descriptor, message_type.DESCRIPTOR)
    try:
        fields = _read(descriptor, data)
        if text:
            spelled = _read(descriptor, _from_text(descriptor, text))
            for name, value in spelled.items():
                if fields.setdefault(name, value) != value:
                    raise _Misfit("given twice, with different values").within(name)
    except _Misfit as misfit:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in misfit.path)
        raise ValueError(f"`{path.removeprefix('.')}`: {misfit}" if path else str(misfit)) from None
    return message_type(**fields)


def to_content(value: Any) -> Content:
    if isinstance(value, str):
        return Content(text=_unicode(value))
    text = dumps(value)
    _check_depth(value, text)
    return Content(json=_unicode(text))


def from_content(content: Content) -> Any:
    """None for a `Content` that holds nothing."""
    if not content.HasField("json"):
        return content.text if content.HasField("text") else None
    return parse(content.json)


def parse(text: str) -> Any:
    """JSON that is safe to pass on: finite, of bounded depth, in whole characters, and with exact integers."""
    value = loads(text)
    _check_depth(value, text)
    if "\\ud" in text or "\\uD" in text:
        _unicode(dumps(value))
    return value


def dumps(value: Any) -> str:
    """Compact JSON on one line. The standard library writes it, because orjson stops at 64-bit integers."""
    try:
        return _ENCODER.encode(value)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except TypeError as error:
        raise ValueError(str(error)) from None
    except ValueError:
        raise ValueError(_NOT_FINITE) from None


def loads(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})") from None
    except ValueError:
        raise ValueError(_NOT_FINITE) from None


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, with its leading space, or nothing when no choice is close."""
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:100].lower(), spellings, n=1)
    return f" Did you mean `{spellings[close[0]]}`?" if close else ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(_NOT_FINITE)
    return number


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":"))
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("the text holds half of a surrogate pair, or bytes that are not UTF-8") from None
    return text


def _check_depth(value: Any, text: str) -> None:
    if text.count("[") + text.count("{") <= DEEPEST:
        return
    level = [value]
    for _ in range(DEEPEST):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    if any(isinstance(item, dict | list | tuple) for item in level):
        raise ValueError(_TOO_DEEP)


@cache
def enum_names(enum: EnumDescriptor) -> dict[int, str]:
    """The JSON spelling of each value, leaving out the unspecified one."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in enum.values if value.number}


def map_values(field: FieldDescriptor) -> FieldDescriptor | None:
    """What the values of a map field are. None for any other field."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


@cache
def _writers(descriptor: Descriptor) -> list[tuple[str, bool, _Convert]]:
    return [(field.name, field.has_presence, _writer(field)) for field in descriptor.fields]


def _writer(field: FieldDescriptor) -> _Convert:
    write = _value_writer(map_values(field) or field)
    if map_values(field):
        return lambda entries: {key: write(entries[key]) for key in sorted(entries)}
    return (lambda values: [write(value) for value in values]) if field.is_repeated else write


def _value_writer(field: FieldDescriptor) -> _Convert:
    if field.enum_type:
        return enum_names(field.enum_type).get
    if field.message_type is Content.DESCRIPTOR:
        return _write_content
    if field.message_type is Timestamp.DESCRIPTOR:
        return Timestamp.ToJsonString
    return to_json if field.message_type else lambda value: value


def _write_content(content: Content) -> Any:
    """Whatever a run has stored can be shown, at worst as text."""
    try:
        return from_content(content)
    except ValueError:
        return content.json


class _Misfit(Exception):
    """Collects its path on the way out, so that data which fits pays nothing for it."""

    path: tuple[str | int, ...] = ()

    def within(self, part: str | int) -> "_Misfit":
        self.path = (part if isinstance(part, int) else repr(part[:80])[1:-1], *self.path)
        return self


def _expected(what: str, value: Any) -> NoReturn:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    raise _Misfit(f"expected {what}, and found {kinds.get(type(value), 'a number')}")


def _read(descriptor: Descriptor, data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        _expected("an object", data)
    readers, fields = _readers(descriptor), {}
    for key, value in data.items():
        if key not in readers:
            remedy = nearest(key, readers) or f" The keys here are: {', '.join(readers) or 'none'}."
            raise _Misfit(f"unknown key.{remedy}").within(key)
        if value is not None:
            fields[key] = _at(key, readers[key], value)
    return fields


def _at(part: str | int, read: _Convert, value: Any) -> Any:
    try:
        return read(value)
    except _Misfit as misfit:
        raise misfit.within(part) from None
    except ValueError as error:
        raise _Misfit(str(error)).within(part) from None


@cache
def _readers(descriptor: Descriptor) -> dict[str, _Convert]:
    return {field.name: _reader(field) for field in descriptor.fields}


def _reader(field: FieldDescriptor) -> _Convert:
    read = _value_reader(map_values(field) or field)

    def read_map(entries: Any) -> dict[str, Any]:
        if not isinstance(entries, dict):
            _expected("an object", entries)
        return {_read_text(key): _at(key, read, value) for key, value in entries.items()}

    def read_list(values: Any) -> list[Any]:
        if not isinstance(values, list):
            _expected("a list", values)
        return [_at(index, read, value) for index, value in enumerate(values)]

    return read_map if map_values(field) else read_list if field.is_repeated else read


def _value_reader(field: FieldDescriptor) -> _Convert:
    if field.enum_type:
        return partial(_read_enum, {name: number for number, name in enum_names(field.enum_type).items()})
    if field.message_type is Content.DESCRIPTOR:
        return to_content
    if field.message_type is Timestamp.DESCRIPTOR:
        return _read_time
    if field.message_type:
        return partial(_read, field.message_type)
    if field.cpp_type in _RANGES:
        return partial(_read_integer, _RANGES[field.cpp_type])
    if field.type == FieldDescriptor.TYPE_STRING:
        return _read_duration if field.name in _DURATIONS else _read_text
    return {FieldDescriptor.TYPE_BOOL: _read_bool, FieldDescriptor.TYPE_DOUBLE: _read_number}[field.type]


def _read_text(value: Any) -> str:
    return _unicode(value) if isinstance(value, str) else _expected("text", value)


def _read_duration(value: Any) -> str:
    return dumps(value) if type(value) in (int, float) else _read_text(value)


def _read_bool(value: Any) -> bool:
    return value if isinstance(value, bool) else _expected("true or false", value)


def _read_number(value: Any) -> float:
    return _finite(dumps(value)) if type(value) in (int, float) else _expected("a number", value)


def _read_integer(bounds: range, value: Any) -> int:
    if type(value) not in (int, float):
        _expected("a whole number", value)
    if value % 1 or not bounds.start <= value < bounds.stop:
        raise _Misfit(f"expected a whole number from {bounds.start} to {bounds.stop - 1}")
    return int(value)


def _read_enum(numbers: dict[str, int], value: Any) -> int:
    if _read_text(value) not in numbers:
        raise _Misfit(f"expected one of: {', '.join(numbers)}.{nearest(value, numbers)}")
    return numbers[value]


def _read_time(value: Any) -> Timestamp:
    time = Timestamp()
    try:
        time.FromJsonString(_read_text(value))
    except (ValueError, OverflowError):
        raise _Misfit("expected an RFC 3339 time, such as 2027-01-02T15:04:05Z") from None
    return time


def _from_text(descriptor: Descriptor, text: Mapping[str, str]) -> dict[str, Any]:
    """Text that spells no number or boolean stays text, for the field's reader to refuse. Empty text is unset."""
    data: dict[str, Any] = {name: value or None for name, value in text.items()}
    for name, value in text.items():
        field = descriptor.fields_by_name.get(name)
        if field and field.type != FieldDescriptor.TYPE_STRING and not field.enum_type and not field.message_type:
            with suppress(ValueError):
                data[name] = spelled if isinstance(spelled := loads(value.lower()), int | float) else value
    return data
