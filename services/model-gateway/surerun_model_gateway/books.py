"""What control reads from the ledger, and corrects in it. Control has checked the caller's rights and the input."""

import asyncio
import re
from decimal import Decimal

from surerun.v1.usage_pb2 import Reconciled, UsageLine
from surerun_internal.v1 import ledger_pb2 as pb
from surerun_kernel.database import Database
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Invalid, TooLarge
from surerun_model_gateway.ledger import CallKey, Ledger

MOST_LINES = 50_000

_COLUMNS = {name: name for name in ("tenant", "day", "app", "model", "price_version")} | {"key": "key_id"}
_COUNTS = ("calls", "estimated_calls", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_CHARGE_ID = re.compile(r"(\w{1,64})/([0-9]{1,9})/([0-9]{1,9})")


class Books:
    def __init__(self, book: Ledger, database: Database) -> None:
        self._ledger = book
        self._database = database

    async def get_accounts(self, request: pb.GetAccountsRequest) -> pb.GetAccountsResponse:
        amounts = (map(format_money, each) for each in await self._ledger.balances(request.tenant, request.names))
        return pb.GetAccountsResponse(
            accounts=[pb.Account(spent_usd=s, pending_usd=p, reserved_usd=r) for s, p, r in amounts]
        )

    async def sum_usage(self, request: pb.SumUsageRequest) -> pb.SumUsageResponse:
        if unknown := [name for name in request.by if name not in _COLUMNS]:
            raise Invalid(f"Usage cannot be grouped by {unknown[0][:40]!r}. Choose from {', '.join(_COLUMNS)}.")
        groups = {name: _COLUMNS[name] for name in request.by}
        selected = [f"{column} AS {name}" for name, column in groups.items()]
        selected += [f"sum({count})::bigint AS {count}" for count in _COUNTS]
        grouping = f"GROUP BY {(columns := ', '.join(groups.values()))} ORDER BY {columns}" if groups else ""
        rows = await self._database.fetch(
            f"SELECT {', '.join(selected)}, sum(spent) AS spent_usd, sum(pending) AS pending_usd FROM totals"
            f" WHERE {'tenant = %(tenant)s' if request.tenant else 'true'} AND day BETWEEN %(since)s AND %(until)s"
            f" {grouping} LIMIT {MOST_LINES + 1}",
            {"tenant": request.tenant, "since": request.since, "until": request.until or "9999"},
        )
        if len(rows) > MOST_LINES:
            raise TooLarge(f"The report has more than {MOST_LINES:,} lines. Ask for fewer days, or group by less.")
        lines = (
            row._asdict() | {"spent_usd": format_money(row.spent_usd), "pending_usd": format_money(row.pending_usd)}
            for row in rows
            if row.calls is not None
        )
        return pb.SumUsageResponse(lines=[UsageLine(**line) for line in lines])

    async def find_pending(self, request: pb.FindPendingRequest) -> pb.FindPendingResponse:
        after = _call(request.tenant, request.after) if request.after else None
        response = pb.FindPendingResponse()
        for held, cause, reserved_at in await self._ledger.pending(request.tenant, after, request.limit):
            charge = response.charges.add(
                id=held.call.id,
                run=held.call.run if held.app else "",
                app=held.app,
                key=held.key_id,
                model=held.model,
                price_version=held.price_version,
                pending_usd=format_money(held.amount),
                cause=cause,
            )
            charge.created_at.FromMicroseconds(reserved_at)
        return response

    async def close_pending(self, request: pb.ClosePendingRequest) -> pb.ClosePendingResponse:
        calls = list(dict.fromkeys(_call(request.tenant, id) for id in request.ids))
        cost = Decimal(request.cost_usd) if request.cost_usd else None
        booked = await asyncio.gather(*(self._ledger.reconcile(call, cost, request.key_id) for call in calls))
        return pb.ClosePendingResponse(
            reconciled=[
                Reconciled(id=call.id, cost_usd=format_money(amount))
                for call, amount in zip(calls, booked, strict=True)
                if amount is not None
            ]
        )


def _call(tenant: str, charge_id: str) -> CallKey:
    if not (parts := _CHARGE_ID.fullmatch(charge_id)):
        raise Invalid(f"{charge_id[:100]!r} is not a charge's id. `surerun usage pending` lists them.")
    return CallKey(tenant, parts[1], int(parts[2]), int(parts[3]))
