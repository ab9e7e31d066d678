from dataclasses import replace

import pytest

from surerun_kernel.events.avro import codec
from surerun_kernel.events.chain import BrokenChain, Entity, Head, Sealer
from surerun_kernel.topics import AUDIT

ENTITY = Entity(AUDIT, "acme", "app/support")
SEALER = Sealer("hash key")


def chain(*bodies, sealer=SEALER, entity=ENTITY):
    events = []
    for body in bodies:
        events.append(sealer.seal(entity, events[-1].head if events else Head(), "changed", 1, {"key_id": "k"}, body))
    return events


def rewritten(event, **fields):
    envelope = event.envelope | fields
    return replace(event, envelope=envelope, encoded=codec(AUDIT.name).encode(envelope))


def test_a_chain_verifies_and_gives_its_head():
    events = chain(b"one", b"", b"three")

    assert SEALER.verify(events) == events[-1].head
    assert [event.envelope["revision"] for event in events] == [1, 2, 3]


@pytest.mark.parametrize(("place", "body"), [(0, b"One"), (0, b""), (1, b"planted"), (2, b"one")])
def test_an_altered_body_is_detected(place, body):
    events = chain(b"one", b"", b"three")
    events[place].body = body

    with pytest.raises(BrokenChain, match=f"revision {place + 1} has been altered"):
        SEALER.verify(events)


@pytest.mark.parametrize("change", [{"operation": "deleted"}, {"occurred_at": 2}, {"payload": {"key_id": "other"}}])
def test_an_altered_envelope_breaks_the_link_from_its_successor(change):
    first, second, third = chain(b"one", b"two", b"three")

    with pytest.raises(BrokenChain, match="revision 3 does not follow revision 2"):
        SEALER.verify([first, rewritten(second, **change), third])


def test_an_altered_or_missing_last_event_shows_in_the_head():
    first, last = chain(b"one", b"two")

    assert SEALER.verify([first, rewritten(last, operation="deleted")]) != last.head
    assert SEALER.verify([first]) != last.head


@pytest.mark.parametrize("order", [(1, 2), (0, 2), (0, 2, 1), (0, 1, 1, 2)])
def test_a_missing_moved_or_repeated_event_is_detected(order):
    events = chain(b"one", b"two", b"three")

    with pytest.raises(BrokenChain, match="does not follow"):
        SEALER.verify([events[place] for place in order])


def test_an_event_from_another_chain_does_not_fit():
    own, foreign = chain(b"one", b"two"), chain(b"one", b"two", entity=ENTITY._replace(tenant="other"))

    with pytest.raises(BrokenChain, match="does not follow"):
        SEALER.verify([own[0], foreign[1]])


def test_a_chain_verifies_without_its_bodies():
    events = chain(b"one", b"two")

    assert SEALER.verify([replace(event, body=None) for event in events]) == events[-1].head


def test_an_envelope_gives_nothing_away_about_its_body():
    first, second = chain(b"diagnosis", b"diagnosis")
    (guess,) = chain(b"diagnosis", sealer=Sealer("another key"))

    assert b"diagnosis" not in first.encoded
    assert len({event.envelope["body_hash"] for event in (first, second, guess)}) == 3


def test_an_event_keeps_its_id_when_sealed_again_but_not_after_a_restore():
    (event,), (again,), (restored,) = chain(b"one"), chain(b"one"), chain(b"one", sealer=Sealer("hash key", 2))

    assert event.encoded == again.encoded
    assert event.envelope["event_id"] != restored.envelope["event_id"]
