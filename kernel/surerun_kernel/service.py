"""The life of a service process: settings, schema, bus, background work, and a clean stop."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import uvloop
from pydantic import ValidationError

from surerun_internal.v1 import logs_pb2
from surerun_kernel import logs, telemetry
from surerun_kernel.bus import repeats
from surerun_kernel.bus.abstract import Bus
from surerun_kernel.bus.embedded import EmbeddedBus
from surerun_kernel.bus.subscription import Handle, Subscription
from surerun_kernel.database import Database
from surerun_kernel.errors import SurerunError, Unavailable
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Sealer
from surerun_kernel.events.log import EventLog
from surerun_kernel.events.scanning import LogScanner
from surerun_kernel.leases import RENEW_SECONDS, Lease
from surerun_kernel.migrations import KERNEL, SchemaTooNew, migrate
from surerun_kernel.patience import cancel_all, every, persist
from surerun_kernel.rpc.api import Method, methods
from surerun_kernel.rpc.exchange import Exchange
from surerun_kernel.rpc.link import Link
from surerun_kernel.rpc.server import PublicApi, serving
from surerun_kernel.settings import ServiceSettings
from surerun_kernel.topics import TOPICS, Topic

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=ServiceSettings, covariant=True)


class Service(Generic[Settings]):
    """What a service's `start` function builds on. Whatever it adds to `resources` is closed in reverse order."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.resources = AsyncExitStack()
        self.telemetry = telemetry.configure(name)
        if self.telemetry:
            self.resources.push_async_callback(self.telemetry.close)
        self.database = Database(settings.database_url.get_secret_value(), name)
        self.bus = _bus(settings, self.database)
        sealer = Sealer(settings.hash_key.get_secret_value(), settings.source_epoch)
        blobs = Blobs(f"{settings.blob_url}/{name}")
        self.log = EventLog(self.database, sealer, blobs, self.bus.wake)
        self.scanner = LogScanner(self.database, sealer, blobs)
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def prepare(self, migrations: Mapping[str, Path]) -> None:
        """Waits for the database, migrates the schema, and publishes the service's writer schemas."""
        await self.resources.enter_async_context(self.database)
        complaints: set[str] = set()

        async def attempt() -> None:
            try:
                async with self.database.dedicated() as connection:
                    await migrate(connection, {**KERNEL, **migrations})
                for topic in TOPICS.values():
                    if topic.owner == self.name:
                        await self.log.publish_schema(topic)
            except Unavailable as error:
                if str(error) not in complaints:
                    complaints.add(str(error))
                    logger.warning("waiting for the database: %s", error)
                raise

        await persist(attempt)
        self.spawn(every(repeats.PRUNE_SECONDS, lambda: repeats.prune(self.database)))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` until the service stops. If it fails, the process ends, to be restarted in a known state."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: None if task.cancelled() else self.end(task.exception()))
        self.resources.push_async_callback(cancel_all, [task])

    def before_stop(self, finish: Callable[[], Awaitable[None]]) -> None:
        """Gives work that is under way some time to end, once the service takes no more."""

        async def bounded() -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(finish(), self.settings.drain_seconds)

        self.resources.push_async_callback(bounded)

    def subscribe(self, topic: Topic, handle: Handle, *, mentioning: Iterable[str] = ()) -> None:
        self.spawn(Subscription(self.bus, self.database, self.name, topic, handle, mentioning=mentioning).run())

    def link(self, name: str, target: str) -> Link:
        link = Link(name, target, self.settings.service_token.get_secret_value())
        self.resources.push_async_callback(link.close)
        return link

    async def lease(self, address: str = "") -> Lease:
        lease = Lease(self.database, address)
        await persist(lease.renew)

        async def release() -> None:
            with suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(lease.release(), 1)

        self.resources.push_async_callback(release)
        self.spawn(every(RENEW_SECONDS, lease.renew))
        return lease

    async def listen(self, internal: Sequence[Method], public: PublicApi | None = None) -> None:
        internal = [*internal, *methods(logs_pb2, "LogService", self.scanner)]
        exchange = Exchange(self.settings.service_token.get_secret_value(), internal)
        await self.resources.enter_async_context(serving(self.settings.listen, exchange, public))

    def end(self, error: BaseException | None = None) -> None:
        if self._ended.done():
            return
        if error is None:
            self._ended.set_result(None)
        else:
            self._ended.set_exception(error)

    async def run(self, start: Callable[["Service[Settings]"], Awaitable[None]]) -> None:
        async def begin() -> None:
            try:
                await start(self)
            except Exception as error:
                self.end(error)
                return
            # What exists by now lives as long as the process, and steps leave few cycles behind.
            gc.freeze()
            gc.set_threshold(50_000, 20, 100)
            logger.info("serving on %s", self.settings.listen)

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.end)
        async with self.resources:
            starting = asyncio.create_task(begin())
            try:
                await self._ended
            finally:
                starting.cancel()


def _bus(settings: ServiceSettings, database: Database) -> Bus:
    if not settings.kafka:
        return EmbeddedBus(database)
    from surerun_kernel.bus.kafka import KafkaBus  # the embedded profile never loads librdkafka

    return KafkaBus(settings.kafka, settings.kafka_options)


def run_service(
    name: str, settings_type: type[Settings], start: Callable[[Service[Settings]], Awaitable[None]]
) -> None:
    """The entry point of every service. Returns after SIGTERM or SIGINT."""
    if sys.argv[1:]:
        print(f"surerun-{name} takes no arguments. It reads these environment variables:\n")
        print("\n".join(_describe(settings_type, field) for field in settings_type.model_fields))
        sys.exit(0 if sys.argv[1] in ("-h", "--help") else 2)
    try:
        settings = settings_type()  # type: ignore[call-arg]
    except ValidationError as error:
        print(f"surerun-{name} cannot start:", file=sys.stderr)
        for problem in error.errors():
            print(f"{_describe(settings_type, str(problem['loc'][0]))}: {problem['msg']}", file=sys.stderr)
        sys.exit(2)
    logs.configure(name, settings.log_level)
    _prefer_batches()

    async def live() -> None:
        await Service(name, settings).run(start)

    try:
        uvloop.run(live())
    except (SurerunError, SchemaTooNew) as error:
        logger.error("%s", error)
        sys.exit(1)


def _prefer_batches() -> None:
    """Where the system has it: a service that is woken lets its waker finish first, and so finds more work waiting."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _describe(settings_type: type[ServiceSettings], field: str) -> str:
    description = settings_type.model_fields[field].description
    return f"  SURERUN_{field.upper()}" + (f" ({description})" if description else "")
