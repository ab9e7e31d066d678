"""Control's entry point."""

from pathlib import Path

from pydantic import Field

from surerun.v1 import (
    approvals_pb2,
    audit_pb2,
    definitions_pb2,
    effects_pb2,
    memories_pb2,
    notifications_pb2,
    runs_pb2,
    schedules_pb2,
    tenants_pb2,
    tools_pb2,
    usage_pb2,
)
from surerun_control.admission import Admissions
from surerun_control.audit import AuditApi
from surerun_control.authority import AuthorityApi
from surerun_control.changes import Changes
from surerun_control.decisions import Decisions
from surerun_control.definitions import Definitions
from surerun_control.heads import Heads, Log, RemoteLog
from surerun_control.http_face import serving_http
from surerun_control.keys import Keys
from surerun_control.manifests import Manifests
from surerun_control.memories import Memories
from surerun_control.memory_store import MemoryStore
from surerun_control.notary import Notary
from surerun_control.notifications import Notifications
from surerun_control.run_list import RunList
from surerun_control.runs import Runs
from surerun_control.schedules import Schedules
from surerun_control.tenants import Tenants
from surerun_control.tickets import Tickets
from surerun_control.tools import ToolsApi
from surerun_control.traces import RunTelemetry
from surerun_control.usage import UsageApi
from surerun_internal.v1 import authority_pb2, bodies_pb2, memory_pb2
from surerun_internal.v1 import notifications_pb2 as outcomes_pb2
from surerun_kernel.database import Database
from surerun_kernel.events.avro import Envelope
from surerun_kernel.patience import every, persist
from surerun_kernel.rpc.api import methods
from surerun_kernel.rpc.link import Link
from surerun_kernel.rpc.server import PublicApi
from surerun_kernel.service import Service, run_service
from surerun_kernel.settings import Secret, ServiceSettings
from surerun_kernel.topics import RUN_EVENTS

MIGRATIONS = {"control": Path(__file__).parent / "sql"}


class Settings(ServiceSettings):
    http_listen: str = Field(description="the HTTP address, as host:port")
    operator_key: Secret = Field(description="the key that creates tenants")
    default_tenant_key: Secret | None = Field(None, description="creates the tenant `default` with this key")
    runtime_address: str = Field(description="the runtime's gRPC address")
    model_gateway_address: str = Field(description="the model gateway's gRPC address")
    tool_gateway_address: str = Field(description="the tool gateway's gRPC address")
    audit_key: Secret | None = Field(None, description="signs audit heads; by default, the hash key does")
    audit_retired_keys: str = Field("", description="public keys that signed earlier audit heads; by commas")
    audit_head_hours: float = Field(24, gt=0, le=8784, description="the time between periodic audit heads")


def _heads(service: Service[Settings], links: dict[str, Link]) -> Heads:
    settings = service.settings
    secret = settings.audit_key or settings.hash_key
    notary = Notary(secret.get_secret_value(), settings.audit_retired_keys.split(","))
    logs: dict[str, Log] = {service.name: service.scanner} | {name: RemoteLog(link) for name, link in links.items()}
    return Heads(service.database, service.log, notary, logs, settings.audit_head_hours * 3600)


async def start(service: Service[Settings]) -> None:
    settings, database, log = service.settings, service.database, service.log
    await service.prepare(MIGRATIONS)
    runtime = service.link("runtime", settings.runtime_address)
    model_gateway = service.link("model gateway", settings.model_gateway_address)
    tool_gateway = service.link("tool gateway", settings.tool_gateway_address)

    changes = Changes(database, log)
    tenants = Tenants(database, changes)
    keys = Keys(database, changes, settings.operator_key.get_secret_value())
    manifests, tickets, run_list = Manifests(database), Tickets(database, log), RunList(database)
    admissions = Admissions(database, log, manifests, tickets)
    runs = Runs(admissions, tickets, manifests, run_list, keys, runtime)
    definitions = Definitions(database, changes, {"Model": model_gateway, "Tool": tool_gateway, "App": tool_gateway})
    memory_store = MemoryStore(database, log)
    memories = Memories(database, memory_store)
    schedules = Schedules(database, keys, runs)
    notifications = Notifications(runs, manifests, tool_gateway)
    heads = _heads(service, {"runtime": runtime, "model-gateway": model_gateway, "tool-gateway": tool_gateway})
    decisions = Decisions(tool_gateway, tickets, runs)
    public = PublicApi(
        [
            *methods(tenants_pb2, "TenantService", tenants),
            *methods(tenants_pb2, "KeyService", keys),
            *methods(definitions_pb2, "DefinitionService", definitions),
            *methods(tools_pb2, "ToolService", ToolsApi(tool_gateway)),
            *methods(runs_pb2, "RunService", runs),
            *methods(approvals_pb2, "ApprovalService", decisions),
            *methods(effects_pb2, "EffectService", decisions),
            *methods(usage_pb2, "UsageService", UsageApi(database, changes, model_gateway)),
            *methods(memories_pb2, "MemoryService", memories),
            *methods(schedules_pb2, "ScheduleService", schedules),
            *methods(notifications_pb2, "NotificationService", notifications),
            *methods(audit_pb2, "AuditService", AuditApi(database, heads)),
        ],
        keys.authenticate,
    )
    own_pool = Database(settings.database_url.get_secret_value(), service.name, size=2)
    authority = AuthorityApi(await service.resources.enter_async_context(own_pool), log)
    internal = [*methods(authority_pb2, "AuthorityService", authority), *methods(bodies_pb2, "BodyService", authority)]
    internal += methods(memory_pb2, "MemoryService", memories)
    internal += methods(outcomes_pb2, "OutcomeService", notifications)

    if key := settings.default_tenant_key:
        await persist(lambda: tenants.ensure("default", key.get_secret_value()))
    telemetry = RunTelemetry(service.telemetry)

    async def on_run_events(envelopes: list[Envelope]) -> None:
        await run_list.on_run_events(envelopes)
        telemetry.record(envelopes)

    service.subscribe(RUN_EVENTS, on_run_events)
    service.spawn(every(2, admissions.repeat_unrecorded))
    service.spawn(every(3, memory_store.erase_expired))
    service.spawn(every(1, schedules.start_due))
    service.spawn(every(5, heads.sign_due))
    grpc_port = int(settings.listen.rpartition(":")[2])
    await service.resources.enter_async_context(serving_http(settings.http_listen, public, grpc_port))
    await service.listen(internal, public)


def main() -> None:
    run_service("control", Settings, start)
