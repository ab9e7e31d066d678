"""The tool gateway's entry point."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, Json
from pydantic_settings import NoDecode

from surerun_internal.v1 import decisions_pb2, discovery_pb2, gateways_pb2, notifications_pb2
from surerun_kernel import clock
from surerun_kernel.definitions.built_in import REMEMBER
from surerun_kernel.events.avro import Envelope
from surerun_kernel.gateway.base import Gateway, GatewaySettings
from surerun_kernel.patience import every
from surerun_kernel.rpc.api import methods
from surerun_kernel.service import Service, run_service
from surerun_kernel.statuses import ENDED
from surerun_kernel.topics import RUN_EVENTS
from surerun_tool_gateway.approval_store import SqlApprovals
from surerun_tool_gateway.backends.credentials import Keyring
from surerun_tool_gateway.backends.http import HttpBackend
from surerun_tool_gateway.backends.mcp.commands import Command
from surerun_tool_gateway.backends.mcp.lazy import LazyMcp
from surerun_tool_gateway.backends.remember import RememberBackend
from surerun_tool_gateway.backends.router import Router
from surerun_tool_gateway.notifications.deliveries import Deliveries
from surerun_tool_gateway.notifications.notifier import Notifier
from surerun_tool_gateway.notifications.sender import Sender
from surerun_tool_gateway.pipeline import Pipeline, Stores
from surerun_tool_gateway.store import SqlDenials, SqlJournal

MIGRATIONS = {"tool-gateway": Path(__file__).parent / "sql"}


class Settings(GatewaySettings):
    mcp_commands: Annotated[Json[dict[str, Command]], NoDecode] = Field(
        {},
        validate_default=False,
        description="the MCP servers that may be started, as a JSON object of command lines by name",
    )


async def start(service: Service[Settings]) -> None:
    gateway = await Gateway.start(service, MIGRATIONS)
    journal = SqlJournal(service.database, service.log, gateway.lease.holder)
    keyring = Keyring(gateway.vault)
    mcp = LazyMcp(gateway.http, keyring, service.settings.mcp_commands)
    service.resources.push_async_callback(mcp.close)
    backend = Router(HttpBackend(gateway.http, keyring), mcp, built_in={REMEMBER: RememberBackend(gateway.control)})
    approvals, denials = SqlApprovals(service.database, service.log), SqlDenials(service.database, service.log)
    stores = Stores(journal, approvals, denials, gateway.fences.check)
    pipeline = Pipeline(gateway.authority, stores, backend, clock.now)
    service.before_stop(pipeline.drain)
    deliveries = Deliveries(service.database)
    notifier = Notifier(gateway.authority, deliveries, Sender(gateway).send)
    service.before_stop(notifier.drain)
    service.spawn(notifier.work())
    service.spawn(every(3600, deliveries.prune))

    async def on_run_events(envelopes: list[Envelope]) -> None:
        await journal.on_run_events(envelopes)
        if ended := [(e["tenant_id"], e["entity_key"]) for e in envelopes if e["payload"]["status"] in ENDED]:
            await pipeline.approvals.on_runs_ended(ended)
            await journal.on_runs_ended(ended)
        await notifier.on_run_events(envelopes)

    service.subscribe(RUN_EVENTS, on_run_events, mentioning=["committed", "unknown", "run.waiting", *ENDED])
    await service.listen(
        [
            *gateway.methods(),
            *methods(discovery_pb2, "DiscoveryService", mcp),
            *methods(notifications_pb2, "DeliveryService", deliveries),
            *methods(gateways_pb2, "ToolGatewayService", pipeline),
            *methods(decisions_pb2, "DeskService", pipeline.desk),
        ]
    )


def main() -> None:
    run_service("tool-gateway", Settings, start)
