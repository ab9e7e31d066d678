"""Each service as a process of its own, started without the launcher."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from surerun import AsyncClient
from surerun_harness.scripted import call
from surerun_harness.waiting import eventually
from surerun_kernel.topics import SERVICES


@contextmanager
def alone(service, settings, folder):
    """Gives the process, and a function that reads what it has said."""
    log = folder / f"{service}.log"
    command, environment = Path(sys.executable).with_name(f"surerun-{service}"), {"PATH": os.defpath, **settings}
    with log.open("w") as sink, subprocess.Popen([command], env=environment, stdout=sink, stderr=sink) as process:
        try:
            yield process, log.read_text
        finally:
            process.kill()


@contextmanager
def held_address():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.parametrize("service", SERVICES)
def test_a_service_without_settings_names_each_one_that_is_missing(service, tmp_path):
    with alone(service, {}, tmp_path) as (process, said):
        assert process.wait(60) == 2

    peer = "SURERUN_RUNTIME_ADDRESS" if service == "control" else "SURERUN_CONTROL_ADDRESS"
    assert all(name in said() for name in ("SURERUN_DATABASE_URL", "SURERUN_LISTEN", "SURERUN_SERVICE_TOKEN", peer))
    assert "Traceback" not in said()


async def test_services_started_by_hand_serve_a_run_and_stop_cleanly(cluster, tenant, backends, tmp_path):
    ticket = backends.tool("ticket")
    await tenant.deploy(backends.model(call("ticket"), "Done."), ticket)
    with ExitStack() as holders:
        addresses = {name: holders.enter_context(held_address()) for name in SERVICES}
    wiring = {f"SURERUN_{name.upper().replace('-', '_')}_ADDRESS": addresses[name] for name in SERVICES}
    wiring["SURERUN_HTTP_LISTEN"] = "127.0.0.1:0"

    with ExitStack() as stack:
        started = [
            stack.enter_context(
                alone(name, cluster.settings(name) | wiring | {"SURERUN_LISTEN": addresses[name]}, tmp_path)
            )
            for name in SERVICES
        ]
        await eventually(lambda: all("serving on" in said() for _, said in started), "them to serve", seconds=60)
        async with AsyncClient(addresses["control"], tenant.key) as client:
            assert (await client.run("app", "Help", timeout=30)).output == "Done."
        for process, _ in started:
            process.terminate()

        assert [process.wait(30) for process, _ in started] == [0] * 4
        assert [said() for _, said in started if '"level":"error"' in said() or "Traceback" in said()] == []


@pytest.mark.profile("embedded")
@pytest.mark.parametrize("setting", ["SURERUN_LISTEN", "SURERUN_HTTP_LISTEN"])
def test_a_port_in_use_is_named_with_the_setting_that_changes_it(cluster, tmp_path, setting):
    settings = cluster.settings("control") | {"SURERUN_LISTEN": "127.0.0.1:0", "SURERUN_HTTP_LISTEN": "127.0.0.1:0"}
    with held_address() as taken, alone("control", settings | {setting: taken}, tmp_path) as (process, said):
        assert process.wait(60) == 1

    assert f"{taken}. Free that port, or set {setting}" in said()


@pytest.mark.profile("embedded")
async def test_a_service_says_that_it_waits_for_its_database_and_keeps_the_password(cluster, tmp_path):
    with held_address() as deaf:
        settings = cluster.settings("runtime") | {"SURERUN_DATABASE_URL": f"postgresql://runtime:hunter2@{deaf}/db"}
        with alone("runtime", settings, tmp_path) as (process, said):
            await eventually(lambda: "waiting for the database" in said())
            process.terminate()
            assert process.wait(30) == 0

    assert "hunter2" not in said()
