"""Mode B: the app's real model, through the gateway's own providers, under hard caps.

    with Live(suite, max_cost_usd=2) as live:
        records = [run_trial(suite, scenario, trial=n, agent=live) for n in range(10)]

Trials share its connections and its caps, and never an answer. A model call takes real time, which is added to the
trial's virtual clock; every other wait, except for a provider that asks for one, is skipped.
"""

import asyncio
import os
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self, TypeVar

from surerun_harness.record import Mode
from surerun_harness.suite import Suite
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.definitions.models import Model
from surerun_kernel.definitions.values import format_money
from surerun_kernel.errors import Invalid
from surerun_kernel.gateway.egress import AllowList, open_session
from surerun_kernel.virtual_time import VirtualLoop
from surerun_model_gateway import pricing
from surerun_model_gateway.calls import Demand, Target
from surerun_model_gateway.providers.abstract import Completion, Prompt, Provider, ProviderError, Tokens
from surerun_model_gateway.providers.anthropic import Anthropic
from surerun_model_gateway.providers.local import Local, LocalSettings, Servers
from surerun_model_gateway.providers.openai import OpenAI

Result = TypeVar("Result")

_HELLO = b'[{"role":"user","content":"Hello"}]'
_LONGEST_PAUSE_SECONDS = 30


class CapReached(Exception):
    """The call that could have passed a cap was not made. Its trial is void: it neither passed nor failed."""


@dataclass(slots=True)
class Spent:
    """A call that is under way, or whose usage nobody reported, counts at its worst case."""

    model_calls: int = 0
    tokens: int = 0
    cost_usd: Decimal = Decimal(0)


class Live:
    """A context manager, and the `agent` of any number of trials, on any threads and event loops."""

    mode: Mode = "B"

    def __init__(
        self,
        suite: Suite | Sequence[Model],
        *,
        max_cost_usd: Decimal | float | None = 1,
        max_model_calls: int | None = 10_000,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        """Raises `Invalid` for a key that is not in the environment, or a model whose cost cannot be capped."""
        self._models = _models_of(suite) if isinstance(suite, Suite) else suite
        for model in self._models:
            if model.api_key_env and not os.environ.get(model.api_key_env):
                raise Invalid(f"Model `{model.name}` takes its key from the variable in `api_key_env`. Export it.")
            if max_cost_usd is not None and model.price is None and model.provider != "local":
                raise Invalid(f"Model `{model.name}` has no `price`, so its cost cannot be capped. Add one.")
        self.spent = Spent()
        self._max_cost = None if max_cost_usd is None else Decimal(str(max_cost_usd))
        self._max_calls, self._max_tokens, self._max_seconds = max_model_calls, max_tokens, max_seconds
        self._failures, self._quiet_until = 0, 0.0

    def __enter__(self) -> Self:
        self._loop, self._resources = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, name="live model", daemon=True)
        self._thread.start()
        try:
            self._submit(self._start()).result()
        except BaseException:
            self.__exit__()
            raise
        self._began = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._submit(self._resources.aclose()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def describe(self, manifest: Manifest) -> tuple[str, str]:
        return f"model:{manifest.model.model}", f"{manifest.model.provider}/{manifest.model.model}"

    async def reveal(self, tenant: str, name: str) -> str:
        return os.environ[name]

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        """Raises `CapReached`, or what a provider does."""
        if not isinstance(asyncio.get_running_loop(), VirtualLoop):
            return await asyncio.wrap_future(self._submit(self._call(prompt)))
        # Virtual time stands still while this blocks. The loop's backoff takes no real time, so it is taken here.
        time.sleep(max(self._quiet_until - time.monotonic(), 0))  # noqa: ASYNC251
        began, call = time.monotonic(), self._submit(self._call(prompt))
        try:
            call.exception()
        finally:
            call.cancel()  # on an interrupt
        await asyncio.sleep(time.monotonic() - began)
        return call.result()

    def _submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _start(self) -> None:
        """A local model is loaded now, so that its start counts against no trial's deadline."""
        http = await self._resources.enter_async_context(open_session(AllowList(["public", "private", "loopback"])))
        local = Local(Servers(LocalSettings.model_validate({"local_serving": "engine"}), secret=secrets.token_hex()))
        self._resources.push_async_callback(local.close)
        self._providers: dict[str, Provider] = {"openai": OpenAI(http), "anthropic": Anthropic(http), "local": local}
        for model in (model for model in self._models if model.provider == "local"):
            try:
                await local.complete(Prompt(model, model, None, _HELLO, b"", 1), lambda _: None)
            except ProviderError as error:
                raise Invalid(str(error)) from None

    async def _call(self, prompt: Prompt) -> Completion:
        size, limit, provider = len(prompt.messages) + len(prompt.tools), prompt.max_output_tokens, prompt.spec.provider
        demand = Demand(size, limit, writes_cache=provider == "anthropic")
        worst = Spent(1, size + limit, pricing.quote(Target(prompt.spec, prompt.binding), demand).amount)
        self._reserve(worst)
        try:
            completion = await self._providers[provider].complete(prompt, lambda _: None)
        except ProviderError as error:
            self._settle(prompt, worst, error.tokens or (None if error.maybe_billed else Tokens(0, 0)))
            if error.retryable:
                pause = max(error.retry_after, 0.25 * 2 ** min(self._failures, 10))
                self._failures += 1
                self._quiet_until = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)
            raise
        self._failures = 0
        self._settle(prompt, worst, completion.tokens)
        return completion

    def _reserve(self, worst: Spent) -> None:
        spent = self.spent
        for cap, total, unit in (
            (self._max_cost, spent.cost_usd + worst.cost_usd, "US dollars"),
            (self._max_calls, spent.model_calls + 1, "model calls"),
            (self._max_tokens, spent.tokens + worst.tokens, "tokens"),
            (self._max_seconds, time.monotonic() - self._began, "seconds"),
        ):
            if cap is not None and total > cap:
                raise CapReached(
                    f"The next model call could pass the cap of {cap} {unit}. So far {spent.model_calls:,} calls have"
                    f" cost ${format_money(spent.cost_usd)}. Raise the cap, or run fewer trials."
                )
        spent.model_calls += 1
        spent.tokens += worst.tokens
        spent.cost_usd += worst.cost_usd

    def _settle(self, prompt: Prompt, worst: Spent, tokens: Tokens | None) -> None:
        if tokens:
            self.spent.tokens += tokens.input + tokens.output - worst.tokens
            self.spent.cost_usd += pricing.cost(prompt.binding.price, tokens) - worst.cost_usd


def _models_of(suite: Suite) -> list[Model]:
    names = [suite.manifest.model.name, *suite.manifest.alternates]
    return [model for name in names if isinstance(model := suite.definitions["Model", name], Model)]
