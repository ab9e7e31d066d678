"""Envelopes as bytes, in Avro's single-object encoding."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypedDict, cast

import fastavro
import orjson
from fastavro.schema import fingerprint, to_parsing_canonical_form

SCHEMA_FOLDER = Path(__file__).parent.parent / "avro"
_MARKER = b"\xc3\x01"
_HEADER_SIZE = 10


class Envelope(TypedDict):
    """See `schemas/avro/envelope.v1.avsc`."""

    event_id: str
    tenant_id: str
    source_id: str
    source_epoch: int
    entity_key: str
    revision: int
    operation: str
    schema_version: int
    occurred_at: int
    source_cursor: str
    trace_id: str
    body_hash: bytes
    previous_hash: bytes
    payload: dict[str, Any]


class Unreadable(ValueError):
    pass


class UnknownSchema(Unreadable):
    def __init__(self, fingerprint: str) -> None:
        super().__init__(f"no writer schema has the fingerprint {fingerprint}")
        self.fingerprint = fingerprint


@dataclass(frozen=True, slots=True)
class Schema:
    text: bytes
    header: bytes
    parsed: Any
    """The canonical form, which has no logical types: times stay integers, and cost nothing to convert."""

    @classmethod
    def parse(cls, text: bytes) -> "Schema":
        canonical = to_parsing_canonical_form(orjson.loads(text))
        header = _MARKER + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))
        return cls(text, header, fastavro.parse_schema(orjson.loads(canonical)))

    @property
    def fingerprint(self) -> str:
        return self.header[2:].hex()


class Codec:
    """Writes a topic's newest schema, and resolves any version that it knows to that one."""

    def __init__(self, topic: str, folder: Path = SCHEMA_FOLDER) -> None:
        files = {int(path.suffixes[-2].removeprefix(".v")): path for path in folder.glob(f"{topic}.v*.avsc")}
        schemas = {version: _compose(folder / "envelope.v1.avsc", path) for version, path in files.items()}
        self.version = max(schemas)
        self.writer = schemas[self.version]
        self._reader = fastavro.parse_schema(orjson.loads(self.writer.text))
        self._known = {schema.header: schema for schema in schemas.values()}

    def learn(self, text: bytes) -> None:
        schema = Schema.parse(text)
        self._known[schema.header] = schema

    def encode(self, envelope: Envelope) -> bytes:
        buffer = io.BytesIO()
        fastavro.schemaless_writer(buffer, self.writer.parsed, envelope)
        return self.writer.header + buffer.getvalue()

    def decode(self, encoded: bytes) -> Envelope:
        schema = self._known.get(encoded[:_HEADER_SIZE])
        if schema is None:
            if encoded.startswith(_MARKER):
                raise UnknownSchema(encoded[2:_HEADER_SIZE].hex())
            raise Unreadable("not in Avro's single-object encoding")
        reader = None if schema is self.writer else self._reader
        try:
            return cast(Envelope, fastavro.schemaless_reader(io.BytesIO(encoded[_HEADER_SIZE:]), schema.parsed, reader))
        except Exception as error:  # fastavro raises whatever the damaged bytes lead it into
            raise Unreadable(f"does not fit its schema: {error!r}") from error


def _compose(envelope: Path, payload: Path) -> Schema:
    schema = orjson.loads(envelope.read_bytes())
    schema["fields"][-1]["type"] = orjson.loads(payload.read_bytes())
    return Schema.parse(orjson.dumps(schema))


@cache
def codec(topic: str) -> Codec:
    return Codec(topic)
