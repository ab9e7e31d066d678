import asyncio
import json
import sys
from pathlib import Path

import pytest

from surerun_harness import scaffolding
from surerun_harness.loading import load_suite
from surerun_harness.scripted import call


@pytest.mark.profile("embedded")
async def test_what_init_writes_runs_on_a_stack_as_the_release_that_its_suite_tests(
    cluster, tenant, backends, tmp_path
):
    scaffolding.create(tmp_path, scaffolding.starter())
    command = [sys.executable, "-m", "surerun_cli", "tools", "serve", "tools.py", "--json"]
    environment = cluster.environment | {"SURERUN_KEY": tenant.key}
    server = await asyncio.create_subprocess_exec(
        *command, cwd=tmp_path, env=environment, stdout=asyncio.subprocess.PIPE
    )
    try:
        await server.stdout.readline()
        applied = await tenant.client.apply(Path(tmp_path, "app.yaml"))
        model = backends.model(
            call("refund_order", order_id="o1"), lambda request: request.body["messages"][-1]["content"]
        )
        await tenant.client.apply(json.dumps(model.definition | {"name": "main"}))
        run = await tenant.client.run("refunds", "Please refund order o1.")
    finally:
        server.terminate()
        await server.wait()

    assert [each.release for each in applied.releases] == [load_suite(tmp_path).manifest.release]
    assert run.output == '{"id":"refunds-1","order_id":"o1"}'
