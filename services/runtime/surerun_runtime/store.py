"""The runtime's SQL edge: runs, their logs and their mailboxes."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from psycopg.types.json import Jsonb

from surerun_internal.v1.runtime_pb2 import Admission, Turn
from surerun_kernel.batching import Batcher
from surerun_kernel.clock import SECOND
from surerun_kernel.database import Database
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Fenced
from surerun_kernel.events.chain import Entity, Event, Head
from surerun_kernel.events.log import EventLog, Write
from surerun_kernel.statuses import ENDED
from surerun_kernel.topics import RUN_EVENTS
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.replay import Log, replay
from surerun_runtime.state import Reason, RunKey, RunState, Step

_MOST_EARLIER_TURNS = 1000
_TURNS_AT_ONCE = 20
_MOST_TOKENS_SHOWN = 2**32 - 1
"""All that the public `Usage` holds. A larger total would fail every list that the run is in."""
_ERASED = Reason(
    "erased",
    "The content of this run, or of a run that it was forked from, has been erased, so it cannot go on."
    " None of its writes is undone. Start a new run.",
)


class Erased(Exception):
    """A body of the run's log is gone, so the log cannot be replayed."""


class Snapshot(NamedTuple):
    last: Event
    admitted_at: int
    in_motion: bool
    """It is owned, or has mail that will wake it, whatever its last event says."""
    owner_address: str | None
    """Of the other live replica that owns the run."""


class SqlJournal:
    """See `ports.Journal`. The first commit of an empty journal records the run."""

    def __init__(self, store: "Store", key: RunKey, epoch: int, head: Head, mail_read: int = 0) -> None:
        self.epoch = epoch
        self.last: Event | None = None
        """The last event that this journal has committed."""
        self._store = store
        self._key = key
        self._entity: Entity | None = None
        self._place: dict[str, Any] = {}
        self._committed = self._head = head
        self._mail_read = mail_read
        self._staged: list[Event] = []

    @property
    def revision(self) -> int:
        """Of the last event that is durable."""
        return self._committed.revision

    def stage(self, fact: Fact, state: RunState, now: int) -> None:
        if self._entity is None:
            self._entity = Entity(RUN_EVENTS, *self._key, subject=state.admission.identity.subject)
            if state.admission.HasField("turn") and not state.admission.HasField("fork"):
                self._place = {"thread": state.admission.turn.thread_key, "turn": state.admission.turn.number}
        payload = _payload(fact, state, self.epoch)
        event = self._store.log.sealer.seal(self._entity, self._head, fact.operation, now, payload, fact.body)
        self._head = event.head
        self._staged.append(event)

    async def commit(self) -> None:
        if not self._staged:
            return
        tenant, run = self._key
        payload = self._staged[-1].envelope["payload"]
        change = {
            "tenant": tenant,
            "run": run,
            "owner": self._store.worker,
            "epoch": self.epoch,
            "after": self._committed.revision,
            "revision": self._head.revision,
            "status": "ended" if payload["status"] in ENDED else payload["status"],
            "wake_at": payload["retry_at"] / SECOND or None,
            "mail_read": self._mail_read,
            **self._place,
        }
        if not self._committed.revision:
            change["admitted_at"] = self._staged[0].envelope["payload"]["started_at"]
        if await self._store.log.commit(Write(f"{tenant}/{run}", change, self._staged, self._head.hash)) == "fenced":
            raise Fenced(f"Run {run} has another owner.")
        self._committed, self.last, self._staged = self._head, self._staged[-1], []

    async def take_mail(self) -> list[Mail]:
        rows = await self._store.database.fetch(
            "SELECT kind, step FROM mailbox WHERE (tenant, run) = (%s, %s) AND number > %s ORDER BY number",
            (*self._key, self._mail_read),
        )
        self._mail_read += len(rows)
        return [Mail(*row) for row in rows]

    async def earlier_turns(self, turn: Turn) -> AsyncIterator[RunState]:
        rows = await self._store.database.fetch(
            "SELECT tenant, run FROM runs WHERE (tenant, thread) = (%s, %s) AND turn < %s ORDER BY turn DESC LIMIT %s",
            (self._key.tenant, turn.thread_key, turn.number, _MOST_EARLIER_TURNS),
        )
        for start in range(0, len(rows), _TURNS_AT_ONCE):
            page = rows[start : start + _TURNS_AT_ONCE]
            for state in await asyncio.gather(*(self._unless_erased(RunKey(*row)) for row in page)):
                if state:
                    yield state

    async def _unless_erased(self, key: RunKey) -> RunState | None:
        try:
            return await self._store.replay(key)
        except Erased:
            return None


