"""Checks that several drills end with."""

import re
from collections.abc import Iterable

from surerun import Run
from surerun_harness.clusters.abstract import Cluster
from surerun_harness.drills.drill import Stage
from surerun_harness.scripted import ScriptedModel
from surerun_harness.tenants import Tenant
from surerun_harness.waiting import lasting
from surerun_kernel.topics import SERVICES

CATCH_UP_SECONDS = 60

_TROUBLE = re.compile(r'^(?:.*"level":"(?:error|critical)".*|Traceback .*(?:\n .*)*\n.*)$', re.MULTILINE)


class Logs:
    """What the services write from now on."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._seen = {name: len(cluster.log(name)) for service in SERVICES for name in cluster.processes(service)}

    def errors(self) -> list[str]:
        return [
            f"{name}: {error}".replace(r"\n", "\n")
            for name, start in self._seen.items()
            for error in _TROUBLE.findall(self._cluster.log(name)[start:])
        ]


async def misbooked(tenant: Tenant, model: ScriptedModel, *, exact: bool) -> list[str]:
    """A model gateway that is lost takes its calls' costs with it. Then their worst case stays pending."""

    async def problems() -> list[str]:
        usage, bill = await tenant.client.usage(), model.bill
        settled = not usage.reserved_usd and not (exact and usage.pending_usd)
        if settled and usage.spent_usd <= bill <= usage.spent_usd + usage.pending_usd:
            return []
        return [f"the provider bills ${bill}, and the ledger has {usage.to_json()}"]

    return await lasting(problems, seconds=CATCH_UP_SECONDS)


async def check_ledger(stage: Stage, model: ScriptedModel, *, exact: bool) -> None:
    found = await misbooked(stage.tenant, model, exact=exact)
    stage.check("ledger", "Nothing stays reserved, and the ledger covers the bill", found)


async def check_read_model(stage: Stage, runs: Iterable[Run]) -> None:
    expected = {(run.id, run.status, run.next_step, False) for run in runs}

    async def problems() -> list[str]:
        listed = {(run.id, run.status, run.next_step, run.degraded) async for run in stage.tenant.client.runs()}
        return [f"{'listed' if row in listed else 'not listed'}: {row}" for row in sorted(listed ^ expected)]

    found = await lasting(problems, seconds=CATCH_UP_SECONDS)
    stage.check("read_model", "The list of runs caught up, with no gap", found)
