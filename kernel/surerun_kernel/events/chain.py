"""Seals events into a hash chain per entity, and checks such a chain.

An envelope holds its predecessor's hash and its body's keyed hash, so a body can be erased and the chain still
verifies, while nobody without the key can confirm a guess at what was erased.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from surerun_kernel import identity
from surerun_kernel.events.avro import Envelope, codec
from surerun_kernel.events.head import Head as Head
from surerun_kernel.topics import Topic


class Entity(NamedTuple):
    topic: Topic
    tenant: str
    name: str
    partition: str = ""
    """What the topic is keyed by, when that is not the entity itself: a call's events go under its run."""
    subject: str | None = None
    """Whom the bodies derive from."""


@dataclass(slots=True)
class Event:
    entity: Entity
    envelope: Envelope
    encoded: bytes
    body: bytes | None
    """Empty when the event never had one, and None when it has been erased."""
    documents: tuple[str, ...] = ()

    @property
    def head(self) -> Head:
        return Head(self.envelope["revision"], hashlib.sha256(self.encoded).digest())


class BrokenChain(ValueError):
    pass


class Sealer:
    def __init__(self, hash_key: str, source_epoch: int = 1) -> None:
        self._keyed = hashlib.blake2b(key=hashlib.sha256(hash_key.encode()).digest(), digest_size=32)
        self._source_epoch = source_epoch

    def seal(
        self,
        entity: Entity,
        after: Head,
        operation: str,
        occurred_at: int,
        payload: dict[str, Any],
        body: bytes = b"",
        *,
        cause: str = "",
        documents: tuple[str, ...] = (),
    ) -> Event:
        topic, revision = entity.topic, after.revision + 1
        name = f"{topic.name}/{entity.tenant}/{entity.name}/{revision}/{self._source_epoch}"
        event_id = hashlib.blake2b(name.encode(), digest_size=16).hexdigest()
        writer = codec(topic.name)
        envelope: Envelope = {
            "event_id": event_id,
            "tenant_id": entity.tenant,
            "source_id": topic.owner,
            "source_epoch": self._source_epoch,
            "entity_key": entity.name,
            "revision": revision,
            "operation": operation,
            "schema_version": writer.version,
            "occurred_at": occurred_at,
            "source_cursor": cause,
            "trace_id": identity.trace_id(entity.tenant, entity.partition or entity.name),
            "body_hash": self.hash_body(event_id, body),
            "previous_hash": after.hash,
            "payload": payload,
        }
        return Event(entity, envelope, writer.encode(envelope), body, documents)

    def hash_body(self, event_id: str, body: bytes) -> bytes:
        if not body:
            return b""
        digest = self._keyed.copy()
        digest.update(event_id.encode())
        digest.update(body)
        return digest.digest()

    def verify(self, events: Iterable[Event]) -> Head:
        """Checks one entity's events from its first, and returns their head."""
        head = Head()
        for event in events:
            body_hash = None if event.body is None else self.hash_body(event.envelope["event_id"], event.body)
            if problem := flaw(event.envelope, head, body_hash):
                raise BrokenChain(f"{event.entity.topic.name} {event.entity.name}: {problem}")
            head = event.head
        return head


def flaw(envelope: Envelope, after: Head, body_hash: bytes | None) -> str:
    """Why the event is not the next link of its chain, if it is not. An erased body has no hash."""
    if (envelope["revision"], envelope["previous_hash"]) != (after.revision + 1, after.hash):
        return f"revision {envelope['revision']} does not follow revision {after.revision}"
    if body_hash not in (None, envelope["body_hash"]):
        return f"the body of revision {envelope['revision']} has been altered"
    return ""
