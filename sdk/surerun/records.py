"""Results: read-only views that show a message of the API as plain Python values."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from google.protobuf.message import Message

from surerun import jsonform

ENDED = frozenset({"succeeded", "failed", "cancelled"})
WAITING_ON_A_PERSON = frozenset({"approval_wait", "needs_attention"})


class Record:
    """Has the fields of its message in `proto/surerun/v1`.

    An enum is its lower-case name, `Content` is the value itself, a timestamp is an aware `datetime`, an amount in
    `..._usd` is a `Decimal`, a repeated field is a list, and a message or optional field that is unset is `None`.
    """

    __slots__ = ("proto",)

    def __init__(self, proto: Message) -> None:
        self.proto = proto

    def to_json(self) -> dict[str, Any]:
        """The form that the HTTP face and the command line's `--json` give."""
        return jsonform.to_json(self.proto)

    def __getattr__(self, name: str) -> Any:
        field: Any = self.proto.DESCRIPTOR.fields_by_name.get(name)
        if field is None:
            raise AttributeError(f"{self.proto.DESCRIPTOR.name} has no field {name!r}", name=name, obj=self)
        if field.is_repeated:
            return [_plain(field, item) for item in getattr(self.proto, name)]
        if field.has_presence and not self.proto.HasField(name):
            return None
        return _plain(field, getattr(self.proto, name))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.proto.DESCRIPTOR.fields_by_name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self.proto == other.proto

    def __reduce__(self) -> tuple[type["Record"], tuple[Message]]:
        return type(self), (self.proto,)

    def __repr__(self) -> str:
        names = (field.name for field, _ in self.proto.ListFields())
        return f"{self.proto.DESCRIPTOR.name}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class Run(Record):
    __slots__ = ()

    id: str
    status: str
    output: Any
    """Text, or the parsed JSON of an app with an output schema. `None` until the run has succeeded."""
    created_at: datetime

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def waits_on_a_person(self) -> bool:
        return self.status in WAITING_ON_A_PERSON


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type is not None:
        return jsonform.enum_names(field.enum_type).get(value)
    if field.message_type is None:
        return Decimal(value or 0) if field.name.endswith("_usd") else value
    match field.message_type.full_name:
        case "surerun.v1.Content":
            return jsonform.from_content(value)
        case "google.protobuf.Timestamp":
            return value.ToDatetime(UTC)
    return Record(value)
