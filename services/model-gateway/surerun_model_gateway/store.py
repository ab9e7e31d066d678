"""The model gateway's SQL edge: the ledger, and mending it after a replica is lost."""

import asyncio
import itertools
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from psycopg.types.json import Jsonb

from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.avro import Envelope
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.gateway.refusals import superseded
from surerun_kernel.patience import persist
from surerun_kernel.topics import USAGE
from surerun_model_gateway.ledger import (
    PENDING_DAYS,
    Balance,
    Busy,
    CallKey,
    Charge,
    Earlier,
    OverBudget,
    Pending,
    Reservation,
    Unknown,
)
from surerun_model_gateway.providers.abstract import Tokens

_KEY = "(tenant, run, step, attempt)"
_COLUMNS = "tenant, run, step, attempt, state, day, app, key_id, model, price_version, amount, counts_for_run"
_REPLICA_LOST = Unknown("gateway_lost")
_MOST_AT_ONCE = 5000


class SqlLedger:
    """See `ledger.Ledger`."""

    def __init__(self, database: Database, log: EventLog, holder: str) -> None:
        self.replicas = 1
        """How many were alive at the last sweep."""
        self._database = database
        self._log = log
        self._holder = holder
        self._claims = itertools.count()
        self._swept: set[Any] = set()

    async def reserve(self, reservation: Reservation, epoch: int, limits: dict[str, Decimal]) -> Earlier | None:
        change = {"state": "reserved", "limits": limits, "holder": self._holder, "claim": "", "epoch": epoch}
        write = Write(_locate(reservation, change), change)
        if reservation.app:
            change["entity"], change["claim"] = reservation.call.id, f"{self._holder}/{next(self._claims)}"
            verdict = await persist(lambda: self._log.commit(write))
        else:
            verdict = await self._log.commit(write)
        if verdict in (OK, "repeat"):
            return None
        if verdict == "earlier":
            return await self._earlier(reservation.call)
        if verdict == "fenced":
            raise superseded(reservation.call.run, epoch)
        if verdict == "busy":
            raise Busy
        _, account, left = verdict.split()
        raise OverBudget(account, Decimal(left))

    async def _earlier(self, call: CallKey) -> Earlier:
        row = await self._row(call)
        if row is None:
            return Earlier()
        if row.state != "reserved":
            return Earlier(row.response, _reservation(row) if row.state == "pending" else None)
        if not row.alive:
            await self.settle(_reservation(row), _REPLICA_LOST)
        raise Unavailable("The call is in flight.")

    async def _row(self, call: CallKey) -> Any:
        query = f"SELECT *, is_alive(holder) AS alive FROM calls WHERE {_KEY} = (%s, %s, %s, %s)"
        return await self._database.first(query, call)

    async def settle(self, reservation: Reservation, charge: Charge | Unknown, response: bytes | None = None) -> None:
        if not await self._move(reservation, Head(), charge, response) and isinstance(charge, Charge):
            # Its holder may have been thought lost, and the charge made pending. The real one replaces that.
            await self._close_pending(reservation, charge, response)

    async def reconcile(self, call: CallKey, cost: Decimal | None, by: str) -> Decimal | None:
        row = await self._row(call)
        if row is None or row.state != "pending":
            return None
        charge = Charge(row.amount, estimated=True) if cost is None else Charge(cost)
        return charge.cost if await self._close_pending(_reservation(row), charge, None, by) else None

    async def _close_pending(
        self, reservation: Reservation, charge: Charge, response: bytes | None, by: str = ""
    ) -> bool:
        events = await persist(lambda: self._log.read(_entity(reservation), limit=1))
        return bool(events) and await self._move(reservation, events[0].head, charge, response, by)

    async def _move(
        self, reservation: Reservation, head: Head, charge: Charge | Unknown, response: bytes | None, by: str = ""
    ) -> bool:
        """A charge's first event takes it out of `reserved`, and a second one out of `pending`."""
        change: dict[str, Any] = {"was": "pending" if head.revision else "reserved"}
        if isinstance(charge, Charge):
            state, cause, (cost, tokens, estimated) = "reconciled" if by else "settled", by, charge
            change["cost"], change["estimated"] = cost, estimated
            change["input"], change["output"], change["cached"] = tokens.input, tokens.output, tokens.cached
            change["cache_write"] = tokens.cache_write + tokens.cache_write_1h
        else:
            state, cause, (cost, tokens, estimated) = "pending", charge.cause, Charge(reservation.amount)
            change["cause"] = cause
        change["state"] = state
        payload = {
            "run": reservation.call.run,
            "app": reservation.app,
            "key_id": reservation.key_id,
            "model": reservation.model,
            "price_version": reservation.price_version,
            "day": reservation.day,
            "input_tokens": tokens.input,
            "output_tokens": tokens.output,
            "cached_tokens": tokens.cached,
            "cache_write_tokens": tokens.cache_write,
            "cache_write_1h_tokens": tokens.cache_write_1h,
            "cost_usd": format_money(cost),
            "estimated": estimated,
            "cause": cause,
        }
        event = self._log.sealer.seal(_entity(reservation), head, f"usage.{state}", clock.now(), payload)
        write = Write(_locate(reservation, change), change, (event,), response)
        return await persist(lambda: self._log.commit(write, ride=True)) == OK

    async def pending(self, tenant: str, after: CallKey | None, limit: int) -> list[Pending]:
        rows = await self._database.fetch(
            f"SELECT {_COLUMNS}, cause, (extract(epoch FROM created_at) * 1e6)::bigint AS reserved_at FROM calls"
            f" WHERE tenant = %s AND {_KEY} > (%s, %s, %s, %s) AND state = 'pending' ORDER BY 1, 2, 3, 4 LIMIT %s",
            (tenant, *(after or CallKey(tenant, "", 0, 0)), limit),
        )
        return [Pending(_reservation(row), row.cause, row.reserved_at) for row in rows]

    async def balances(self, tenant: str, accounts: Sequence[str]) -> list[Balance]:
        rows = await self._database.fetch(
            "SELECT name, spent, pending, reserved FROM accounts WHERE tenant = %s AND name = ANY (%s)",
            (tenant, list(accounts)),
        )
        found = {name: Balance(*amounts) for name, *amounts in rows}
        return [found.get(name, Balance()) for name in accounts]

    async def on_run_events(self, envelopes: list[Envelope]) -> None:
        """What a run has recorded need not be kept here, and settles a call whose own settlement was lost."""
        recorded = {
            CallKey(e["tenant_id"], e["entity_key"], e["payload"]["step"], e["payload"]["attempt"]): e
            for e in envelopes
            if e["operation"] in ("model.completed", "model.failed")
        }
        if not (unsettled := await self._forget(list(recorded))):
            return
        charges = ((reservation, _charge(recorded[reservation.call])) for reservation in unsettled)
        await asyncio.gather(*(self.settle(reservation, charge) for reservation, charge in charges if charge))
        await self._forget([reservation.call for reservation in unsettled])

    async def _forget(self, calls: list[CallKey]) -> list[Reservation]:
        """Deletes the settled ones among the calls, and returns the others."""
        if not calls:
            return []
        rows = await self._database.fetch(
            f"""
            WITH found AS MATERIALIZED (
                SELECT c.* FROM jsonb_array_elements(%b) k, LATERAL (
                    SELECT ctid AS place, {_COLUMNS}
                    FROM calls WHERE {_KEY} = (k->>0, k->>1, (k->2)::integer, (k->3)::integer)
                    LIMIT 1
                ) c
            ), forgotten AS (
                DELETE FROM calls WHERE ctid = ANY (ARRAY(SELECT place FROM found WHERE state = 'settled'))
            )
            SELECT * FROM found WHERE state <> 'settled'
            """,
            (Jsonb([list(call) for call in sorted(calls)]),),
        )
        return [_reservation(row) for row in rows]

    async def sweep(self) -> None:
        """A lost replica's reservations become pending charges. They never free budget by themselves."""
        leases = await self._database.fetch("SELECT holder, expires_at, expires_at < now() AS lost FROM leases")
        lost = {lease for lease in leases if lease.lost}
        self.replicas = max(len(leases) - len(lost), 1)
        if lost - self._swept:
            await self._give_up("NOT is_alive(holder)")
        self._swept = lost

    async def _give_up(self, condition: str) -> None:
        query = f"SELECT {_COLUMNS} FROM calls WHERE state = 'reserved' AND ({condition}) LIMIT {_MOST_AT_ONCE}"
        while rows := await self._database.fetch(query):
            await asyncio.gather(*(self.settle(_reservation(row), _REPLICA_LOST) for row in rows))

    async def tidy(self) -> None:
        """Deals with what has been waiting for too long. No budget is freed by it."""
        await self._give_up("NOT is_alive(holder) OR created_at < now() - interval '1 day'")
        # Their runs were stopped meanwhile, and so never recorded them.
        old = "created_at < now() - interval '7 days'"
        await self._database.fetch(f"DELETE FROM calls WHERE state = 'settled' AND {old}")
        await self._database.fetch(f"UPDATE calls SET response = NULL WHERE response IS NOT NULL AND {old}")
        rows = await self._database.fetch(
            f"SELECT {_COLUMNS} FROM calls WHERE state = 'pending' AND created_at < now() - make_interval(days => %s)"
            f" LIMIT {_MOST_AT_ONCE}",
            (PENDING_DAYS,),
        )
        charges = ((_reservation(row), Charge(row.amount, estimated=True)) for row in rows)
        await asyncio.gather(*(self._close_pending(*charge, None, "expired") for charge in charges))


