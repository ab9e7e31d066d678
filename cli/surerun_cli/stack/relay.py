"""Debezium's connector, which relays every service's outbox to Kafka.

The replication slot alone says where the relay is: it moves only past what Kafka has acknowledged. Connect's own
offsets are cleared before every start, so a start may repeat a few records, and can never skip any.
"""

import asyncio
import logging
from typing import Any

import aiohttp
import psycopg
from psycopg.conninfo import conninfo_to_dict

from surerun_cli.stack.health import SERVING, STARTING
from surerun_kernel.errors import Unavailable
from surerun_kernel.provisioning import OUTBOX_TABLES, PUBLICATION, RELAY, Installation, read_slot
from surerun_kernel.topics import PREFIX

logger = logging.getLogger(__name__)

UNUSABLE_SLOT = ("slot missing", "slot lost")

_NO_DATABASE = "waiting for postgres"
_FAILED = "connector failed"
_ABSENT = "no connector"
_SETTINGS = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "plugin.name": "pgoutput",
    "publication.name": PUBLICATION,
    "publication.autocreate.mode": "disabled",  # or Debezium drops the column list, and bodies leave the database
    "table.include.list": ",".join(f"{schema}.{table}" for schema, table in OUTBOX_TABLES),
    "snapshot.mode": "no_data",  # a snapshot has no order; provisioning publishes what precedes the slot
    "errors.max.retries": "0",  # a retry would resume from Connect's offsets
    "slot.max.retries": "10",
    "slot.retry.delay.ms": "200",
    "poll.interval.ms": "20",  # about what it adds to an event's way; halving it doubles the idle CPU
    "status.update.interval.ms": "1000",
    # The slot moves only with what it is sent, so an idle one would hold the write-ahead log for ever.
    "heartbeat.interval.ms": "2000",
    "heartbeat.action.query": "SELECT pg_logical_emit_message(true, 'heartbeat', '')",
    "message.prefix.exclude.list": ".*",
    "topic.creation.default.replication.factor": "-1",
    "topic.creation.default.partitions": "1",
    "topic.creation.default.retention.ms": "3600000",
    "extended.headers.enabled": "false",
    "statistics.metrics.enabled": "false",
    "transforms": "outbox",
    "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    "transforms.outbox.table.field.event.id": "position",
    "transforms.outbox.table.field.event.key": "key",
    "transforms.outbox.table.field.event.payload": "envelope",
    "transforms.outbox.route.by.field": "topic",
    "transforms.outbox.route.topic.replacement": PREFIX + "${routedByValue}",
    "key.converter": "org.apache.kafka.connect.storage.StringConverter",
    "value.converter": "io.debezium.converters.BinaryDataConverter",
    "value.converter.delegate.converter.type": "org.apache.kafka.connect.json.JsonConverter",
    "value.converter.delegate.converter.type.schemas.enable": "false",
}
_HEADERS = {"Content-Type": "application/json"}
_TLS_SETTINGS = ("sslmode", "sslrootcert")


class Relay:
    def __init__(self, connect_url: str, installation: Installation, password: str | None = None) -> None:
        """`password` stands for the relay's password in the connector's settings, which Connect shows to anyone."""
        self._connectors = f"{connect_url}/connectors"
        self._installation = installation
        self._name = installation.slot
        self._password = password or installation.password(RELAY)

    async def health(self) -> str:
        """Connect stays up when its task fails, so this reads the task's state, and the slot's."""
        try:
            slot = await read_slot(self._installation)
            if slot is None:
                return "slot missing"
            if slot.wal_status in ("unreserved", "lost"):
                return f"slot {slot.wal_status}"
            described = await self._ask("GET", f"/{self._name}/status")
        except psycopg.OperationalError:
            return _NO_DATABASE
        except Unavailable:
            return STARTING
        if described is None:
            return _ABSENT
        parts = [described["connector"], *described["tasks"]]
        if failed := next((part for part in parts if part["state"] == "FAILED"), None):
            return f"{_FAILED}: {_root_cause(failed.get('trace', ''))}"
        if described["connector"]["state"] in ("PAUSED", "STOPPED"):
            return "paused"
        return SERVING if slot.streaming and [part["state"] for part in parts] == ["RUNNING"] * 2 else STARTING

    async def keep(self) -> None:
        """Starts the connector afresh whenever it has failed or Connect does not have it. Until cancelled."""
        due, reported = False, ""
        while True:
            state = await self.health()
            due = due or state.startswith((_ABSENT, _FAILED))
            # Debezium would replace a missing slot, and silently skip whatever was logged in between.
            if due and state not in (_NO_DATABASE, *UNUSABLE_SLOT):
                try:
                    await self.start()
                    due = False
                except Unavailable as error:
                    state = str(error)
            if state != reported:
                logger.info("the relay: %s", reported := state)
            await asyncio.sleep(0.25 if state == STARTING else 1)

    async def start(self) -> None:
        """The topics must exist by now."""
        await self._ask("DELETE", f"/{self._name}")
        connector = {"name": self._name, "config": self._settings(), "initial_state": "STOPPED"}
        if await self._ask("POST", "", connector) is None:
            raise Unavailable("No Kafka Connect answers at that URL")
        await self._ask("DELETE", f"/{self._name}/offsets")
        await self._ask("PUT", f"/{self._name}/resume")

    def _settings(self) -> dict[str, str]:
        server = conninfo_to_dict(self._installation.url(RELAY))
        return {
            **_SETTINGS,
            "topic.prefix": self._name,
            "slot.name": self._installation.slot,
            "database.hostname": str(server["host"]),
            "database.port": str(server.get("port", 5432)),
            "database.dbname": str(server["dbname"]),
            "database.user": str(server["user"]),
            "database.password": self._password,
            **{f"database.{name}": str(server[name]) for name in _TLS_SETTINGS if name in server},
        }

    async def _ask(self, method: str, path: str, body: Any = None) -> Any:
        """Connect's answer, or None for a connector that it does not have."""
        url = self._connectors + path
        timeout = aiohttp.ClientTimeout(total=3 if method == "GET" else 30)
        try:
            async with aiohttp.request(method, url, json=body, headers=_HEADERS, timeout=timeout) as response:
                if response.status == 404:
                    return None
                if not response.ok:
                    raise Unavailable(f"Kafka Connect answered {response.status}: {(await response.text())[:500]}")
                return await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Unavailable(f"Kafka Connect cannot be reached: {error}") from error


def _root_cause(trace: str) -> str:
    causes = [line.removeprefix("Caused by: ") for line in trace.splitlines() if line.startswith("Caused by: ")]
    return (causes[-1] if causes else trace.partition("\n")[0])[:300]
