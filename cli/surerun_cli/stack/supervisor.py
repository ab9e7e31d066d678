"""The process that owns a stack. `launcher.up` starts it with the home as its argument, and SIGTERM ends it."""

import asyncio
import logging
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psycopg

from surerun_cli.stack import postgres, services
from surerun_cli.stack.children import Children
from surerun_cli.stack.home import Home
from surerun_cli.stack.plan import Plan
from surerun_kernel import logs
from surerun_kernel.errors import SurerunError
from surerun_kernel.migrations import SchemaTooNew
from surerun_kernel.provisioning import provision

logger = logging.getLogger("surerun_cli.stack.supervisor")

_ROUND_SECONDS = 2


async def supervise(home: Home, plan: Plan, children: Children) -> None:
    """Starts everything at once, since the services wait for what they need, and then looks after it."""
    installation = services.installation_of(home, plan)
    if "postgres" in plan.ports:
        children.start(postgres.program(home, plan.ports["postgres"], logical=installation.kafka))
    for name in plan.replicas:
        children.start(services.program(home, plan, name))
    if "postgres" in plan.ports:
        await postgres.await_database(home, plan.ports["postgres"])
    await provision(installation)
    logger.info("the database is ready for the %s profile", plan.profile)
    while True:
        await asyncio.sleep(_ROUND_SECONDS)
        children.trim_logs()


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
