"""What a tenant has spent. It is read from the ledger itself, so it is the figure that budgets are held to."""

from surerun.v1.usage_pb2 import GetUsageRequest, GetUsageResponse
from surerun_internal.v1.gateways_pb2 import GetAccountsRequest, GetAccountsResponse
from surerun_kernel import clock
from surerun_kernel.accounts import account_name, day_of
from surerun_kernel.database import Database
from surerun_kernel.definitions.models import Budget
from surerun_kernel.definitions.values import format_money
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.link import Link


class UsageApi:
    def __init__(self, database: Database, model_gateway: Link) -> None:
        self._database = database
        self._model_gateway = model_gateway

    async def get_usage(self, _: GetUsageRequest, caller: Caller) -> GetUsageResponse:
        caller.require("usage")
        rows = await self._database.fetch(
            "SELECT spec FROM definitions WHERE tenant = %s AND kind = 'Budget' ORDER BY name", (caller.tenant,)
        )
        budgets, day = [Budget.model_validate_json(row.spec) for row in rows], day_of(clock.now())
        names = [account_name("total", day), *(account_name(b.period, day, b.app, b.key) for b in budgets)]
        request = GetAccountsRequest(tenant=caller.tenant, names=names)
        total, *accounts = (await self._model_gateway.ask(request, GetAccountsResponse)).accounts
        response = GetUsageResponse(
            spent_usd=total.spent_usd, pending_usd=total.pending_usd, reserved_usd=total.reserved_usd
        )
        for budget, account in zip(budgets, accounts, strict=True):
            response.budgets.add(
                name=budget.name,
                period=budget.period,
                limit_usd=format_money(budget.limit_usd),
                spent_usd=account.spent_usd,
                pending_usd=account.pending_usd,
                reserved_usd=account.reserved_usd,
            )
        return response