class Store:
    def __init__(self, database: Database, log: EventLog, worker: str) -> None:
        self.database = database
        self.log = log
        self.worker = worker
        self._snapshots = Batcher(self._snapshot)

    async def post(self, key: RunKey, mail_id: str, mail: Mail) -> None:
        change = {"tenant": key.tenant, "run": key.run, "mail_id": mail_id, "mail_kind": mail.kind, "step": mail.step}
        await self.log.commit(Write("/".join(key), change))

    async def tenants_due(self) -> list[str]:
        return [row[0] for row in await self.database.fetch("SELECT tenants_due(%s)", (self.worker,))]

    async def claim(self, wanted: int, quotas: dict[str, int]) -> list[Any]:
        return await self.database.fetch("SELECT * FROM claim_runs(%s, %s, %s)", (self.worker, wanted, Jsonb(quotas)))

    async def with_mail(self) -> list[RunKey]:
        rows = await self.database.fetch(
            "SELECT tenant, run FROM runs WHERE owner = %s AND mail > mail_read", (self.worker,)
        )
        return [RunKey(*row) for row in rows]

    async def release_all_but(self, kept: Iterable[RunKey], delay: float = 0) -> None:
        await self.database.fetch(
            "UPDATE runs SET owner = NULL, wake_at = now() + make_interval(secs => %s) WHERE (tenant, run) IN ("
            " SELECT tenant, run FROM runs WHERE owner = %s AND tenant || '/' || run <> ALL (%s)"
            " ORDER BY tenant, run FOR UPDATE)",
            (delay, self.worker, ["/".join(key) for key in kept]),
        )

    async def events(self, key: RunKey, after: int = 0, limit: int | None = None) -> list[Event]:
        return await self.log.read(Entity(RUN_EVENTS, *key), after=after, limit=limit)

    async def replay(self, key: RunKey) -> RunState:
        return await replay(key, self._read)

    async def resume(self, key: RunKey) -> RunState:
        """The state for a new owner. Of an erased run only the envelopes are left, and they are enough to end it."""
        with suppress(Erased):
            return await self.replay(key)
        row = await self.database.first("SELECT * FROM runs WHERE (tenant, run) = (%s, %s)", key)
        (last,) = await self.events(key, row.revision - 1, 1)
        payload = last.envelope["payload"]
        return RunState(
            *key,
            payload["app"],
            payload["release"],
            Admission(turn=Turn(thread_key=row.thread, number=row.turn) if row.thread else None),
            row.admitted_at,
            payload["status"],
            claims=payload["epoch"],
            joined=True,
            turn=Step(payload["next_step"]),
            stopping=_ERASED,
            input_tokens=payload["total_input_tokens"],
            output_tokens=payload["total_output_tokens"],
            cost=Decimal(payload["total_cost_usd"]),
            pending=Decimal(payload["total_pending_usd"]),
        )

    async def _read(self, key: RunKey) -> Log:
        events = await self.events(key)
        if any(event.body is None for event in events):
            raise Erased(f"Run {key.run} has been erased.")
        first = events[0].envelope["payload"]
        return Log(first["app"], first["release"], [_fact(event) for event in events])

    async def snapshot(self, key: RunKey) -> Snapshot | None:
        row = await self._snapshots.submit(key)
        if row.envelope is None:
            return None
        return Snapshot(await self.log.load(Entity(RUN_EVENTS, *key), row), row.admitted_at, row.in_motion, row.address)

    async def _snapshot(self, keys: list[RunKey]) -> list[Any]:
        return await self.database.fetch(
            """
            SELECT found.* FROM jsonb_array_elements(%b) WITH ORDINALITY AS asked (key, place) LEFT JOIN LATERAL (
                SELECT r.admitted_at, r.owner IS NOT NULL OR r.mail > r.mail_read AS in_motion,
                    e.envelope, e.body, e.blob, e.subject, e.documents,
                    (SELECT address FROM leases WHERE holder = r.owner AND holder <> %s AND expires_at > now())
                FROM runs r, LATERAL (
                    SELECT * FROM events WHERE (tenant, entity, topic, revision) = (r.tenant, r.run, %s, r.revision)
                    LIMIT 1
                ) e
                WHERE (r.tenant, r.run) = (asked.key->>0, asked.key->>1) LIMIT 1
            ) found ON true ORDER BY place
            """,
            (Jsonb([list(key) for key in keys]), self.worker, RUN_EVENTS.name),
        )


_COPIED = (
    "step",
    "attempt",
    "name",
    "code",
    "commit_status",
    "started_at",
    "retry_at",
    "input_tokens",
    "output_tokens",
)


def _payload(fact: Fact, state: RunState, epoch: int) -> dict[str, Any]:
    return {
        "app": state.app,
        "release": state.release,
        "status": state.status,
        "epoch": epoch,
        "next_step": state.next_step,
        "total_input_tokens": min(state.input_tokens, _MOST_TOKENS_SHOWN),
        "total_output_tokens": min(state.output_tokens, _MOST_TOKENS_SHOWN),
        "total_cost_usd": format_money(state.cost),
        "cost_usd": format_money(fact.cost),
        "total_pending_usd": format_money(state.pending) if state.pending else "0",
        "pending_usd": format_money(fact.pending) if fact.pending else "0",
        **{name: getattr(fact, name) for name in _COPIED},
    }


def _fact(event: Event) -> Fact:
    payload = event.envelope["payload"]
    copied = {name: payload[name] for name in _COPIED}
    cost, pending = Decimal(payload["cost_usd"]), Decimal(payload["pending_usd"])
    return Fact(event.envelope["operation"], event.body or b"", cost=cost, pending=pending, **copied)
