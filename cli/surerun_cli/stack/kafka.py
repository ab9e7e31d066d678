"""One Kafka broker that is its own KRaft controller, and Kafka Connect in standalone mode, as child processes."""

import os
from pathlib import Path

from surerun_cli.stack import java
from surerun_cli.stack.children import Program, Setup
from surerun_cli.stack.home import Home, write_private
from surerun_cli.stack.ports import LOOPBACK
from surerun_cli.stack.records import Ending

_PASSWORD_VARIABLE = "SURERUN_RELAY_PASSWORD"
PASSWORD_REFERENCE = f"${{env:{_PASSWORD_VARIABLE}}}"

_CLUSTER_ID = "c3VyZXJ1bi1sb2NhbC0wMQ"
_BROKER = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    "num.partitions": 4,
    "log.retention.ms": -1,
    # With no replica to fall back on, a record must be on disk before the slot lets go of it.
    "log.flush.interval.messages": 1,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    # A broker that was killed cannot register again until its old session has expired.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    "controlled.shutdown.enable": "false",
    "num.network.threads": 2,
    "num.io.threads": 4,
    "background.threads": 2,
    "group.coordinator.threads": 1,
    "log.cleaner.dedupe.buffer.size": 8 * 1024 * 1024,
    "metric.reporters": "",
}
_CONNECT = {
    "plugin.discovery": "service_load",
    "key.converter": "org.apache.kafka.connect.storage.StringConverter",
    "value.converter": "org.apache.kafka.connect.converters.ByteArrayConverter",
    "offset.storage.file.filename": os.devnull,  # see relay.py
    "offset.flush.interval.ms": 1000,
    "task.shutdown.graceful.timeout.ms": 2000,
    "config.providers": "env",
    "config.providers.env.class": "org.apache.kafka.common.config.provider.EnvVarConfigProvider",
    "config.providers.env.param.allowlist.pattern": _PASSWORD_VARIABLE,
    "metric.reporters": "",
    "producer.metric.reporters": "",
    "producer.enable.metrics.push": "false",
    "producer.linger.ms": 2,
    "producer.batch.size": 256 * 1024,
    "producer.reconnect.backoff.max.ms": 500,
    "reconnect.backoff.max.ms": 500,
}
_QUIET = "-Dorg.slf4j.simpleLogger.log.{}=error"
_TELL = "-Dorg.slf4j.simpleLogger.log.{}=info"


def broker(home: Home, port: int, controller_port: int) -> Program:
    folder = _folder(home)
    network = {
        "listeners": f"PLAINTEXT://{LOOPBACK}:{port},CONTROLLER://{LOOPBACK}:{controller_port}",
        "advertised.listeners": f"PLAINTEXT://{LOOPBACK}:{port}",
        "controller.quorum.voters": f"1@{LOOPBACK}:{controller_port}",
    }
    for name in ("data", "draft"):  # relative, since Kafka splits this setting at commas
        write_private(folder / f"{name}.properties", java.properties({**_BROKER, **network, "log.dirs": name}))
    formatter = java.command("kafka.tools.StorageTool", folder / "tmp")
    formatter += ["format", "--cluster-id", _CLUSTER_ID, "--config", "draft.properties"]
    return Program(
        "kafka",
        [*java.command("kafka.Kafka", folder / "tmp", _TELL.format("kafka.server.KafkaRaftServer")), "data.properties"],
        java.ENVIRONMENT,
        Ending(stage=2, grace_seconds=15),
        Setup(formatter, folder / "draft", folder / "data"),
        {"cwd": folder},
    )


def connect(home: Home, port: int, bootstrap: str, relay_password: str) -> Program:
    folder = _folder(home)
    network = {"bootstrap.servers": bootstrap, "listeners": f"http://{LOOPBACK}:{port}"}
    write_private(folder / "connect.properties", java.properties({**_CONNECT, **network}))
    logging = [_QUIET.format("org.apache.kafka.clients"), _QUIET.format("io.debezium.relational.TableSchemaBuilder")]
    logging.append(_TELL.format("org.apache.kafka.connect.runtime.Connect"))
    main = "org.apache.kafka.connect.cli.ConnectStandalone"
    return Program(
        "connect",
        [*java.command(main, folder / "tmp", *logging), "connect.properties"],
        {**java.ENVIRONMENT, _PASSWORD_VARIABLE: relay_password},
        options={"cwd": folder},
    )


def _folder(home: Home) -> Path:
    folder = home.path / "kafka"
    folder.mkdir(0o700, exist_ok=True)
    (folder / "tmp").mkdir(exist_ok=True)
    return folder