def _entity(reservation: Reservation) -> Entity:
    call = reservation.call
    return Entity(USAGE, call.tenant, call.id, call.run if reservation.app else reservation.key_id)


def _locate(reservation: Reservation, change: dict[str, Any]) -> str:
    """Adds to a change which call it is about, and gives the lock that orders it."""
    tenant, app, key_id, model = reservation.call.tenant, reservation.app, reservation.key_id, reservation.model
    change["tenant"], change["run"], change["step"], change["attempt"] = reservation.call
    change["day"], change["app"], change["key_id"], change["model"] = reservation.day, app, key_id, model
    change["accounts"], change["run_account"] = " ".join(reservation.accounts), reservation.run_account
    change["price_version"], change["amount"] = reservation.price_version, reservation.amount
    return f"{tenant} {app} {key_id} {model}"


def _reservation(row: Any) -> Reservation:
    call = CallKey(row.tenant, row.run, row.step, row.attempt)
    return Reservation(call, row.day, row.app, row.key_id, row.model, row.price_version, row.amount, row.counts_for_run)


def _charge(envelope: Envelope) -> Charge | None:
    """What the run was told that the attempt cost, if a provider was asked and the cost is known."""
    payload = envelope["payload"]
    if envelope["operation"] == "model.failed" and not (
        payload["code"].startswith("provider_") and payload["pending_usd"] == "0"
    ):
        return None
    return Charge(Decimal(payload["cost_usd"]), Tokens(payload["input_tokens"], payload["output_tokens"]))
