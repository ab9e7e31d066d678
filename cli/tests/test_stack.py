"""The launcher, through the `surerun` command, with the real services."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import psutil
import psycopg
import pytest
from confluent_kafka import Consumer

from surerun_cli.stack import launcher
from surerun_cli.stack.home import Home
from surerun_kernel.topics import SERVICES


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Stack:
    def __init__(self, home, **environment):
        self.home = home
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SURERUN_") or k == "SURERUN_CACHE"}
        self.environment = {**inherited, "SURERUN_HOME": str(home), **environment}

    def start(self, *arguments):
        command, pipe = [sys.executable, "-m", "surerun_cli", *arguments], subprocess.PIPE
        return subprocess.Popen(command, env=self.environment, stdout=pipe, stderr=pipe, text=True)

    def run(self, *arguments, expect=0):
        with self.start(*arguments) as command:
            out, errors = command.communicate()
        assert command.returncode == expect, errors
        return json.loads(out) if "--json" in arguments and out else out + errors

    def up(self, *options):
        return self.run("up", "--detach", "--json", *(options or ("--port", "0")))

    def processes(self):
        return {process["name"]: process for process in launcher.status(Home(self.home))["processes"]}

    def family(self):
        supervisor = psutil.Process(launcher.status(Home(self.home))["supervisor"])
        return [supervisor, *supervisor.children(recursive=True)]

    def read(self, name):
        return json.loads((self.home / name).read_text())

    def sql(self, query):
        with psycopg.connect(self.read("connection.json")["database"], autocommit=True) as admin:
            cursor = admin.execute(query)
            return cursor.fetchall() if cursor.description else None

    def publishes_its_audit_log(self, bootstrap):
        missing = {row[0] for row in self.sql("SELECT envelope FROM control.events WHERE topic = 'audit'")}
        assert missing
        settings = {"bootstrap.servers": bootstrap, "group.id": str(self.home), "auto.offset.reset": "earliest"}
        with Consumer(settings) as reader:
            reader.subscribe(["surerun.audit"])
            return until(lambda: missing.difference_update(m.value() for m in reader.consume(5000, 0.1)) or not missing)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("running") / "a home, ü", OPENAI_API_KEY="sk-1", OTEL_SERVICE_NAMESPACE="n")
    stack.up("--port", "0", "--scale", "runtime=2")
    yield stack
    launcher.down(Home(stack.home))


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path / "home")
    yield stack
    launcher.down(Home(stack.home))


def test_status_names_the_addresses_and_every_process(running):
    status, connection = running.run("status", "--json"), running.read("connection.json")
    assert (status["profile"], status["kafka"]) == ("embedded", None)
    assert (status["grpc"], status["http"]) == (connection["grpc"], connection["http"])
    assert status["gateways"] == [status["gateway"]] == [connection["gateway"]]
    assert status["gateway"].endswith("/v1")
    names = ["postgres", "control", "runtime", "runtime-2", "model-gateway", "tool-gateway"]
    assert {process["name"]: process["health"] for process in status["processes"]} == dict.fromkeys(names, "serving")


def test_control_is_told_of_every_replica(running):
    ports = [process["port"] for name, process in running.processes().items() if name.startswith("runtime")]
    target = running.read("run/control.json")["SURERUN_RUNTIME_ADDRESS"]
    assert target == "ipv4:127.0.0.1:{},127.0.0.1:{}".format(*ports)


def test_secrets_are_private_and_the_users_keys_reach_no_service(running):
    for path in [*running.home.glob("*.json"), *running.home.glob("run/*.json")]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
    environment = running.read("run/model-gateway.json")
    assert "OPENAI_API_KEY" not in environment
    assert environment["OTEL_SERVICE_NAMESPACE"] == "n"
    assert environment["SURERUN_CREDENTIAL_KEY"] != running.read("run/tool-gateway.json")["SURERUN_CREDENTIAL_KEY"]


def test_postgres_is_durable_on_loopback_and_asks_for_a_password(running):
    settings = "current_setting('fsync'), current_setting('synchronous_commit'), current_setting('listen_addresses')"
    assert running.sql(f"SELECT {settings}") == [("on", "on", "127.0.0.1")]
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(running.read("connection.json")["database"], password="wrong")


def test_up_on_a_running_home_says_so_and_changes_nothing(running):
    before = running.processes()
    assert "already running" in running.run("up")
    assert "surerun down" in running.run("up", "--kafka", expect=2)
    assert running.processes() == before


def test_logs_shows_one_process_or_all(running):
    assert "ready to accept connections" in running.run("logs", "postgres", "-n", "1000")
    assert "runtime-2" in running.run("logs")
    assert "model-gateway" in running.run("logs", "gateway", expect=2)


def test_logs_cannot_drive_the_terminal(stack):
    Home(stack.home).create().log("runtime").write_text("\x1b]0;title\x07\n")
    assert stack.run("logs", "runtime") == "\\x1b]0;title\\x07\n"


def test_a_second_home_runs_beside_the_first_and_keeps_its_data_and_ports(running, stack):
    first = stack.run("up", "--detach", "--json")
    stack.sql("CREATE TABLE public.kept AS SELECT 7")
    connection = stack.read("connection.json")
    assert connection["key"] != running.read("connection.json")["key"]
    assert stack.run("down", "--json") == {"stopped": True}
    assert stack.run("status", "--json", expect=1)["processes"] == []

    assert stack.run("up", "--detach", "--json")["http"] == first["http"]
    assert stack.read("connection.json") == connection
    assert stack.sql("SELECT * FROM public.kept") == [(7,)]
    assert {process["health"] for process in running.processes().values()} == {"serving"}


@pytest.mark.parametrize("name", ["runtime", "postgres"])
def test_a_killed_process_comes_back_on_its_port_without_its_children(running, name):
    before = running.processes()[name]
    victim = psutil.Process(before["pid"])
    children = victim.children()
    victim.kill()
    until(lambda: (now := running.processes()[name])["pid"] != victim.pid and now["health"] == "serving")
    assert running.processes()[name]["port"] == before["port"]
    assert not any(map(is_alive, children))


def test_a_paused_process_is_left_alone_and_down_still_ends_everything(stack):
    stack.up()
    family, paused = stack.family(), {name: stack.processes()[name]["pid"] for name in ("runtime", "postgres")}
    for pid in paused.values():
        os.kill(pid, signal.SIGSTOP)
    now = stack.processes()
    assert {name: (now[name]["pid"], now[name]["health"]) for name in paused} == {
        name: (pid, "paused") for name, pid in paused.items()
    }
    stack.run("down")
    assert not any(map(is_alive, family))


def test_up_and_down_clean_up_after_a_killed_supervisor(stack):
    stack.up()
    for command in (stack.up, lambda: stack.run("down")):
        supervisor, *orphans = stack.family()
        supervisor.kill()
        assert "supervisor is gone" in stack.run("status", expect=1)
        command()
        assert not any(map(is_alive, orphans))


@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_ctrl_c_leaves_nothing_running(stack, moment):
    with stack.start("up", "--port", "0") as up:
        if moment == "serving":
            assert "is running" in up.stdout.readline()
        family = until(lambda: len(found := psutil.Process(up.pid).children(recursive=True)) > 3 and found)
        up.send_signal(signal.SIGINT)
        up.communicate()
    assert not any(map(is_alive, family))
    assert stack.run("down", "--json") == {"stopped": False}
    assert up.returncode == (0 if moment == "serving" else 1)


def test_a_port_in_use_is_refused_with_the_remedy(stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        message = stack.run("up", "--port", port, expect=2)
    assert f"Port {port}" in message
    assert "--port 0" in message


@pytest.mark.parametrize(
    ("arguments", "environment", "remedy"),
    [
        (["--scale", "control=2"], {}, "Scale runtime"),
        (["--scale", "runtime"], {}, "SERVICE=N"),
        ([], {"SURERUN_POSTGRES_URL": "localhost"}, "must look like postgresql://"),
        ([], {"SURERUN_KAFKA": "127.0.0.1:9092"}, "SURERUN_CONNECT_URL"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(stack, arguments, environment, remedy):
    stack.environment |= environment
    assert remedy in stack.run("up", *arguments, expect=2)
    assert not stack.home.exists()


def test_a_service_that_cannot_start_fails_up_with_its_own_words(stack):
    stack.environment["SURERUN_LOG_LEVEL"] = "loud"
    assert "SURERUN_LOG_LEVEL" in stack.run("up", "--detach", "--port", "0", expect=1)
    assert stack.run("down", "--json") == {"stopped": False}


def test_existing_servers_are_used_instead_of_children(stack, postgres, kafka):
    stack.environment |= {"SURERUN_KAFKA": kafka.bootstrap, "SURERUN_CONNECT_URL": kafka.plan.connect_url}
    stack.environment["SURERUN_POSTGRES_URL"] = postgres.admin_url + "_absent"
    assert "Check SURERUN_POSTGRES_URL" in stack.run("up", "--detach", "--port", "0", expect=1)
    stack.environment["SURERUN_POSTGRES_URL"] = postgres.admin_url
    status = stack.up()
    assert (status["profile"], status["kafka"]) == ("kafka", kafka.bootstrap)
    assert [process["name"] for process in status["processes"]] == list(SERVICES)
    assert stack.publishes_its_audit_log(kafka.bootstrap)
    removal = urllib.request.Request(f"{kafka.plan.connect_url}/connectors/{postgres.slot}", method="DELETE")
    urllib.request.urlopen(removal).close()


def test_a_home_moves_to_kafka_with_its_whole_log_and_back(stack):
    stack.up()
    stack.run("tenant", "create", "before")
    stack.run("down")

    status = stack.up("--kafka", "--port", "0")
    assert [process["name"] for process in status["processes"][:3]] == ["postgres", "kafka", "connect"]
    assert stack.publishes_its_audit_log(status["kafka"])
    family = stack.family()
    stack.run("down")
    assert not any(map(is_alive, family))

    assert stack.up()["profile"] == "embedded"
    assert stack.sql("SELECT count(*) FROM pg_replication_slots") == [(0,)]
