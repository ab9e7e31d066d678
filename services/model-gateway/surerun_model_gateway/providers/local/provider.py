"""Sends each call to its model's engine."""

from collections.abc import Callable
from dataclasses import replace

import aiohttp

from surerun_kernel.errors import Invalid, Unavailable
from surerun_model_gateway.providers.abstract import Completion, Prompt, ProviderError
from surerun_model_gateway.providers.failures import failure
from surerun_model_gateway.providers.local.servers import Servers
from surerun_model_gateway.providers.openai import OpenAI

# Tenants share an engine, and its other options can lift the output limit or take over another call's slot.
_PARAMETERS = {
    "frequency_penalty",
    "min_p",
    "parallel_tool_calls",
    "presence_penalty",
    "repeat_penalty",
    "response_format",
    "seed",
    "stop",
    "temperature",
    "tool_choice",
    "top_k",
    "top_p",
}


class Local:
    def __init__(self, servers: Servers) -> None:
        """It has a client of its own, since the egress list need not allow loopback, where the engines listen."""
        self._loopback = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        self._client = OpenAI(self._loopback)
        self._servers = servers

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        if unknown := sorted(prompt.spec.parameters.keys() - _PARAMETERS):
            cause = f"a local model does not take the parameter {unknown[0][:64]!r}"
            raise failure(prompt, "provider_rejected", cause, f"It takes {', '.join(sorted(_PARAMETERS))}")
        try:
            address = await self._servers.address(prompt.spec.model)
        except Invalid as error:
            raise ProviderError("model_not_allowed", f"Model `{prompt.spec.name}`: {error}") from None
        except Unavailable as error:
            message = f"Model `{prompt.spec.name}`: {error}"
            raise ProviderError("provider_unreachable", message, retryable=True) from None
        binding = prompt.binding.model_copy(update={"base_url": address.base_url})
        try:
            return await self._client.complete(replace(prompt, binding=binding, api_key=address.api_key), on_text)
        except ProviderError as error:
            if error.code in ("provider_unreachable", "stream_cut"):  # their usual remedies concern the network
                remedy = "Another is started; if this persists, check the free memory"
                error.args = failure(prompt, error.code, "its engine stopped", remedy).args
            raise

    async def close(self) -> None:
        await self._servers.close()
        await self._loopback.close()
