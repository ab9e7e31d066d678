"""The model gateway's entry point."""

from pathlib import Path
from random import Random

from pydantic import Field

from surerun_internal.v1 import gateways_pb2, ledger_pb2
from surerun_internal.v1.authority_pb2 import GetKeysResponse
from surerun_kernel import clock
from surerun_kernel.gateway.base import Gateway, GatewaySettings
from surerun_kernel.patience import every
from surerun_kernel.rpc.api import methods
from surerun_kernel.service import Service, run_service
from surerun_kernel.topics import RUN_EVENTS
from surerun_model_gateway.books import Books
from surerun_model_gateway.completions import Completions
from surerun_model_gateway.dispatch import Dispatcher
from surerun_model_gateway.keyring import Keyring
from surerun_model_gateway.pipeline import Pipeline
from surerun_model_gateway.providers.abstract import Provider
from surerun_model_gateway.providers.anthropic import Anthropic
from surerun_model_gateway.providers.local import Local, LocalSettings, Servers
from surerun_model_gateway.providers.openai import OpenAI
from surerun_model_gateway.public.face import serve_public
from surerun_model_gateway.rates import Rates
from surerun_model_gateway.routing import Router
from surerun_model_gateway.store import SqlLedger

MIGRATIONS = {"model-gateway": Path(__file__).parent / "sql"}


class Settings(LocalSettings, GatewaySettings):
    http_listen: str = Field("", description="the address of the public endpoints, as host:port; empty serves none")


async def start(service: Service[Settings]) -> None:
    gateway = await Gateway.start(service, MIGRATIONS)
    ledger = SqlLedger(service.database, service.log, gateway.lease.holder)
    keyring = Keyring(lambda request: gateway.control.ask(request, GetKeysResponse))
    router, rates = Router(clock.now, Random()), Rates(clock.now, lambda: ledger.replicas)
    dispatcher = Dispatcher(ledger, gateway.vault, router, rates, clock.now)
    pipeline = Pipeline(gateway.authority, keyring, dispatcher, clock.now)
    secret = service.settings.service_token.get_secret_value()
    local = Local(Servers(service.settings, secret=secret, kafka=bool(service.settings.kafka)))
    service.resources.push_async_callback(local.close)
    providers: dict[str, Provider] = {
        "openai": OpenAI(gateway.http),
        "anthropic": Anthropic(gateway.http),
        "local": local,
    }
    completions = Completions(gateway.authority, dispatcher, providers, clock.now)
    service.before_stop(completions.drain)
    service.subscribe(RUN_EVENTS, ledger.on_run_events, mentioning=["model."])
    service.spawn(every(2, ledger.sweep))
    service.spawn(every(3600, ledger.tidy))
    books = methods(ledger_pb2, "LedgerService", Books(ledger, service.database))
    await serve_public(service, pipeline, providers, service.settings.http_listen)
    await service.listen([*gateway.methods(), *methods(gateways_pb2, "ModelGatewayService", completions), *books])


def main() -> None:
    run_service("model-gateway", Settings, start)
