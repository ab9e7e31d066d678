"""The model gateway's SQL edge: the ledger, and mending it after a replica is lost."""

import asyncio
import itertools
from decimal import Decimal
from typing import Any

from psycopg.types.json import Jsonb

from surerun_internal.v1.gateways_pb2 import Account, GetAccountsRequest, GetAccountsResponse
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.avro import Envelope
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.gateway.fences import superseded
from surerun_kernel.patience import persist
from surerun_kernel.topics import USAGE
from surerun_model_gateway.ledger import CallKey, Charge, Earlier, OverBudget, Reservation
from surerun_model_gateway.providers.abstract import Tokens

_THE_CALL = "(tenant, run, step, attempt) = (%s, %s, %s, %s)"


class SqlLedger:
    """See `ledger.Ledger`."""

    def __init__(self, database: Database, log: EventLog, holder: str) -> None:
        self._database = database
        self._log = log
        self._holder = holder
        self._claims = itertools.count()
        self._swept: set[Any] = set()

    async def reserve(self, reservation: Reservation, epoch: int, limits: dict[str, Decimal]) -> Earlier | None:
        write = _write(
            reservation,
            state="reserved",
            entity=_entity(reservation.call).name,
            epoch=epoch,
            limits=limits,
            holder=self._holder,
            claim=f"{self._holder}/{next(self._claims)}",
            day=reservation.day,
            app=reservation.app,
            key_id=reservation.key_id,
            model=reservation.model,
        )
        verdict = await persist(lambda: self._log.commit(write))
        if verdict in (OK, "repeat"):
            return None
        if verdict == "earlier":
            return await self._earlier(reservation.call)
        if verdict == "fenced":
            raise superseded(reservation.call.run, epoch)
        if verdict == "busy":
            raise Unavailable("Calls in flight hold what is left of the budget.")
        raise OverBudget(verdict.removeprefix("over:"))

    async def _earlier(self, call: CallKey) -> Earlier:
        row = await self._database.first(f"SELECT *, is_alive(holder) AS alive FROM calls WHERE {_THE_CALL}", call)
        if row is None or row.state != "reserved":
            return Earlier(row and row.response)
        if not row.alive:
            await self.settle(_reservation(row), None, None)
        raise Unavailable("The call is in flight.")

    async def settle(self, reservation: Reservation, charge: Charge | None, response: bytes | None) -> None:
        if await self._move(reservation, "reserved", Head(), charge, response) or charge is None:
            return
        # Its holder was thought lost, and the charge was made pending. The real one replaces that.
        first = await persist(lambda: self._log.read(_entity(reservation.call), limit=1))
        await self._move(reservation, "pending", first[0].head, charge, response)

    async def _move(
        self, reservation: Reservation, was: str, head: Head, charge: Charge | None, response: bytes | None
    ) -> bool:
        state = "settled" if charge else "pending"
        cost, tokens, estimated = charge or Charge(reservation.amount)
        payload = {
            "run": reservation.call.run,
            "app": reservation.app,
            "key_id": reservation.key_id,
            "model": reservation.model,
            "input_tokens": tokens.input,
            "output_tokens": tokens.output,
            "cost_usd": format_money(cost),
            "estimated": estimated,
        }
        event = self._log.sealer.seal(_entity(reservation.call), head, f"usage.{state}", clock.now(), payload)
        write = _write(reservation, was=was, state=state, cost=charge and cost)._replace(events=(event,), data=response)
        return await persist(lambda: self._log.commit(write, ride=True)) == OK

    async def on_run_events(self, envelopes: list[Envelope]) -> None:
        """What a run has recorded need not be kept here, and settles a call whose own settlement was lost."""
        recorded = {
            CallKey(e["tenant_id"], e["entity_key"], e["payload"]["step"], e["payload"]["attempt"]): e
            for e in envelopes
            if e["operation"] in ("model.completed", "model.failed")
        }
        if not (unsettled := await self._forget(list(recorded))):
            return
        await asyncio.gather(
            *(
                self.settle(reservation, _charge(recorded[reservation.call]), None)
                for reservation in unsettled
                if recorded[reservation.call]["operation"] == "model.completed"
            )
        )
        await self._forget([reservation.call for reservation in unsettled])

    async def _forget(self, calls: list[CallKey]) -> list[Reservation]:
        """Deletes the settled ones among the calls, and returns the others."""
        if not calls:
            return []
        rows = await self._database.fetch(
            """
            WITH found AS MATERIALIZED (
                SELECT c.* FROM jsonb_array_elements(%b) k, LATERAL (
                    SELECT ctid AS place, tenant, run, step, attempt, state, day, app, key_id, model, amount,
                        counts_for_run
                    FROM calls WHERE (tenant, run, step, attempt) = (k->>0, k->>1, (k->2)::integer, (k->3)::integer)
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
        lost = set(await self._database.fetch("SELECT holder, expires_at FROM leases WHERE expires_at < now()"))
        if holders := [lease.holder for lease in lost - self._swept]:
            rows = await self._database.fetch(
                "SELECT * FROM calls WHERE state = 'reserved' AND holder = ANY (%s) AND NOT is_alive(holder)",
                (holders,),
            )
            await asyncio.gather(*(self.settle(_reservation(row), None, None) for row in rows))
        self._swept = lost

    async def expire_responses(self) -> None:
        """For calls that their run never recorded, because it was stopped meanwhile."""
        await self._database.fetch(
            "UPDATE calls SET response = NULL WHERE response IS NOT NULL AND created_at < now() - interval '7 days'"
        )

    async def get_accounts(self, request: GetAccountsRequest) -> GetAccountsResponse:
        rows = await self._database.fetch(
            "SELECT name, spent, pending, reserved FROM accounts WHERE tenant = %s AND name = ANY (%s)",
            (request.tenant, list(request.names)),
        )
        found = {name: [format_money(amount) for amount in amounts] for name, *amounts in rows}
        amounts = (found.get(name, ["0"] * 3) for name in request.names)
        return GetAccountsResponse(
            accounts=[Account(spent_usd=s, pending_usd=p, reserved_usd=r) for s, p, r in amounts]
        )


def _entity(call: CallKey) -> Entity:
    return Entity(USAGE, call.tenant, f"{call.run}/{call.step}/{call.attempt}", call.run)


def _write(reservation: Reservation, **change: Any) -> Write:
    change["tenant"], change["run"], change["step"], change["attempt"] = reservation.call
    change["accounts"], change["run_account"] = reservation.accounts, reservation.run_account
    change["amount"] = reservation.amount
    return Write(f"{reservation.call.tenant} {reservation.app} {reservation.key_id}", change)


def _reservation(row: Any) -> Reservation:
    call = CallKey(row.tenant, row.run, row.step, row.attempt)
    return Reservation(call, row.day, row.app, row.key_id, row.model, row.amount, row.counts_for_run)


def _charge(envelope: Envelope) -> Charge:
    payload = envelope["payload"]
    return Charge(Decimal(payload["cost_usd"]), Tokens(payload["input_tokens"], payload["output_tokens"]))
