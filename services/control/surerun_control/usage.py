"""What a tenant has spent. It is read from the ledger itself, so it is the figure that budgets are held to."""

from contextlib import suppress
from datetime import date

import orjson
from pydantic import TypeAdapter, ValidationError

from surerun.v1 import usage_pb2 as pb
from surerun_control.changes import Changes
from surerun_internal.v1 import ledger_pb2 as ledger
from surerun_kernel import clock
from surerun_kernel.accounts import PERIODS, account_name, day_of
from surerun_kernel.database import Database
from surerun_kernel.definitions.manifest import Binding
from surerun_kernel.definitions.models import Budget
from surerun_kernel.definitions.values import Money, format_money
from surerun_kernel.errors import Denied, Invalid, NotFound
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.link import Link

_PAGE = 1000
_OPERATORS = "operator/"
"""An operator's budget is a binding with no definition, under a name that no definition can have."""
_BUDGETS = "SELECT name, binding FROM bindings WHERE tenant = %s AND kind = 'Budget' ORDER BY name"


class UsageApi:
    def __init__(self, database: Database, changes: Changes, model_gateway: Link) -> None:
        self._database = database
        self._changes = changes
        self._model_gateway = model_gateway

    async def get_usage(self, request: pb.GetUsageRequest, caller: Caller) -> pb.GetUsageResponse:
        tenant, day = await self._whose(request.tenant, caller, "usage"), day_of(clock.now())
        rows = await self._database.fetch(_BUDGETS, (tenant,))
        budgets = [Binding[Budget].model_validate_json(row.binding).definition for row in rows]
        names = [account_name("total", day), *(account_name(b.period, day, b.app, b.key) for b in budgets)]
        asked = ledger.GetAccountsRequest(tenant=tenant, names=names)
        total, *accounts = (await self._model_gateway.ask(asked, ledger.GetAccountsResponse)).accounts
        response = pb.GetUsageResponse(
            spent_usd=total.spent_usd, pending_usd=total.pending_usd, reserved_usd=total.reserved_usd
        )
        for row, budget, account in zip(rows, budgets, accounts, strict=True):
            response.budgets.add(
                name=budget.name,
                period=budget.period,
                limit_usd=format_money(budget.limit_usd),
                spent_usd=account.spent_usd,
                pending_usd=account.pending_usd,
                reserved_usd=account.reserved_usd,
                set_by_operator=row.name.startswith(_OPERATORS),
            )
        return response

    async def get_usage_report(self, request: pb.GetUsageReportRequest, caller: Caller) -> pb.GetUsageReportResponse:
        everyone = caller.has("operator") and not request.tenant
        asked = ledger.SumUsageRequest(
            tenant="" if everyone else await self._whose(request.tenant, caller, "usage"),
            by=request.by.replace(",", " ").split(),
            since=_day("since", request.since),
            until=_day("until", request.until),
        )
        if asked.until and asked.since > asked.until:
            raise Invalid("`since` is after `until`. Swap them.")
        return pb.GetUsageReportResponse(
            lines=(await self._model_gateway.ask(asked, ledger.SumUsageResponse, within=30)).lines
        )

    async def list_pending_charges(
        self, request: pb.ListPendingChargesRequest, caller: Caller
    ) -> pb.ListPendingChargesResponse:
        tenant = await self._whose(request.tenant, caller, "reconcile" if caller.has("reconcile") else "usage")
        size = min(request.page_size or _PAGE, _PAGE)
        asked = ledger.FindPendingRequest(tenant=tenant, after=request.page_token, limit=size + 1)
        charges = (await self._model_gateway.ask(asked, ledger.FindPendingResponse)).charges
        token = charges[size - 1].id if len(charges) > size else ""
        return pb.ListPendingChargesResponse(charges=charges[:size], next_page_token=token)

    async def reconcile_charges(
        self, request: pb.ReconcileChargesRequest, caller: Caller
    ) -> pb.ReconcileChargesResponse:
        """The ledger's own events name the key too, so a reconciliation is traceable even if this call breaks off."""
        tenant = await self._whose(request.tenant, caller, "reconcile")
        if not 0 < len(request.ids) <= _PAGE:
            raise Invalid(f"Give 1 to {_PAGE:,} `ids`. `surerun usage pending` lists them.")
        if bool(request.cost_usd) == request.in_full:
            raise Invalid("Give either `cost_usd`, what each charge really cost, or `in_full`.")
        cost = request.cost_usd and _money("cost_usd", request.cost_usd)
        async with self._changes.to(tenant, caller) as change:
            capped = any(row.name.startswith(_OPERATORS) for row in await change.fetch(_BUDGETS, (tenant,)))
            if cost and capped and not caller.has("operator"):
                raise Denied("The operator has set a budget, so only the operator can book less than the worst case.")
            asked = ledger.ClosePendingRequest(tenant=tenant, ids=request.ids, cost_usd=cost, key_id=caller.key_id)
            reconciled = (await self._model_gateway.ask(asked, ledger.ClosePendingResponse)).reconciled
            if reconciled:
                booked = orjson.dumps({charge.id: charge.cost_usd for charge in reconciled})
                await change.audit("charges", tenant, "reconciled", booked)
        return pb.ReconcileChargesResponse(reconciled=reconciled)

    async def set_operator_budget(
        self, request: pb.SetOperatorBudgetRequest, caller: Caller
    ) -> pb.SetOperatorBudgetResponse:
        caller.require("operator")
        if request.period not in PERIODS:
            raise Invalid(f"A budget's period is one of {', '.join(PERIODS)}.")
        if bool(request.limit_usd) == request.remove:
            raise Invalid("Give either `limit_usd` or `remove`.")
        name, key = f"operator:{request.period}", (request.tenant, _OPERATORS + request.period)
        async with self._changes.to(request.tenant, caller) as change:
            change.restricts = True
            removed = await change.fetch(
                "DELETE FROM bindings WHERE (tenant, name, kind) = (%s, %s, 'Budget') RETURNING 1", key
            )
            if request.limit_usd:
                budget = {"name": name, "period": request.period, "limit_usd": _money("limit_usd", request.limit_usd)}
                binding = orjson.dumps({"definition": budget})
                await change.fetch("INSERT INTO bindings VALUES (%s, 'Budget', %s, %s)", (*key, binding))
                await change.audit("budget", name, "updated" if removed else "created", binding)
            elif removed:
                await change.audit("budget", name, "deleted")
        return pb.SetOperatorBudgetResponse()

    async def _whose(self, named: str, caller: Caller, scope: str) -> str:
        if not caller.has("operator"):
            caller.require(scope)
            found = named in ("", caller.tenant)
        elif named:
            found = bool(await self._database.fetch("SELECT 1 FROM tenants WHERE tenant = %s", (named,)))
        else:
            raise Denied("The operator's key belongs to no tenant. Name one with `tenant`.")
        if not found:
            raise NotFound(f"There is no tenant {named[:100]!r}.")
        return named or caller.tenant


def _money(field: str, text: str) -> str:
    with suppress(ValidationError):
        return format_money(TypeAdapter(Money).validate_python(text))
    raise Invalid(f"`{field}` is an amount of dollars from 0, with up to nine decimal places, such as 0.25.")


def _day(field: str, text: str) -> str:
    with suppress(ValueError):
        return text and date.fromisoformat(text).isoformat()
    raise Invalid(f"`{field}` is a date such as 2027-01-31.")
