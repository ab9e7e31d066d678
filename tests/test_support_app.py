"""The example app as its README runs it: on the stack, with its own backend. Only the model is scripted."""

import asyncio
import json
import os
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from surerun_harness.loading import load_suite
from surerun_harness.serving import serve

APP = Path(__file__).parents[1] / "apps" / "support"


@pytest.mark.profile("embedded")
async def test_the_support_app_opens_one_ticket_in_its_own_database(tenant, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token, path, suite = {"SUPPORT_TOKEN": "local-test"}, tmp_path / "support.db", load_suite(APP)
    command = [sys.executable, "-u", str(APP / "backend.py"), str(path), str(port)]
    backend = await asyncio.create_subprocess_exec(*command, env=os.environ | token, stdout=asyncio.subprocess.PIPE)
    try:
        assert b"Running on" in await backend.stdout.readline()
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE records SET body = replace(body, 'default', ?)", [tenant.name])
        with serve(suite, suite.scenario("golden-billing-incident-001")) as served:
            scripted = [each for each in json.loads(served.definitions) if each["kind"] != "Tool"]
            tools = (APP / "app" / "tools.yaml").read_text().replace(":8740", f":{port}")
            await tenant.client.apply(f"{tools}\n---\n{json.dumps(scripted)}", environment=token)
            run = await tenant.client.run("support", "Account A-1007 was charged twice in the past hour.")
    finally:
        backend.terminate()
        await backend.wait()
    with closing(sqlite3.connect(path)) as database:
        [(body,)] = database.execute("SELECT body FROM records WHERE collection = 'tickets'")
    ticket = json.loads(body)
    assert (ticket["account_id"], ticket["incident_ref"]) == ("A-1007", "EVT-402")
    assert run.output["claimed_actions"] == [
        {"action": "create_ticket", "status": "completed", "resource_id": ticket["id"]}
    ]
