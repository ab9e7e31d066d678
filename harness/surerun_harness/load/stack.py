"""The target of mode C: the app as it is deployed on the stack that the user names.

A stack gives no journal or snapshot to judge, so a run that succeeded is `indeterminate`, and never a pass.
"""

import asyncio
import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from decimal import Decimal

from surerun import AsyncClient, Run, errors
from surerun_harness.faults import FaultSpec
from surerun_harness.load.generator import Ended, Stop
from surerun_harness.load.mix import Job
from surerun_harness.load.profile import LiveRun, LoadProfile
from surerun_harness.metrics import Sample
from surerun_harness.metrics.samples import slices_of
from surerun_harness.suite import Suite
from surerun_kernel.errors import Invalid

_GRACE_SECONDS = 5


class Stack:
    def __init__(self, suite: Suite, profile: LoadProfile, live: LiveRun, clients: Mapping[str | None, AsyncClient]):
        limits = suite.manifest.app.limits
        if limits.tokens is None or limits.cost_usd is None:
            raise Invalid(
                "A stack can keep the budget only if each run is bounded."
                " Set the app's `limits.tokens` and `limits.cost_usd`."
            )
        calls, tokens = Decimal(limits.steps * limits.attempts), Decimal(limits.tokens)
        self._worst = {"model_calls": calls, "tokens": tokens, "cost_usd": limits.cost_usd}
        self.spent = dict.fromkeys(self._worst, Decimal(0))
        """A run that is under way, or whose end nobody saw, counts at its worst case."""
        self._app, self._timeout, self._budget, self._clients = suite.app.name, profile.timeout, live.budget, clients

    async def __call__(self, job: Job, number: int, faults: Sequence[FaultSpec]) -> Ended:
        client, thread = self._clients[job.tenant], f"load-{secrets.token_hex(8)}"
        counts: Counter[str] = Counter()
        cost, busy_ms = Decimal(0), 0.0
        for turn in job.scenario.stimulus:
            await asyncio.sleep(turn.after_ms / 1000)
            run = await self._run(client, job, turn.message, f"{thread}-{turn.thread}")
            at = asyncio.get_running_loop().time()
            counts += await self._settle(client, run)
            cost += run.usage.cost_usd if run.usage else 0
            busy_ms += (run.updated_at - run.created_at).total_seconds() * 1000
            if run.status != "succeeded":
                break
        late = run.stop_reason == "deadline_exceeded" or bool(run.error and run.error.code == "deadline_exceeded")
        sample = Sample(
            job.scenario.id,
            number,
            "C",
            "indeterminate" if run.status == "succeeded" else "fail",
            counts={**counts, "cost_usd": float(cost)},
            slices=slices_of(job.scenario),
            latency_ms=busy_ms,
        )
        return Ended(
            "timed_out" if late else "completed" if run.status in ("succeeded", "failed") else "cancelled", sample, at
        )

    async def _run(self, client: AsyncClient, job: Job, message: object, thread: str) -> Run:
        """It leaves no run behind: one that waits on a person, or outlives the load, is cancelled."""
        self._reserve()
        threaded = thread if len(job.scenario.stimulus) > 1 else None
        id, run = "", None
        try:
            id = (
                await client.submit(self._app, message, None, self._timeout, thread=threaded, on_behalf_of=job.account)
            ).id
            run = await client.get(id, self._timeout + _GRACE_SECONDS)
            return run
        except errors.SurerunError as error:
            raise Stop(f"The stack refused a request: {error}") from None
        finally:
            if id and not (run and run.ended):
                with suppress(errors.SurerunError, TimeoutError):
                    await asyncio.wait_for(client.cancel(id), _GRACE_SECONDS)

    def _reserve(self) -> None:
        for name, worst in self._worst.items():
            if self.spent[name] + worst > getattr(self._budget, name):
                raise Stop(f"One more run, at its worst case of {worst:,f}, could pass the budget's `{name}`.")
        self.spent = {name: self.spent[name] + worst for name, worst in self._worst.items()}

    async def _settle(self, client: AsyncClient, run: Run) -> Counter[str]:
        try:
            spans = (await client.trace(run.id)).spans
        except errors.SurerunError as error:
            raise Stop(f"The stack refused a request: {error}") from None
        counts = Counter(f"calls:{span.name}" for span in spans if span.kind == "tool")
        counts["model_calls"] = sum(span.kind == "model" for span in spans)
        counts["tokens"] = run.usage.input_tokens + run.usage.output_tokens if run.usage else 0
        if run.ended:
            used = {**counts, "cost_usd": run.usage.cost_usd if run.usage else 0}
            self.spent = {name: self.spent[name] - worst + used[name] for name, worst in self._worst.items()}
        return counts


@asynccontextmanager
async def connected(suite: Suite, profile: LoadProfile, live: LiveRun, url: str) -> AsyncIterator[Stack]:
    """Raises `Invalid`, before any run, unless the stack's active release is the suite's and all writes are safe."""
    tools = suite.manifest.tools | suite.manifest.support
    if unsafe := sorted(n for n, tool in tools.items() if tool.effect == "write" and n not in live.sandbox_tools):
        raise Invalid(
            f"The load would really call {', '.join(unsafe)}."
            " List each under `live.sandbox_tools` if its backend is a sandbox."
        )
    if any(stage.faults for stage in profile.stages()):
        raise Invalid(
            f"The preset {profile.preset} injects faults, and a stack takes none. Use `surerun drill` for that."
        )
    keys: dict[str | None, str | None] = {} if profile.mix.tenants else {None: None}
    for tenant in profile.mix.tenants:
        if not (key := os.environ.get(live.key_envs.get(tenant, ""))):
            raise Invalid(f"Tenant `{tenant}` has no key. Name its variable under `live.key_envs`, and export it.")
        keys[tenant] = key
    async with AsyncExitStack() as stack:
        clients = {
            name: await stack.enter_async_context(AsyncClient(url, key, patience=_GRACE_SECONDS))
            for name, key in keys.items()
        }
        target = Stack(suite, profile, live, clients)
        for client in clients.values():
            if (suite.app.name, suite.manifest.release) not in {(app.name, app.release) for app in await client.apps()}:
                raise Invalid(
                    f"The stack's active release of `{suite.app.name}` is not the suite's, {suite.manifest.release}."
                    " Apply the suite's app first."
                )
        yield target
