import pytest

from surerun import AsyncClient
from surerun_harness.scripted import app, definitions


@pytest.mark.profile("embedded")
async def test_an_error_quotes_an_unapproved_answer_only_to_an_approver(cluster, client, backends):
    model = backends.model('"draft"')
    await client.apply(definitions(model, app(model) | {"approval": "required", "output_schema": {"type": "object"}}))
    async with AsyncClient(cluster.connection.grpc, (await client.create_key("ana")).key) as ana:
        run = await ana.run("app", "Hi")
        seen = [run, await ana.trace(run.id), [event async for event in ana.watch(run.id)]]
    assert run.error.code == "output_invalid"
    assert "draft" not in repr(seen)
    assert "draft" in (await client.get(run.id)).error.message
