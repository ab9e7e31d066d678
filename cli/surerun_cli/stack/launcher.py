"""Starts, describes and stops the stack of a home. Everything here blocks."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
from filelock import FileLock

from surerun_cli.stack import java, postgres, services
from surerun_cli.stack.health import SERVING, health_of, relay_health
from surerun_cli.stack.home import Home
from surerun_cli.stack.plan import Options, Plan, Servers, draw_up, profile_of, replicas_of
from surerun_cli.stack.ports import Claims
from surerun_cli.stack.records import Ending, Record, end_all
from surerun_cli.stack.tails import Tail
from surerun_kernel.errors import Conflict, Unavailable

SUPERVISOR = "supervisor"

_START_SECONDS = 180
_FAILED_STARTS = 3
_QUOTED_LINES = 12


def up(home: Home, options: Options) -> bool:
    """Returns once the stack serves: True if this call started it. A start that fails or is interrupted is undone."""
    servers = Servers.from_environment()
    replicas_of(options)
    home.create()
    if not is_running(home):
        _download(options, servers)
    started = False
    try:
        with _exclusive(home):
            log_sizes = {log.stem: log.stat().st_size for log in home.logs.glob("*.log")}
            if (plan := Plan.read(home)) and is_running(home):
                _require_same(home, plan, options, servers)
            else:
                started = True
                plan = _start(home, options, servers)
        _await_serving(home, plan, log_sizes, fresh=started)
    except BaseException:
        if started:
            down(home, only_own=True)
        raise
    return started


def down(home: Home, *, only_own: bool = False) -> bool:
    """Ends every process, also those of a supervisor that was killed. Returns whether any was running.

    With `only_own`, a stack that another process has started in the meantime is left alone.
    """
    if not home.records.exists():
        return False
    with _uninterrupted(), _exclusive(home):
        supervisor = _supervisor(home)
        if only_own and supervisor and supervisor.ppid() != os.getpid():
            return False
        return bool(end_all(home))


def await_end(home: Home) -> bool:
    """Waits for the present supervisor to end. Returns False if it left processes behind."""
    record = Record.read(home, SUPERVISOR)
    while record and record.process():
        time.sleep(0.2)
    with _exclusive(home):
        return is_running(home) or not status(home)["processes"]


def is_running(home: Home) -> bool:
    return _supervisor(home) is not None


def status(home: Home) -> dict[str, Any]:
    """Without a supervisor, `running` is false, and `processes` holds only what it has left behind."""
    plan, supervisor = Plan.read(home), _supervisor(home)
    running = supervisor is not None
    records = [record for name in (plan.processes if plan else ()) if (record := Record.read(home, name))]
    records = [record for record in records if running or record.process()]
    if plan is None or not (running or records):
        blank = dict.fromkeys(("profile", "grpc", "http", "gateway", "kafka"))
        return {**blank, "gateways": [], "processes": [], "running": False, "supervisor": None}
    with ThreadPoolExecutor() as probes:
        healths = list(probes.map(lambda record: health_of(home, plan, record.name), records))
    return {
        "profile": plan.profile,
        "grpc": plan.address("control"),
        "http": plan.http,
        "gateway": plan.gateway(),
        "gateways": [url for name in plan.replicas if (url := plan.gateway(name))],
        "kafka": plan.kafka,
        "processes": [
            {"name": r.name, "pid": r.pid, "port": plan.ports[r.name], "restarts": r.restarts, "health": health}
            for r, health in zip(records, healths, strict=True)
        ],
        "running": running,
        "supervisor": supervisor.pid if supervisor else None,
    }


def _supervisor(home: Home) -> psutil.Process | None:
    record = Record.read(home, SUPERVISOR)
    return record.process() if record else None


def _download(options: Options, servers: Servers) -> None:
    if not servers.postgres_url:
        postgres.install()
    if options.kafka and not servers.kafka:
        java.install()


def _exclusive(home: Home) -> FileLock:
    return FileLock(home.run / "lock")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back the signals that would leave a process half started or half stopped."""
    numbers: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])


def _require_same(home: Home, plan: Plan, options: Options, servers: Servers) -> None:
    if (
        profile_of(options, servers) not in ("embedded", plan.profile)
        or (options.port and options.port != plan.ports["http"])
        or (options.scale and replicas_of(options) != plan.replicas)
    ):
        raise Conflict(
            f"A stack is already running in {home.path} with other options ({plan.profile} profile, {plan.http}). "
            "Run `surerun down` first, or set SURERUN_HOME to start a second one."
        )


def _start(home: Home, options: Options, servers: Servers) -> Plan:
    end_all(home)
    with Claims() as claims, home.log(SUPERVISOR).open("ab") as log:
        plan = draw_up(options, servers, Plan.read(home), claims)
        plan.write(home)
        services.write_settings(home, plan)
        with _uninterrupted():
            supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "surerun_cli.stack.supervisor", home.path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=claims.descriptors,
                start_new_session=True,
            )
            Record.write(home, SUPERVISOR, supervisor.pid, Ending(stage=0, grace_seconds=45))
    threading.Thread(target=supervisor.wait, daemon=True).start()  # or it would stay a zombie of a long-lived caller
    return plan


def _await_serving(home: Home, plan: Plan, log_sizes: dict[str, int], *, fresh: bool) -> None:
    def failure(what: str, name: str) -> Unavailable:
        log = home.log(name)
        lines = Tail(log, _QUOTED_LINES, log_sizes.get(name, 0)).read() if log.exists() else []
        return Unavailable("\n".join([f"{what}. From {log}:" if lines else f"{what}.", *lines]))

    deadline = time.monotonic() + _START_SECONDS
    checks = {name: partial(health_of, home, plan, name) for name in plan.processes}
    if plan.servers.kafka:
        checks["connect"] = partial(relay_health, home, plan)
    for name, check in checks.items():
        while (health := check()) != SERVING:
            if not is_running(home):
                raise failure("The stack stopped before it served", SUPERVISOR)
            for other in plan.processes if fresh else ():
                if (record := Record.read(home, other)) and record.restarts >= _FAILED_STARTS:
                    raise failure(f"{other} keeps failing to start", other)
            if time.monotonic() > deadline:
                raise failure(f"{name} is not serving after {_START_SECONDS} s ({health})", SUPERVISOR)
            time.sleep(0.25 if name == "connect" else 0.05)
