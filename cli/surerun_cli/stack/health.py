"""Whether each process of a stack does its job."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil

from surerun_cli.stack import services
from surerun_cli.stack.home import Home
from surerun_cli.stack.plan import Plan
from surerun_cli.stack.ports import is_listening
from surerun_cli.stack.records import Record

SERVING = "serving"
STARTING = "starting"
_PATIENCE_SECONDS = 2
_CHECK = "/grpc.health.v1.Health/Check"


def health_of(home: Home, plan: Plan, name: str) -> str:
    """`serving`, `starting`, `paused`, `stopped`, or what is wrong."""
    record = Record.read(home, name)
    process = record.process() if record else None
    try:
        if process is None:
            return "stopped"
        if process.status() == psutil.STATUS_STOPPED:
            return "paused"
    except psutil.NoSuchProcess:
        return "stopped"
    if not is_listening(plan.ports[name]):
        return STARTING
    if name == "connect":
        return relay_health(home, plan)
    if name == "kafka":
        answers = _kafka_answers(plan.address(name))
    elif name == "postgres":
        answers = _postgres_answers(services.installation_of(home, plan).admin_url)
    else:
        answers = _service_answers(plan.address(name)) and (name != "control" or is_listening(plan.ports["http"]))
    return SERVING if answers else STARTING


def relay_health(home: Home, plan: Plan) -> str:
    from surerun_cli.stack.relay import Relay

    with ThreadPoolExecutor(1) as thread:  # the caller's own thread may be running a loop
        health = Relay(plan.connect_url, services.installation_of(home, plan)).health()
        return thread.submit(asyncio.run, health).result()


def _kafka_answers(bootstrap: str) -> bool:
    from confluent_kafka import KafkaException
    from confluent_kafka.admin import AdminClient

    try:
        admin = AdminClient({"bootstrap.servers": bootstrap, "log_level": 0, "enable.metrics.push": False})
        return bool(admin.list_topics(timeout=_PATIENCE_SECONDS).brokers)
    except KafkaException:
        return False


def _postgres_answers(url: str) -> bool:
    from psycopg import pq

    return pq.PGconn.ping(f"{url}?connect_timeout={_PATIENCE_SECONDS}".encode()) == pq.Ping.OK


def _service_answers(address: str) -> bool:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"ipv4:{address}", options) as channel:
        check = channel.unary_unary(_CHECK, HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString)
        try:
            answer = check(HealthCheckRequest(), timeout=_PATIENCE_SECONDS)
        except grpc.RpcError:
            return False
    return bool(answer.status == HealthCheckResponse.SERVING)
