"""The runtime's entry point."""

from pathlib import Path

from pydantic import Field

from surerun_internal.v1 import runtime_pb2
from surerun_kernel import clock
from surerun_kernel.authority import RemoteAuthority
from surerun_kernel.mail import WAKING_OPERATIONS
from surerun_kernel.pacing import Pacer
from surerun_kernel.rpc.api import methods
from surerun_kernel.service import Service, run_service
from surerun_kernel.settings import ServiceSettings
from surerun_kernel.topics import RUN_COMMANDS, TOOL_EVENTS
from surerun_runtime.api import RuntimeApi
from surerun_runtime.gateways import RemoteGateways
from surerun_runtime.intake import Intake
from surerun_runtime.ports import World
from surerun_runtime.store import Store
from surerun_runtime.worker import Worker

MIGRATIONS = {"runtime": Path(__file__).parent / "sql"}


class Settings(ServiceSettings):
    control_address: str = Field(description="control's gRPC address")
    model_gateway_address: str = Field(description="the model gateway's gRPC address")
    tool_gateway_address: str = Field(description="the tool gateway's gRPC address")
    advertise: str = Field("", description="where other replicas reach this one, if not at SURERUN_LISTEN")
    capacity: int = Field(10_000, ge=1, description="the most runs that this replica drives at once")
    tenant_quota: int = Field(
        5_000, ge=1, description="the most runs of one tenant at once, unless the operator set its own"
    )


async def start(service: Service[Settings]) -> None:
    settings = service.settings
    await service.prepare(MIGRATIONS)
    lease = await service.lease(settings.advertise or settings.listen)
    control = service.link("control", settings.control_address)
    pacer = Pacer()
    service.log.on_commit = pacer.observe
    gateways = RemoteGateways(
        service.link("model gateway", settings.model_gateway_address),
        service.link("tool gateway", settings.tool_gateway_address),
        control,
        pacer,
    )
    store = Store(service.database, service.log, lease.holder)
    worker = Worker(
        store, World(gateways, RemoteAuthority(control), clock.now), settings.capacity, settings.tenant_quota
    )
    service.resources.push_async_callback(worker.stop)
    service.before_stop(worker.drained)
    intake = Intake(worker, store, control)
    api = RuntimeApi(worker, intake, store, lambda address: service.link("runtime", address))
    service.spawn(worker.work())
    service.subscribe(RUN_COMMANDS, intake.on_commands)
    service.subscribe(TOOL_EVENTS, intake.on_tool_events, mentioning=WAKING_OPERATIONS)
    await service.listen(methods(runtime_pb2, "RuntimeService", api))
    service.resources.callback(worker.start_draining)  # the first thing to happen when the service stops


def main() -> None:
    run_service("runtime", Settings, start)
