"""The process that owns a stack. `launcher.up` starts it with the home as its argument, and SIGTERM ends it."""

import asyncio
import logging
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psycopg

from surerun_cli.stack import kafka, postgres, services
from surerun_cli.stack.children import Children
from surerun_cli.stack.home import Home
from surerun_cli.stack.plan import Plan
from surerun_kernel import logs
from surerun_kernel.errors import SurerunError, Unavailable
from surerun_kernel.migrations import SchemaTooNew
from surerun_kernel.patience import every, persist
from surerun_kernel.provisioning import RELAY, Installation, provision

logger = logging.getLogger("surerun_cli.stack.supervisor")

_TRIM_SECONDS = 30


async def supervise(home: Home, plan: Plan, children: Children) -> None:
    """Starts everything at once, since the services wait for what they need, and then looks after it."""
    installation = services.installation_of(home, plan)
    if "postgres" in plan.ports:
        children.start(postgres.program(home, plan.ports["postgres"], logical=installation.kafka))
    if "kafka" in plan.ports:
        children.start(kafka.broker(home, plan.ports["kafka"], plan.ports["kafka-controller"]))
        children.start(kafka.connect(home, plan.ports["connect"], plan.address("kafka"), installation.password(RELAY)))
    for name in plan.replicas:
        children.start(services.program(home, plan, name))
    if "postgres" in plan.ports:
        await postgres.await_database(home, plan.ports["postgres"])
    await provision(installation)
    logger.info("the database is ready for the %s profile", plan.profile)
    trimming = every(_TRIM_SECONDS, lambda: asyncio.to_thread(children.trim_logs))
    await asyncio.gather(trimming, _keep_relay(plan, installation))


async def _keep_relay(plan: Plan, installation: Installation) -> None:
    if not plan.kafka:
        return
    from surerun_cli.stack.relay import Relay  # the embedded profile loads neither of these
    from surerun_kernel.bus.kafka import KafkaBus

    bus = KafkaBus(plan.kafka, services.kafka_options(plan))
    if plan.servers.kafka:
        relay = Relay(plan.connect_url, installation)
        try:
            await asyncio.to_thread(bus.create_topics)
            await relay.start()
        except Unavailable as error:
            raise Unavailable(f"{error}\nCheck SURERUN_KAFKA and SURERUN_CONNECT_URL.") from error
    else:
        relay = Relay(plan.connect_url, installation, kafka.PASSWORD_REFERENCE)
        await persist(lambda: asyncio.to_thread(bus.create_topics, 1))
    await relay.keep()


async def _live(home: Home, plan: Plan) -> None:
    with Children(home) as children:
        work = asyncio.create_task(supervise(home, plan, children))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        with suppress(asyncio.CancelledError):
            await work


def main() -> None:
    logs.configure("supervisor", "info")
    home = Home(Path(sys.argv[1]))
    plan = Plan.read(home)
    assert plan is not None
    try:
        asyncio.run(_live(home, plan))
    except psycopg.Error as error:
        remedy = "Check SURERUN_POSTGRES_URL." if plan.servers.postgres_url else "See `surerun logs postgres`."
        sys.exit(f"PostgreSQL cannot be prepared: {str(error).strip()}\n{remedy}")
    except (SurerunError, SchemaTooNew) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
