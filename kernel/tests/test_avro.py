import io
import json
import shutil

import fastavro
import pytest
from fastavro.schema import fingerprint, to_parsing_canonical_form
from hypothesis import given, settings
from hypothesis import strategies as st

from surerun_kernel.events.avro import SCHEMA_FOLDER, Codec, UnknownSchema, Unreadable, codec
from surerun_kernel.events.chain import Entity, Head, Sealer
from surerun_kernel.topics import AUDIT, SCHEMAS, TOPICS

EVENT = Sealer("key").seal(Entity(AUDIT, "acme", "app/é"), Head(), "changed", 1_700_000_000_000_000, {"key_id": "k"})


@pytest.fixture
def older(tmp_path):
    for name in ("envelope.v1.avsc", "audit.v1.avsc"):
        shutil.copy(SCHEMA_FOLDER / name, tmp_path)
    return Codec("audit", tmp_path)


@pytest.fixture
def newer(older, tmp_path):
    schema = json.loads((tmp_path / "audit.v1.avsc").read_text())
    schema["fields"].append({"name": "reason", "type": "string", "default": "unstated"})
    (tmp_path / "audit.v10.avsc").write_text(json.dumps(schema))
    shutil.copy(tmp_path / "audit.v1.avsc", tmp_path / "audit.v9.avsc")
    return Codec("audit", tmp_path)


def test_an_envelope_comes_back_as_it_was():
    assert codec("audit").decode(EVENT.encoded) == EVENT.envelope


def test_any_avro_library_reads_an_event_with_the_published_schema():
    published = json.loads(codec("audit").writer.text)
    header = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(published), "CRC-64-AVRO"))
    record = fastavro.schemaless_reader(io.BytesIO(EVENT.encoded[10:]), published)

    assert EVENT.encoded[:10] == header
    assert (record["entity_key"], record["occurred_at"].isoformat()) == ("app/é", "2023-11-14T22:13:20+00:00")


def test_every_topic_has_a_schema_with_a_fingerprint_of_its_own():
    topics = set(TOPICS) - {SCHEMAS.name}

    assert len({codec(topic).writer.fingerprint for topic in topics}) == len(topics)


def test_a_newer_reader_gives_an_old_event_the_new_fields_default(older, newer):
    assert newer.version == 10
    assert newer.decode(older.encode(EVENT.envelope))["payload"] == {"key_id": "k", "reason": "unstated"}


def test_an_event_keeps_its_integer_time_when_it_is_resolved_from_another_version(older, newer):
    assert newer.decode(older.encode(EVENT.envelope))["occurred_at"] == EVENT.envelope["occurred_at"]


def test_an_older_reader_asks_for_a_newer_schema_and_then_skips_what_it_does_not_know(older, newer):
    encoded = newer.encode(EVENT.envelope | {"payload": {"key_id": "k", "reason": "new"}})

    with pytest.raises(UnknownSchema) as unknown:
        older.decode(encoded)
    assert unknown.value.fingerprint == newer.writer.fingerprint

    older.learn(newer.writer.text)
    assert older.decode(encoded) == EVENT.envelope


@pytest.mark.parametrize("encoded", [b"", b'{"event": 1}', b"\xc3\x01", EVENT.encoded[:10], EVENT.encoded[:-1]])
def test_what_is_not_a_whole_event_is_unreadable(encoded):
    with pytest.raises(Unreadable):
        codec("audit").decode(encoded)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(10, len(EVENT.encoded)), st.binary(max_size=12))
def test_damage_gives_an_envelope_or_is_unreadable_and_never_another_error(place, damage):
    try:
        envelope = codec("audit").decode(EVENT.encoded[:place] + damage + EVENT.encoded[place + len(damage) :])
    except Unreadable:
        return
    assert envelope.keys() == EVENT.envelope.keys()
