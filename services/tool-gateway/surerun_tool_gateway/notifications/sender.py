"""One attempt at a delivery. The URL may be a secret, so nothing that an error or an answer says is ever quoted."""

import time
from typing import Any, NamedTuple

import aiohttp

from surerun_internal.v1.notifications_pb2 import GetOutcomeRequest, GetOutcomeResponse
from surerun_kernel.definitions.notify import Notify
from surerun_kernel.errors import SurerunError
from surerun_kernel.gateway.base import Gateway
from surerun_kernel.gateway.egress import is_forbidden, retry_after
from surerun_kernel.gateway.refusals import Refusal
from surerun_tool_gateway.notifications import messages

_TIMEOUT = aiohttp.ClientTimeout(total=15)


class Attempt(NamedTuple):
    error: str = ""
    """Empty for a success."""
    final: bool = False
    retry_after: float = 0


class Sender:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def send(self, delivery: Any) -> Attempt:
        """Uses the `notify` of this moment, so that correcting it also repairs what is still pending."""
        tenant, vault = delivery.tenant, self._gateway.vault
        try:
            binding = (await self._gateway.authority.tenant(tenant)).apps.get(delivery.app)
            if binding is None or (notify := binding.definition.notify) is None:
                return Attempt("The app no longer has `notify`.", final=True)
            secrets = {variable: await vault.reveal(tenant, id) for variable, id in binding.credentials.items()}
            body = await self._body(notify, delivery)
        except Refusal as refusal:
            return Attempt(refusal.failure.message)
        except SurerunError as error:
            return Attempt(str(error))
        headers = messages.headers(delivery.id, body, secrets.get(notify.secret_env or ""), int(time.time()))
        return await self._post(notify.url or secrets[notify.url_env or ""], body, headers)

    async def _body(self, notify: Notify, delivery: Any) -> bytes:
        if not messages.quotes_the_run(notify, delivery.facts):
            return messages.render(notify, delivery.facts)
        request = GetOutcomeRequest(tenant=delivery.tenant, run=delivery.run)
        outcome = await self._gateway.control.ask(request, GetOutcomeResponse)
        return messages.render(notify, delivery.facts, outcome.output, outcome.error)

    async def _post(self, url: str, body: bytes, headers: dict[str, str]) -> Attempt:
        try:
            async with self._gateway.http.post(
                url, data=body, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                status, wait = response.status, retry_after(response.headers)
        except TimeoutError:
            return Attempt(f"The endpoint did not answer within {_TIMEOUT.total:g} s.")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if is_forbidden(error):
                return Attempt("The endpoint's address is not allowed. The operator sets SURERUN_EGRESS_ALLOW.")
            return Attempt(f"The endpoint cannot be reached ({type(error).__name__}).")
        if 200 <= status < 300:
            return Attempt()
        return Attempt(f"The endpoint answered HTTP {status}.", final=status == 410, retry_after=wait)
